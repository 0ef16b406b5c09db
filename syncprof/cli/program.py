"""Runs a script, a module or a string as `python` itself would, or becomes any other
command.
"""

from __future__ import annotations

import builtins
import functools
import importlib.machinery
import importlib.util
import itertools
import linecache
import os
import runpy
import sys
import zipimport
from types import FrameType, ModuleType, TracebackType
from typing import Any, NamedTuple

from syncprof.cli import command
from syncprof.errors import SyncprofError
from syncprof.importing import make_way_for
from syncprof.model.ownership import COMMAND_FILE, PACKAGE
from syncprof.runtime import extensions
from syncprof.runtime.controller import controller

_PYTHON_ENDINGS = (".py", ".pyc", ".pyz", ".zip")


def _is_python_file(path: str) -> bool:
    """Tell whether `python PATH` is what the user means, and not the file as a command."""
    if os.path.isdir(path):
        return os.path.exists(os.path.join(path, "__main__.py"))
    if not os.path.isfile(path):
        return False
    if path.endswith(_PYTHON_ENDINGS) or not os.access(path, os.X_OK):
        return True
    if os.name != "posix":
        return False
    with open(path, "rb") as file:
        start = file.read(512)
    # Without #!, only text is left to tell: some file systems make every file
    # executable.
    return (
        not start.startswith(b"#!") and b"\0" not in start and not path.endswith(".sh")
    )


class Program(NamedTuple):
    kind: str  # "script", "-m", "-c" or "command"
    target: str
    arguments: list[str]
    as_typed: str = ""

    @classmethod
    def parse(cls, words: list[str]) -> Program:
        if words and words[0][:2] in ("-m", "-c"):
            kind = words[0][:2]
            attached = words[0][2:]
            rest = [attached, *words[1:]] if attached else words[1:]
            if not rest:
                raise SyncprofError(
                    f"{kind} needs {'a module' if kind == '-m' else 'some code'} after it"
                )
            return cls(kind, rest[0], rest[1:])
        if not words:
            raise SyncprofError("give a script to run, or -m and a module")
        word = words[0]
        path = word if os.path.exists(word) else None
        if os.sep not in word and not _is_python_file(word):
            path = command.find_on_path(word) or path
        if path is None:
            raise SyncprofError(f"cannot read {word}: no such file")
        if path == word and (
            os.path.isdir(path) or _is_python_file(path) or not os.path.isfile(path)
        ):
            if not os.access(path, os.R_OK):
                raise SyncprofError(f"cannot read {word}: permission denied")
            return cls("script", path, words[1:])
        if path.endswith(".py"):
            return cls("script", path, words[1:])
        return cls("command", os.path.abspath(path), words[1:], word)

    @property
    def name(self) -> str:
        """What its files are named after.

        For a launcher, that is the script that it runs.
        """
        if self.kind == "-c":
            return "command"
        words = self.arguments if self.kind == "command" else []
        for before, word in itertools.pairwise(["", *words]):
            is_script = word.endswith((".py", ".sh")) and os.path.isfile(word)
            is_module = before == "-m" and word.replace(".", "_").isidentifier()
            if is_script or (is_module and word != "torch.distributed.run"):
                return os.path.basename(word)
        return os.path.basename(self.target.rstrip("/\\"))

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
                os.path.abspath(self.target)
                if self._is_archive
                else os.path.dirname(os.path.realpath(self.target))
            )
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = folder
        elif self.kind == "script" and self._is_archive:
            sys.path.insert(0, folder)
        # Only the top package: finding a submodule would import its parents.
        if self.kind == "-m" and (
            self.target[:1] in ("", ".")
            or not importlib.util.find_spec(self.target.split(".")[0])
        ):
            raise SyncprofError(f"no module named {self.target}")

    def execute(self) -> None:
        # It stays in place afterwards: threads and exit handlers may still pickle its
        # classes.
        main = ModuleType("__main__")
        sys.modules["__main__"] = main
        vars(main)["__builtins__"] = builtins
        if sys.version_info < (3, 14):
            vars(main)["__annotations__"] = {}
        make_way_for(sys.path[0])
        sys.argv = [
            self.target if self.kind == "script" else self.kind,
            *self.arguments,
        ]
        if self.kind == "-m":
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
        elif self.kind == "-c":
            linecache.cache[COMMAND_FILE] = (
                len(self.target),
                None,
                self.target.splitlines(True),
                COMMAND_FILE,
            )
            exec(
                compile(self.target, COMMAND_FILE, "exec", dont_inherit=True),
                vars(main),
            )
        elif self._is_archive:
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            path = os.path.abspath(self.target)
            is_compiled = path.endswith(".pyc")
            loader_type: Any = importlib.machinery.SourceFileLoader
            if is_compiled:
                loader_type = importlib.machinery.SourcelessFileLoader
            loader = loader_type("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            code = (
                loader.get_code("__main__")
                if is_compiled
                else compile(loader.get_data(path), path, "exec", dont_inherit=True)
            )
            exec(code or "", vars(main))

    def run(self) -> int:
        if self.kind == "command":
            return command.become(self.target, [self.as_typed, *self.arguments])
        depth = 1  # execute()
        if sys.version_info < (3, 12):
            depth += 1  # its call of exec()
        frame: FrameType | None = sys._getframe()
        while frame:
            depth += 1
            frame = frame.f_back
        lend_frames = getattr(extensions.load("tracing._recorder"), "lend_frames", int)
        # The program gets the recursion that it would have without us.
        lend_frames(depth)
        try:
            self.execute()
        except SystemExit as error:
            controller.exit_error = error
            raise
        except BaseException:
            # Python itself prints it and picks the exit status, so only our frames need
            # hiding.
            sys.excepthook = functools.partial(_without_our_frames, sys.excepthook)
            raise
        finally:
            lend_frames(-depth)
        return 0


def _without_our_frames(
    hook: Any,
    kind: type[BaseException],
    error: BaseException,
    frames: TracebackType | None,
) -> None:
    first = frames
    while frames:
        if frames.tb_frame.f_code is Program.execute.__code__:
            first = frames.tb_next
        frames = frames.tb_next
    last = first  # a Ctrl-C can land in one of our callbacks
    while (
        last
        and last.tb_next
        and not last.tb_next.tb_frame.f_code.co_filename.startswith(PACKAGE)
    ):
        last = last.tb_next
    if last and isinstance(error, KeyboardInterrupt):
        last.tb_next = None
    hook(kind, error.with_traceback(first), first)
