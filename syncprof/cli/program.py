"""Runs a script, a module or a string as `python` itself would, and any other command as a child."""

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

from syncprof.errors import SyncprofError
from syncprof.importing import import_ours, make_way_for
from syncprof.model.ownership import COMMAND_FILE, PACKAGE
from syncprof.recording import native


def _on_path(name: str) -> str | None:
    """Our own environment's commands come first, since it need not be activated."""
    paths = (os.path.join(folder, name) for folder in (os.path.dirname(sys.executable), *os.get_exec_path()))
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _is_other_program(path: str) -> bool:
    """A binary, or a script for another interpreter."""
    if path.endswith((".py", ".pyc")) or not os.path.isfile(path) or not os.access(path, os.X_OK):
        return False
    with open(path, "rb") as file:
        start = file.read(512)
    if start.startswith(b"#!"):  # pip's launcher for a long path is a shell script and a Python one at once
        return b"python" not in start.partition(b"\n")[0] and b"\n'''exec'" not in start
    return start.startswith((b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe"))


def _run_as_child(command: list[str]) -> int:
    """It ends as the child does."""
    subprocess, signal = import_ours("subprocess"), import_ours("signal")
    child = subprocess.Popen(command, close_fds=False)
    signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the child too
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: child.send_signal(number))
    status = child.wait()
    return status if status >= 0 else 128 - status


@dataclass
class Program:
    kind: str  # "script", "-m", "-c" or "command"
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
        return cls("command" if _is_other_program(script) else "script", script, words[1:])

    @property
    def name(self) -> str:
        scripts = [word for word in self.arguments if word.endswith((".py", ".sh")) and self.kind == "command"]
        return "command" if self.kind == "-c" else os.path.basename([*scripts, self.target][0].rstrip("/\\"))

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
        folder = {"-m": os.getcwd(), "-c": "", "command": sys.path[0]}.get(self.kind)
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
        make_way_for(sys.path[0])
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
        if self.kind == "command":
            return _run_as_child([os.path.abspath(self.target), *self.arguments])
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
