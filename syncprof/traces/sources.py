"""Finds the source of files that were recorded on another machine."""

from __future__ import annotations

import itertools
import os
import tokenize
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

MAX_SOURCE_BYTES = 4 << 20


class SourceFinder:
    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = folders

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for root in self.folders:
            for folder, subfolders, names in os.walk(root):
                subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
                for name in names:
                    if name.endswith(".py"):
                        found[name].append(Path(folder, name).absolute())
        return found

    def _find(self, file: str) -> Path | None:
        """The file under a source folder whose path ends most like it, else the path itself."""
        parts = PureWindowsPath(file).parts[::-1]

        def likeness(candidate: Path) -> tuple[int, int]:
            pairs = zip(parts, reversed(candidate.parts))
            return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)), -len(candidate.parts)

        return max(self._by_name.get(parts[0], ()), key=likeness, default=Path(file))

    def lines(self, file: str) -> list[str]:
        # A trace may come from anyone, so it can name only Python files.
        path = self._find(file) if file.endswith(".py") else None
        try:
            if path is None or not path.is_file() or path.stat().st_size > MAX_SOURCE_BYTES:
                return []
            try:
                with tokenize.open(path) as source:
                    return source.readlines()
            except (SyntaxError, UnicodeDecodeError):
                return path.read_text(errors="replace").splitlines(True)
        except (OSError, ValueError):
            return []  # the lines are shown by number alone
