"""Arguments and file lists that several commands share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from syncprof.errors import SyncprofError
from syncprof.options import ENDINGS, GPU_MODES

Start = Callable[[], int]


class Parser(argparse.ArgumentParser):
    def __init__(
        self, command: str, description: str, usage: str | None = None
    ) -> None:
        super().__init__(
            prog=f"syncprof {command}".strip(),
            description=description,
            usage=usage,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise SyncprofError(f"{message} (see {self.prog} --help)")

    def add_output_options(self) -> None:
        endings = ", ".join(ENDINGS)
        self.add_argument(
            "-o",
            "--output",
            action="append",
            default=[],
            metavar="FILE",
            help=f"save as {endings}; repeatable",
        )
        self.add_argument(
            "--details", action="store_true", help="show every table, sync and function"
        )
        self.add_argument("-q", "--quiet", action="store_true", help="print no report")
        self.add_lprof_option()

    def add_pattern_option(self) -> None:
        self.add_argument(
            "-p", "--prof-mod", action="append", default=[], metavar="WHAT",
            help="profile only this file, folder, package, module, class or function; repeatable",
        )  # fmt: skip

    def add_lprof_option(self) -> None:
        self.add_argument(
            "--lprof-times",
            choices=("adjusted", "measured"),
            default="adjusted",
            help="the times in a .lprof file",
        )

    def add_recording_options(self) -> None:
        self.add_argument(
            "--gpu",
            choices=GPU_MODES,
            default="auto",
            help="how GPU time is measured (default: auto)",
        )
        self.add_argument(
            "--skip",
            type=int,
            default=0,
            metavar="N",
            help="leave out the first N steps",
        )
        self.add_argument(
            "--steps",
            type=int,
            metavar="N",
            help="record N steps, then save and detach",
        )
        self.add_argument(
            "--ops",
            action="store_true",
            help="the operators of each line, with their times and shapes",
        )
        self.add_argument(
            "--memory",
            action="store_true",
            help="GPU memory kept and peak for each line",
        )
        self.add_argument(
            "--nvtx",
            action="store_true",
            help="emit an NVTX range for each profiled line",
        )
        self.add_argument(
            "--no-libraries",
            dest="libraries",
            action="store_false",
            help="do not follow the work into libraries",
        )
        self.add_argument(
            "--no-children",
            dest="children",
            action="store_false",
            help="do not follow child processes",
        )
        self.add_argument(
            "--ranks",
            metavar="LIST",
            help="the ranks to profile, such as 0,2-5 (default: all)",
        )

    def split_at_program(self, arguments: list[str]) -> tuple[list[str], list[str]]:
        """Ours, and the program with its own arguments, which may look like ours."""
        takes_value = {
            flag: action.nargs
            for action in self._actions
            for flag in action.option_strings
        }
        position = 0
        while position < len(arguments):
            word = arguments[position]
            if word == "--":
                return arguments[:position], arguments[position + 1 :]
            if word[:2] in ("-m", "-c") or not word.startswith("-") or word == "-":
                break
            flag = word
            if (
                not word.startswith("--") and len(word) > 2
            ):  # a bundle, such as -lv or -lvo
                valued = next(
                    (
                        n
                        for n in range(1, len(word))
                        if takes_value.get(f"-{word[n]}") != 0
                    ),
                    0,
                )
                if valued and word[valued:] in ("m", "c"):
                    return [*arguments[:position], word[:valued]], [
                        f"-{word[valued]}",
                        *arguments[position + 1 :],
                    ]
                flag = f"-{word[-1]}" if valued == len(word) - 1 else ""
            nargs, following = (
                takes_value.get(flag, 0),
                "".join(arguments[position + 1 : position + 2]),
            )
            position += 1 + (
                nargs is None
                or (nargs == "?" and following.replace(".", "").isdecimal())
            )
        return arguments[:position], arguments[position:]


def recording_options(parsed: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(parsed, name)
        for name in (
            "gpu",
            "skip",
            "steps",
            "ops",
            "memory",
            "nvtx",
            "ranks",
            "lprof_times",
            "libraries",
            "children",
        )
    }


def split_patterns(values: list[str]) -> list[str]:
    patterns: list[str] = []
    for value in values:  # as in kernprof, an empty one clears those before it
        patterns = (
            patterns + [part.strip() for part in value.split(",") if part.strip()]
            if value
            else []
        )
    return patterns


def expand_folders(
    paths: Iterable[str], is_wanted: Callable[[str], bool], what: str
) -> list[str]:
    files = []
    for path in paths:
        if not os.path.isdir(path):
            files.append(path)
            continue
        found = [
            os.path.join(folder, name)
            for folder, _, names in os.walk(path)
            for name in names
            if name[0] != "."
        ]
        found = sorted(filter(is_wanted, found), key=lambda name: (len(name), name))
        if not found:
            raise SyncprofError(f"{path} holds no {what}")
        files += found
    return list(dict.fromkeys(files))


def protect_inputs(inputs: Iterable[str], outputs: Iterable[str]) -> None:
    if clash := set(map(os.path.realpath, inputs)) & set(
        map(os.path.realpath, outputs)
    ):
        raise SyncprofError(f"{clash.pop()} is an input, so it cannot be an output too")
