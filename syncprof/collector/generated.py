"""Finds the source lines behind each launch in the Python that Inductor generates.

A warm cache brings the files and line numbers of whoever filled it. Dynamo's graph is made anew in
each process, so a cached place is believed only once it has been found there by its function and text.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import NamedTuple

Frame = tuple[str, int, str]  # file, line, function
Chain = tuple[Frame, ...]  # outermost first
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n\s*(.*)')
_PLACE = re.compile(
    r"\s*# (?:Backward of forward node: )?File: (.+):(\d+) in (\S+), code: (.*)"
)
_NODE = re.compile(r"\s*(\w+)(?:: \S.*?)? = ")
_SOURCE_NODES = re.compile(
    r"\s*# (?:Topologically Sorted |Unsorted )?Source Nodes: \[(.*?)\]"
)
_LAUNCH = re.compile(
    r"\s*(?:\w+ = )?(?:(\w+)\.run\(|extern_kernels\.|torch\.ops\.|aten\.)"
)


class Origin(NamedTuple):
    chain: Chain
    modules: tuple[int, ...] = ()  # the nn.Modules around it, outermost first
    caller: int = 0  # the module that was being called when it was compiled


class Generated:
    def __init__(self) -> None:
        self.lines: dict[
            str, dict[int, list[Origin]]
        ] = {}  # by a wrapper's file and line
        self.backward_files: set[str] = set()
        self.has_unplaced = False
        self._latest: dict[
            str, Origin
        ] = {}  # by the name of a node in Dynamo's latest graph
        self._by_text: dict[tuple[str, str], dict[Frame, Chain]] = defaultdict(dict)

    def add_graph(
        self, traces: dict[str, str], modules: dict[str, tuple[int, ...]], caller: int
    ) -> None:
        self._latest = {}
        for name, trace in traces.items():
            if frames := _FRAME.findall(trace):
                chain = tuple(
                    (file, int(line), function) for file, line, function, _ in frames
                )
                self._latest[name] = Origin(chain, modules.get(name, ()), caller)
                self._by_text[frames[-1][2], frames[-1][3].strip()].setdefault(
                    chain[-1], chain
                )

    def _repaired(self, graph: str) -> dict[str, Origin]:
        """By the name of a node in Inductor's graph. Text does not tell one layer from the next."""
        places, place = {}, None
        for text in graph.split("\n"):
            if found := _PLACE.match(text):
                place = found[1], int(found[2]), found[3], found[4].strip()
            elif text.lstrip().startswith("# No stacktrace"):
                place = None
            elif place and (node := _NODE.match(text)):
                places[node[1]] = place
        chains, distinct = {}, sorted(set(places.values()))
        for file, line, function, code in distinct:
            # The same text may stand twice in a function. Then the order decides.
            cached, fresh = (
                [p[:2] for p in distinct if p[2:] == (function, code)],
                self._by_text.get((function, code), {}),
            )
            if len(cached) == len(fresh):
                chains[file, line] = fresh[sorted(fresh)[cached.index((file, line))]]
            elif (file, line, function) in fresh:
                chains[file, line] = fresh[file, line, function]
        return {
            name: Origin(chains[place[:2]])
            for name, place in places.items()
            if place[:2] in chains
        }

    def add_wrapper(
        self, file: str, source: str, graph: str, is_backward: bool
    ) -> None:
        nodes, found = self._repaired(graph), {}
        members: dict[str, list[str]] = {}  # a Triton kernel's nodes
        fragment, named = list[str](), list[str]()
        for number, text in enumerate(source.split("\n"), 1):
            if heading := _SOURCE_NODES.match(text):
                fragment, named = [], heading[1].split(", ")
            elif node := re.match(r"#\s+%(\w+) .*= call_function", text):
                fragment.append(node[1])
            elif kernel := re.match(r"(\w+) = async_compile\.", text):
                members[kernel[1]], named = fragment, []
            elif named and text.startswith(" ") and (launch := _LAUNCH.match(text)):
                # Its comment lists too many for a library's kernel, and in backward, Inductor's nodes among Dynamo's.
                by_name = [
                    (nodes if is_backward else self._latest).get(name)
                    for name in (named if launch[1] else named[-1:])
                ]
                # Layers share kernels, and a kernel's own comment speaks of its first use, so that comes second.
                origins = [*filter(None, by_name)] or [
                    *filter(None, map(nodes.get, members.get(launch[1], ())))
                ]
                found[number], named = (
                    list({origin.chain[-1]: origin for origin in origins}.values()),
                    [],
                )
        if not any(found.values()) or (not nodes and " File: " in graph):
            self.has_unplaced |= bool(found)
        self.lines[file] = found
        if is_backward:
            self.backward_files.add(file)
