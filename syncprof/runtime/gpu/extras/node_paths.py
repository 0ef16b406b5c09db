"""Reads the recorder's tree from inside the program, for the few features that cannot
leave that to the collector.
"""

from __future__ import annotations

from syncprof.ipc.layout import CODE, LINE, MODULE_CODE, NODE_WORDS, PARENT
from syncprof.ipc.messages import CodePlace


def path_of(nodes: memoryview, node: int) -> list[CodePlace]:
    """Return the lines of a node and its callers, outermost first."""
    places = []
    while node > 0:
        at = node * NODE_WORDS
        if nodes[at + CODE] != MODULE_CODE:
            places.append((nodes[at + CODE], nodes[at + LINE]))
        node = nodes[at + PARENT]
    return places[::-1]
