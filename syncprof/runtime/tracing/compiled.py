"""What torch.compile has made: the source lines behind its generated code, its recompiles and its graph breaks."""

from __future__ import annotations

import re
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from syncprof.model.ownership import RUNTIME
from syncprof.runtime import torch_internals
from syncprof.runtime.tracing.modules import Modules
from syncprof.runtime.tracing.sources import Sources
from syncprof.runtime.tracing.targets import absolute, owner_of_file


class Compiles:
    def __init__(
        self, send: Callable[..., None], sources: Sources, known_breaks: int
    ) -> None:
        self._send, self._sources = send, sources
        self._breaks = known_breaks

    def on_compiled(self, frame: FrameType, seconds: float) -> None:
        """`frame` is Dynamo's, as it ends its work on one function."""
        code = frame.f_locals.get("code")
        if not isinstance(code, CodeType) or not torch_internals.is_dynamos_compile(
            frame.f_code
        ):
            return
        reason, failure = torch_internals.last_compile_reasons()
        every = torch_internals.graph_breaks()
        breaks = [
            (absolute(file), line, why)
            for file, line, why in every[
                self._breaks if len(every) >= self._breaks else 0 :
            ]
        ]
        self._breaks, place = (
            len(every),
            (absolute(code.co_filename), code.co_firstlineno),
        )
        if (
            failure and not breaks
        ):  # a break in a loop gives up the whole function, and is listed nowhere else
            breaks = [(*place, failure)]
        self._send("compiled", [(*place, reason, seconds)], breaks)

    def on_graph(self, frame: FrameType, modules: Modules, callers: list[Any]) -> None:
        """`frame` is Inductor's, as it takes Dynamo's graph. Only that graph is sure to name this run's files."""
        if traces := torch_internals.node_traces(frame):
            for file in {
                file
                for trace in traces.values()
                for file in re.findall(r'File "(.+)", line', trace)
            }:
                if owner_of_file(file) != RUNTIME:
                    self._sources.read_file(file)
            around = torch_internals.node_modules(frame)
            distinct = dict.fromkeys(
                module for stack in around.values() for module in stack
            )
            known = {module: modules.number_at(*module, callers) for module in distinct}
            numbers = {
                name: tuple(filter(None, map(known.get, stack)))
                for name, stack in around.items()
            }
            self._send(
                "graph",
                traces,
                numbers,
                int(modules.numbers.get(id(callers[0]), 0)) if callers else 0,
            )

    def on_wrapper(self, frame: FrameType) -> None:
        if wrapper := torch_internals.generated_wrapper(frame):
            self._send("wrapper", *wrapper)
