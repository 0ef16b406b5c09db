"""Runs a script, a module or a string as `python` itself would, with kernprof's builtin `profile`."""

from __future__ import annotations

import builtins
import functools
import importlib.machinery
import importlib.util
import linecache
import os
import runpy
import sys
import zipimport
from dataclasses import dataclass
from types import ModuleType, TracebackType
from typing import Any

from syncprof import api
from syncprof.errors import SyncprofError
from syncprof.importing import forget, shadowed_by
from syncprof.model.ownership import PACKAGE
from syncprof.options import Options
from syncprof.recording import native
from syncprof.recording.imports import after_import

COMMAND_FILE = "<syncprof-command>"
_ALWAYS_LOADED = set("os abc codecs encodings io site stat posixpath genericpath zipimport importlib runpy".split())


def _on_path(name: str) -> str | None:
    paths = (os.path.join(folder, name) for folder in os.get_exec_path())
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


@dataclass
class Program:
    kind: str  # "script", "-m" or "-c"
    target: str
    arguments: list[str]

    @classmethod
    def parse(cls, words: list[str]) -> Program:
        if words and words[0][:2] in ("-m", "-c"):
            kind, rest = words[0][:2], ([words[0][2:]] if words[0][2:] else []) + words[1:]
            if not rest:
                raise SyncprofError(f"{kind} needs {'a module' if kind == '-m' else 'some code'} after it")
            return cls(kind, rest[0], rest[1:])
        if not words:
            raise SyncprofError("give a script to run, or -m and a module")
        script = words[0] if os.path.exists(words[0]) else _on_path(words[0])
        if script is None or not os.access(script, os.R_OK):
            raise SyncprofError(f"cannot read {words[0]}: {'no such file' if script is None else 'permission denied'}")
        return cls("script", script, words[1:])

    @property
    def name(self) -> str:
        return "command" if self.kind == "-c" else os.path.basename(self.target.rstrip("/\\"))

    @property
    def _is_archive(self) -> bool:
        try:
            return os.path.isdir(self.target) or (
                os.path.isfile(self.target) and bool(zipimport.zipimporter(self.target))
            )
        except (ImportError, EOFError):
            return False

    def check(self) -> None:
        """Put its folder on the path, and see that it is there."""
        folder = {"-m": os.getcwd(), "-c": ""}.get(self.kind)
        if folder is None:
            folder = (
                os.path.abspath(self.target) if self._is_archive else os.path.dirname(os.path.realpath(self.target))
            )
        if getattr(sys.flags, "safe_path", False):
            sys.path[:0] = [folder] * (self.kind == "script" and self._is_archive)
        else:
            sys.path[0] = folder
        # Only the top package: finding a submodule would import its parents.
        if self.kind == "-m" and (
            self.target[:1] in ("", ".") or not importlib.util.find_spec(self.target.split(".")[0])
        ):
            raise SyncprofError(f"no module named {self.target}")

    def execute(self) -> None:
        # It stays in place afterwards: threads and exit handlers may still pickle its classes.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, **{"__annotations__": {}} if sys.version_info < (3, 14) else {})
        # The program's own module must win over one of the same name that only we had imported.
        forget(shadowed_by(sys.path[0]) - _ALWAYS_LOADED)
        sys.argv = [self.target if self.kind == "script" else self.kind, *self.arguments]
        if self.kind == "-m":
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
        elif self.kind == "-c":
            linecache.cache[COMMAND_FILE] = len(self.target), None, self.target.splitlines(True), COMMAND_FILE
            exec(compile(self.target, COMMAND_FILE, "exec", dont_inherit=True), vars(main))
        elif self._is_archive:
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            path = os.path.abspath(self.target)
            is_compiled = path.endswith(".pyc")
            loader = (
                importlib.machinery.SourcelessFileLoader if is_compiled else importlib.machinery.SourceFileLoader
            )("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            code = (
                loader.get_code("__main__")
                if is_compiled
                else compile(loader.get_data(path), path, "exec", dont_inherit=True)
            )
            exec(code or "", vars(main))

    def run(self) -> int:
        frame, depth = sys._getframe(), 1 + (sys.version_info < (3, 12))  # execute(), and its call of exec()
        while frame:
            frame, depth = frame.f_back, depth + 1  # type: ignore[assignment]
        lend_frames = getattr(native.extension("lines._recorder"), "lend_frames", int)
        lend_frames(depth)  # the program gets the recursion that it would have without us
        try:
            self.execute()
        except SystemExit:
            raise
        except BaseException:
            # Python itself prints it and picks the exit status, so only our frames need hiding.
            sys.excepthook = functools.partial(_without_our_frames, sys.excepthook)
            raise
        finally:
            lend_frames(-depth)
        return 0


def _without_our_frames(
    hook: Any, kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    first = frames
    while frames:
        if frames.tb_frame.f_code is Program.execute.__code__:
            first = frames.tb_next
        frames = frames.tb_next
    last = first  # a Ctrl-C can land in one of our callbacks
    while last and last.tb_next and not last.tb_next.tb_frame.f_code.co_filename.startswith(PACKAGE):
        last = last.tb_next
    if last and isinstance(error, KeyboardInterrupt):
        last.tb_next = None
    hook(kind, error.with_traceback(first), first)


class BuiltinProfile:
    """kernprof's `profile`: a decorator, a context manager, and enable() and disable()."""

    def __init__(self, is_active: bool) -> None:
        self._is_active = is_active

    def __call__(self, target: Any) -> Any:
        return api.decorate(target, Options()) if self._is_active else target

    add_function = add_callable = add_class = add_module = __call__

    def _section(self, is_open: bool) -> None:
        if self._is_active:
            api.mark_section(sys._getframe(2), is_open)

    def enable(self) -> None:
        self._section(True)

    def disable(self, *_: object) -> None:
        self._section(False)

    __enter__ = enable_by_count = enable
    __exit__ = disable_by_count = disable

    def __reduce__(self) -> tuple[Any, ...]:
        return provide_profile, (False,)


def provide_profile(is_active: bool) -> BuiltinProfile:
    profile = vars(builtins).setdefault("profile", BuiltinProfile(is_active))
    if is_active:
        after_import("line_profiler", lambda: sys.modules["line_profiler"].profile._kernprof_overwrite(profile))
        after_import("multiprocessing.spawn", lambda: _hand_to_spawned_children(profile))
    return profile


def _hand_to_spawned_children(profile: BuiltinProfile) -> None:
    """They import the script afresh, and would fail on `@profile`. Unpickling this provides it first."""
    spawn: Any = sys.modules["multiprocessing.spawn"]
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "syncprof": profile}
