"""The options of a recording, checked once for the decorator, the callbacks and the command line."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from syncprof.errors import SyncprofError
from syncprof.files import check_writable

GPU_MODES = ("auto", "kernels", "events", "sync", "off")
TRACE_ENDING = ".pt.trace.json"
ENDINGS = (TRACE_ENDING, ".speedscope.json", ".json", ".html", ".md", ".txt", ".csv", ".lprof")


def is_enabled() -> bool:
    return os.environ.get("SYNCPROF", "").strip().lower() not in ("0", "false", "off", "no")


def default_output(program: str) -> str:
    stem = os.path.basename(program.rstrip("/\\")).removesuffix(".py")
    return os.path.abspath(f"{stem if stem.strip('-.') else 'profile'}.syncprof.json")


def ending_of(path: str) -> str:
    ending = next((ending for ending in ENDINGS if path.lower().endswith(ending)), None)
    if ending is None:
        raise SyncprofError(f"cannot tell the format of {path}: it must end in {', '.join(ENDINGS)}")
    return ending


def path_for_rank(path: str, rank: int | None) -> str:
    if rank is None:
        return path
    stem = path[: len(path) - len(next((ending for ending in ENDINGS if path.lower().endswith(ending)), ""))]
    return f"{stem}.rank{rank}{path[len(stem) :]}"


def check_outputs(paths: Any) -> tuple[str, ...]:
    """Absolute, since the program may change its folder."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths or ()
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise SyncprofError("output must be a path or a list of paths")
    for path in paths:
        ending_of(os.fspath(path))
        check_writable(os.path.expanduser(path))
    return tuple(os.path.abspath(os.path.expanduser(path)) for path in paths)


def parse_ranks(ranks: Any) -> frozenset[int] | None:
    """From numbers, or from text such as "0,2-5" or "all"."""
    if ranks is None or ranks == "all":
        return None
    chosen: set[int] = set()
    try:
        for part in ranks.split(",") if isinstance(ranks, str) else [ranks] if isinstance(ranks, int) else ranks:
            first, dash, last = str(part).partition("-")
            span = range(int(first), int(last if dash else first) + 1)
            if not 0 < len(span) <= 2**20:
                raise ValueError
            chosen.update(span)
    except (TypeError, ValueError, OverflowError):
        raise SyncprofError(f"ranks must be like 0,2-5 or all, not {ranks!r}") from None
    return frozenset(chosen)


@dataclass(frozen=True)
class Options:
    gpu: str = "auto"
    skip: int = 0
    steps: int | None = None
    schedule: Callable[[int], Any] | None = None
    output: tuple[str, ...] = ()
    ops: bool = False
    memory: bool = False
    nvtx: bool = False
    ranks: frozenset[int] | None = None
    quiet: bool = False
    details: bool = False
    lprof_times: str = "adjusted"
    libraries: bool = True
    children: bool = True
    stop: bool = False

    @classmethod
    def checked(cls, **given: Any) -> Options:
        names = [option.name for option in fields(cls)]
        if unknown := given.keys() - set(names):
            raise SyncprofError(f"syncprof has no option {min(unknown)!r}; it has {', '.join(names)}")
        options = cls(
            **{**given, "output": check_outputs(given.get("output")), "ranks": parse_ranks(given.get("ranks"))}
        )
        if options.gpu not in GPU_MODES:
            raise SyncprofError(f"gpu must be one of {', '.join(GPU_MODES)}, not {options.gpu!r}")
        if options.lprof_times not in ("adjusted", "measured"):
            raise SyncprofError(f"lprof_times must be adjusted or measured, not {options.lprof_times!r}")
        for name, value, least in (("skip", options.skip, 0), ("steps", options.steps, 1)):
            if not (name == "steps" and value is None) and (type(value) is not int or value < least):
                raise SyncprofError(f"{name} must be a whole number of at least {least}, not {value!r}")
        if options.schedule is not None and not callable(options.schedule):
            raise SyncprofError("schedule must come from torch.profiler.schedule(...)")
        if options.schedule and (options.skip or options.steps):
            raise SyncprofError("give either a schedule, or skip and steps")
        if options.stop and not options.steps:
            raise SyncprofError("stop ends the program after a window of steps, so it needs steps")
        return options

    def for_children(self) -> dict[str, Any]:
        """As plain data. A schedule is a function, so it stays behind."""
        return {**vars(self), "schedule": None, "quiet": True}

    def merged(self, later: Options) -> tuple[Options, list[str]]:
        """With `later` filling in what was left at its default, and the names on which the two differ."""
        changes: dict[str, Any] = {}
        conflicts = []
        for option in fields(self):
            mine, theirs = getattr(self, option.name), getattr(later, option.name)
            if option.name == "output":
                changes["output"] = tuple(dict.fromkeys(mine + theirs))
            elif mine == option.default:
                changes[option.name] = theirs
            elif theirs not in (option.default, mine):
                conflicts.append(option.name)
        return replace(self, **changes), conflicts

    @property
    def has_window(self) -> bool:
        return bool(self.skip or self.steps or self.schedule)

    def records_step(self, step: int) -> bool:
        if self.schedule:
            return getattr(self.schedule(step), "name", "").startswith("RECORD")
        return self.skip <= step and (self.steps is None or step < self.skip + self.steps)

    def records_after(self, step: int) -> bool:
        # A schedule cannot be asked whether it has ended.
        return any(map(self.records_step, range(step, step + 50_000))) if self.schedule else step < self.skip
