"""An NVTX range for each profiled line, so that source lines appear in Nsight Systems."""

from __future__ import annotations

import functools
from collections import defaultdict

from syncprof.model.stacks import Location, line_label
from syncprof.runtime import torch_internals
from syncprof.runtime.gpu.backend import GpuContext
from syncprof.runtime.gpu.extras.node_paths import path_of
from syncprof.unpatched import get_ident


class LineRanges:
    def __init__(self, context: GpuContext) -> None:
        nodes = context.client.shared.nodes
        scopes = context.tracer.selection.scopes

        def labels(node: int) -> list[str]:
            places = ((scopes[code_id], line) for code_id, line in path_of(nodes, node))
            return [
                line_label(Location(scope, line or scope.first_line))
                for scope, line in places
                if scope.kind != "generated"
            ]

        self._labels = functools.cache(labels)
        self._nvtx = torch_internals.torch().cuda.nvtx
        self._open: dict[int, list[tuple[str, object]]] = defaultdict(list)

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        labels = self._labels(node)
        opened = self._open[get_ident()]
        shared = 0
        while (
            shared < min(len(labels) - is_line, len(opened))
            and labels[shared] == opened[shared][0]
        ):
            shared += 1
        # Not push and pop: the program's own ranges span lines, and the two stacks
        # would cross.
        while len(opened) > shared:
            self._nvtx.range_end(opened.pop()[1])
        opened += [(label, self._nvtx.range_start(label)) for label in labels[shared:]]

    def stop(self) -> None:
        for opened in self._open.values():
            while opened:
                self._nvtx.range_end(opened.pop()[1])
