"""What torch.compile has made: the source lines behind its generated code, its
recompiles and its graph breaks.
"""

from __future__ import annotations

import re
from types import CodeType, FrameType
from typing import Any

from syncprof.ipc.messages import Compiled, DynamoGraph, InductorWrapper, Send
from syncprof.model.ownership import RUNTIME
from syncprof.runtime import torch_internals
from syncprof.runtime.tracing.modules import Modules
from syncprof.runtime.tracing.sources import Sources
from syncprof.runtime.tracing.targets import absolute, owner_of_file


class Compiles:
    def __init__(self, send: Send, sources: Sources, known_breaks: int) -> None:
        self._send = send
        self._sources = sources
        self._known_breaks = known_breaks

    def _new_graph_breaks(self) -> list[tuple[str, int, str]]:
        breaks = torch_internals.graph_breaks()
        was_reset = len(breaks) < self._known_breaks
        new = breaks if was_reset else breaks[self._known_breaks :]
        self._known_breaks = len(breaks)
        return [(absolute(file), line, reason) for file, line, reason in new]

    def on_compiled(self, frame: FrameType, seconds: float) -> None:
        """Report a compile.

        `frame` is Dynamo's, as it ends its work on one function.
        """
        code = frame.f_locals.get("code")
        if not isinstance(code, CodeType):
            return
        if not torch_internals.is_dynamos_compile(frame.f_code):
            return
        reason, failure = torch_internals.last_compile_reasons()
        breaks = self._new_graph_breaks()
        file = absolute(code.co_filename)
        if failure and not breaks:
            # A break in a loop gives up the whole function, and is listed nowhere else.
            breaks = [(file, code.co_firstlineno, failure)]
        self._send(Compiled(file, code.co_firstlineno, reason, seconds, breaks))

    def on_graph(self, frame: FrameType, modules: Modules, callers: list[Any]) -> None:
        """Report Dynamo's graph, the only one that is sure to name this run's files.

        `frame` is Inductor's, as it takes that graph.
        """
        traces = torch_internals.node_traces(frame)
        if not traces:
            return
        for file in set(re.findall(r'File "(.+)", line', "\n".join(traces.values()))):
            if owner_of_file(file) != RUNTIME:
                self._sources.read_file(file)
        known: dict[Any, int] = {}
        modules_of_nodes = {}
        for node, stack in torch_internals.node_modules(frame).items():
            for module in stack:
                if module not in known:
                    known[module] = modules.number_at(*module, callers)
            modules_of_nodes[node] = tuple(known[each] for each in stack if known[each])
        caller = modules.numbers.get(id(callers[0]), 0) if callers else 0
        self._send(DynamoGraph(traces, modules_of_nodes, int(caller)))

    def on_wrapper(self, frame: FrameType) -> None:
        wrapper = torch_internals.generated_wrapper(frame)
        if wrapper:
            self._send(InductorWrapper(*wrapper))
