"""Chooses each session's files, so that none replaces another's of the same run."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from syncprof.options import (
    Files,
    Options,
    default_output,
    is_profile_path,
    split_ending,
    with_profile,
)


class OutputNames:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = defaultdict(
            lambda: itertools.count(2)
        )

    def _claim(self, path: str) -> str:
        """Return a path that no other session has.

        The first session gets p.json, and the next p.2.json.
        """
        stem, ending = split_ending(path)
        free = path
        while free in self._taken:
            free = f"{stem}.{next(self._numbers[path])}{ending}"
        self._taken.add(free)
        return free

    def reserve(self, files: Files) -> None:
        """Take names that the command line or the job's first process has chosen."""
        self._taken.update(files.paths)

    def plan(self, options: Options, program: str) -> Files:
        files = Files(details=bool(options.details), lprof_times=options.lprof_times)
        if options.output:
            return self.extend(files, options.output)
        if options.quiet:
            return files
        try:  # only one rank prints, so the others would be lost
            return files._replace(rank_path=self._claim(default_output(program)))
        except FileNotFoundError:  # the working directory is gone
            return files

    def extend(self, files: Files, outputs: tuple[str, ...]) -> Files:
        paths = files.paths + tuple(self._claim(path) for path in outputs)
        if not paths:
            return files
        files = files._replace(paths=paths)
        if any(map(is_profile_path, paths)):
            return files
        default_path = self._claim(with_profile(files).default_path)
        return files._replace(paths=(default_path, *paths), default_path=default_path)


output_names = OutputNames()
