"""Finds the source lines behind each launch in the Python that Inductor generates.

A warm cache brings the files and line numbers of whoever filled it. Dynamo's graph is
made anew in each process, so a cached place is believed only once it has been found
there by its function and text.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from syncprof.ipc.messages import DynamoGraph, InductorWrapper

SourceFrame = tuple[str, int, str]  # file, line, function
Chain = tuple[SourceFrame, ...]  # outermost first

_TRACE_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n\s*(.*)')
# In Inductor's graph.
_PLACE = re.compile(
    r"\s*# (?:Backward of forward node: )?File: (.+):(\d+) in (\S+), code: (.*)"
)
_NODE = re.compile(r"\s*(\w+)(?:: \S.*?)? = ")
# In its wrapper.
_SOURCE_NODES = re.compile(
    r"\s*# (?:Topologically Sorted |Unsorted )?Source Nodes: \[(.*?)\]"
)
_KERNEL_NODE = re.compile(r"#\s+%(\w+) .*= call_function")
_KERNEL_DEFINITION = re.compile(r"(\w+) = async_compile\.")
_LAUNCH = re.compile(
    r" \s*(?:\w+ = )?(?:(\w+)\.run\(|extern_kernels\.|torch\.ops\.|aten\.)"
)


class NodeOrigin(NamedTuple):
    chain: Chain
    modules: tuple[int, ...] = ()  # the nn.Modules around it, outermost first
    caller: int = 0  # the module that was being called when it was compiled


class _CachedPlace(NamedTuple):
    file: str
    line: int
    function: str
    code: str


class _Launch(NamedTuple):
    line: int
    named_nodes: list[str]  # by the comment above it
    kernel_nodes: list[str]  # by the comment above its Triton kernel


def _cached_places(graph: str) -> dict[str, _CachedPlace]:
    """Return the place of each node in Inductor's graph."""
    places = {}
    place = None
    for text in graph.split("\n"):
        comment = _PLACE.match(text)
        node = _NODE.match(text)
        if comment:
            file, line, function, code = comment.groups()
            place = _CachedPlace(file, int(line), function, code.strip())
        elif text.lstrip().startswith("# No stacktrace"):
            place = None
        elif place and node:
            places[node[1]] = place
    return places


def _launches(wrapper: str) -> Iterator[_Launch]:
    kernels: dict[str, list[str]] = {}
    kernel_nodes: list[str] = []
    named_nodes: list[str] = []
    for number, text in enumerate(wrapper.split("\n"), 1):
        heading = _SOURCE_NODES.match(text)
        if heading:
            kernel_nodes = []
            named_nodes = heading[1].split(", ")
        elif node := _KERNEL_NODE.match(text):
            kernel_nodes.append(node[1])
        elif kernel := _KERNEL_DEFINITION.match(text):
            kernels[kernel[1]] = kernel_nodes
            named_nodes = []
        elif named_nodes and (launch := _LAUNCH.match(text)):
            triton_kernel = launch[1]
            if not triton_kernel:  # the comment lists too many for a library's kernel
                named_nodes = named_nodes[-1:]
            yield _Launch(number, named_nodes, kernels.get(triton_kernel, []))
            named_nodes = []


class InductorMap:
    def __init__(self) -> None:
        # By a wrapper's file and line.
        self.origins: dict[str, dict[int, list[NodeOrigin]]] = {}
        self.backward_files: set[str] = set()
        self.has_unplaced = False
        self._dynamo_nodes: dict[str, NodeOrigin] = {}  # of the latest graph
        # By the innermost frame's function and text, and then by that frame.
        self._chains: dict[tuple[str, str], dict[SourceFrame, Chain]] = defaultdict(
            dict
        )

    def add_graph(self, graph: DynamoGraph) -> None:
        self._dynamo_nodes = {}
        for name, trace in graph.traces.items():
            frames = _TRACE_FRAME.findall(trace)
            if not frames:
                continue
            chain = tuple(
                (file, int(line), function) for file, line, function, _ in frames
            )
            self._dynamo_nodes[name] = NodeOrigin(
                chain, graph.modules.get(name, ()), graph.caller
            )
            _, _, function, code = frames[-1]
            self._chains[function, code.strip()].setdefault(chain[-1], chain)

    def _chain_of(
        self, place: _CachedPlace, all_places: list[_CachedPlace]
    ) -> Chain | None:
        fresh = self._chains.get((place.function, place.code), {})
        # The same text may stand twice in a function. Then the order decides.
        alike = [
            other
            for other in all_places
            if (other.function, other.code) == (place.function, place.code)
        ]
        if len(alike) == len(fresh):
            return fresh[sorted(fresh)[alike.index(place)]]
        return fresh.get((place.file, place.line, place.function))

    def _inductor_nodes(self, graph: str) -> dict[str, NodeOrigin]:
        """Place the nodes of Inductor's graph.

        Text does not tell one layer from the next.
        """
        places = _cached_places(graph)
        distinct = sorted(set(places.values()))
        origins = {}
        for place in distinct:
            chain = self._chain_of(place, distinct)
            if chain:
                origins[place] = NodeOrigin(chain)
        return {
            name: origins[place] for name, place in places.items() if place in origins
        }

    def add_wrapper(self, wrapper: InductorWrapper) -> None:
        nodes = self._inductor_nodes(wrapper.graph)
        # In backward, a launch's comment names Inductor's nodes instead of Dynamo's.
        named = nodes if wrapper.is_backward else self._dynamo_nodes
        by_line = {}
        for launch in _launches(wrapper.source):
            origins = [named[name] for name in launch.named_nodes if name in named]
            # Layers share kernels, and a kernel's own comment speaks of its first use.
            if not origins:
                origins = [nodes[name] for name in launch.kernel_nodes if name in nodes]
            by_source_line = {origin.chain[-1]: origin for origin in origins}
            by_line[launch.line] = list(by_source_line.values())
        is_cache_foreign = not nodes and " File: " in wrapper.graph
        if by_line and (is_cache_foreign or not any(by_line.values())):
            self.has_unplaced = True
        self.origins[wrapper.file] = by_line
        if wrapper.is_backward:
            self.backward_files.add(wrapper.file)
