"""An NVTX range for each profiled line, so that source lines appear in Nsight Systems."""

from __future__ import annotations

import functools
from collections import defaultdict
from threading import get_ident

from syncprof.device import torch_private
from syncprof.device.base import Host
from syncprof.stacks import line_label


class LineRanges:
    def __init__(self, host: Host) -> None:
        self._labels = functools.cache(lambda node: [line_label(at) for at in host.stacks.path(host.stack_of(node))])
        self._nvtx = torch_private.torch().cuda.nvtx
        self._open: dict[int, list[tuple[str, object]]] = defaultdict(list)

    def on_boundary(self, previous: int, node: int, is_line: bool, start: int) -> None:
        labels, opened = self._labels(node), self._open[get_ident()]
        shared = 0
        while shared < min(len(labels) - is_line, len(opened)) and labels[shared] == opened[shared][0]:
            shared += 1
        # Not push and pop: the program's own ranges span lines, and the two stacks would cross.
        while len(opened) > shared:
            self._nvtx.range_end(opened.pop()[1])
        opened += [(label, self._nvtx.range_start(label)) for label in labels[shared:]]

    def stop(self) -> None:
        for opened in self._open.values():
            while opened:
                self._nvtx.range_end(opened.pop()[1])
