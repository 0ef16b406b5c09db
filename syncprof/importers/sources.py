"""Finds the source of files that were recorded on another machine."""

from __future__ import annotations

import io
import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from syncprof.model.source import Definition, decode_source, definitions_in
from syncprof.model.stacks import Location

MAX_SOURCE_BYTES = 4 << 20


class SourceFinder:
    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = folders
        self.misfits: set[str] = set()  # files that were found with another text

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for root in self.folders:
            for folder, subfolders, names in os.walk(root):
                subfolders[:] = sorted(
                    name for name in subfolders if not name.startswith(".")
                )
                for name in names:
                    if name.endswith(".py"):
                        found[name].append(Path(folder, name).absolute())
        return found

    def candidates(self, file: str) -> list[Path]:
        """Return the files that it may be, starting with those whose paths end most
        like it.
        """

        def likeness(candidate: Path) -> tuple[int, int]:
            return _common_ending(file, candidate), -len(candidate.parts)

        same_name = self._by_name.get(PureWindowsPath(file).name, ())
        return [*sorted(same_name, key=likeness, reverse=True), Path(file)]

    def lines(self, file: str, locations: Collection[Location]) -> list[str]:
        """Return the file's text, if one is found that fits what the trace says of it."""
        # A trace may come from anyone, so it can name only Python files.
        for path in self.candidates(file) if file.endswith(".py") else ():
            text = _read(path)
            if text and _fits(
                text, locations, is_same_path=_may_be_same_path(file, path)
            ):
                return io.StringIO(text).readlines()
            if text:
                self.misfits.add(file)
        return []


def _read(path: Path) -> str:
    try:
        if path.is_file() and path.stat().st_size <= MAX_SOURCE_BYTES:
            return decode_source(path.read_bytes())
    except (OSError, ValueError):
        pass  # the lines are shown by number alone
    return ""


def _common_ending(file: str, path: Path) -> int:
    """Return how many of their last parts are the same."""
    pairs = zip(reversed(PureWindowsPath(file).parts), reversed(path.parts))
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _may_be_same_path(file: str, path: Path) -> bool:
    """Tell whether a file here can be the one that a trace names.

    An absolute path is another machine's. A relative one is within the project.
    """
    in_trace = PureWindowsPath(file)
    return bool(in_trace.root) or _common_ending(file, path) == len(in_trace.parts)


def _is_defined(location: Location, definitions: list[Definition]) -> bool:
    scope = location.scope
    name = scope.name.rpartition(".")[2]
    for definition in definitions:
        if definition.name.rpartition(".")[2] != name:
            continue
        # Some versions of torch give the line that a running call had reached, for its
        # first.
        if (
            definition.first_line
            <= scope.first_line
            <= location.line
            <= definition.last_line
        ):
            return True
    return False


def _fits(text: str, locations: Collection[Location], *, is_same_path: bool) -> bool:
    """Tell whether each function is where the trace says, and each line holds code."""
    lines = text.split("\n")
    definitions = definitions_in(text)
    has_function = False
    for location in locations:
        if not location.scope.name.endswith(">"):  # as <module> and <listcomp> do
            if not _is_defined(location, definitions):
                return False
            has_function = True
        elif location.line != location.scope.first_line:
            code = "".join(lines[location.line - 1 : location.line]).strip()
            if not code or code.startswith("#"):
                return False
    return has_function or is_same_path
