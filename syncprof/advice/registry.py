"""The rules that each profile is put through. `straggler` is for a merge alone."""

from syncprof.advice.finding import Rule
from syncprof.advice.rules import (
    attention,
    autocast,
    channels_last,
    checkpoint,
    fuse,
    fused_optimizer,
    garbage_collection,
    graph_break,
    host_line,
    launch_overhead,
    loader,
    overlap,
    recompile,
    sync,
    tf32,
    transfer,
    warm_up,
)

RULES: list[Rule] = [
    sync.find,
    loader.find,
    transfer.find,
    garbage_collection.find,
    checkpoint.find,
    recompile.find,
    warm_up.find,
    launch_overhead.find,
    graph_break.find,
    host_line.find,
    tf32.find,
    autocast.find,
    attention.find,
    channels_last.find,
    fuse.find,
    fused_optimizer.find,
    overlap.find,
]
