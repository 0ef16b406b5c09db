"""Advice about the time in which the GPU has nothing to compute. A saving is at most that part of the budget."""

from __future__ import annotations

import math
from collections.abc import Iterator

from syncprof.advice.context import AdviceContext
from syncprof.advice.workers import UNSEEN
from syncprof.analysis.constants import LAUNCH_GAP_NS
from syncprof.model.text import counted, duration
from syncprof.profile import Advice

HOST_LINES = 2


def loader(context: AdviceContext) -> Iterator[Advice]:
    idle, loaders, at = (
        context.budget["input"],
        context.observed.loaders,
        context.observed.idle_at["input"],
    )
    if not idle:
        return
    workers, made_at = min(
        ((workers, place) for (workers, _), place in loaders.items()),
        default=(None, ("", 0)),
    )
    if (
        len({count for count, _ in loaders}) > 1
    ):  # the idle time does not say which of them it is in
        workers = None
    place = context.top(at)
    function = context.function_at(place)
    evidence = f"The GPU idles for {context.time(idle)} while a batch is loaded"
    if workers is None:
        change = "Give the DataLoader more workers, or do less work for each sample."
    else:
        # Workers that cannot keep up are busy for the whole of a step.
        loading = (
            workers * context.span_s if workers else max(context.observed.data_s, idle)
        )
        enough = max(
            math.ceil(
                1.1 * loading / max(context.span_s - idle, 0.02 * context.span_s)
            ),
            workers + 1,
        )
        cpus = context.profile.environment.get("cpus", "")
        where = (
            f" at {context.short(made_at)}"
            if made_at[1] and not context.under_transformers
            else ""
        )
        change = context.for_trainer(
            f"Set num_workers={enough}{where}",
            f"Pass TrainingArguments(dataloader_num_workers={enough})",
        )
        is_short = cpus.isdecimal() and enough > int(cpus)
        change += (
            f"; with {counted(int(cpus), 'core')}, that helps only if loading waits for I/O."
            if is_short
            else "."
        )
        evidence += f" with num_workers={workers}" + UNSEEN.removesuffix(".") * bool(
            workers
        )
    if (
        function
        and function.name.endswith(
            ("__getitem__", "__getitems__", "__iter__", "collate", "collate_fn")
        )
        and not workers
    ):
        evidence += f", and this line is {min(at[place] / idle, 1):.0%} of that"
    yield context.advice(
        "loader",
        context.users_place(place),
        f"{evidence}.",
        change,
        (0.6 * idle, context.at_best(idle, [place])),
    )


def transfer(context: AdviceContext) -> Iterator[Advice]:
    copying, times = context.budget["transfer"], context.observed.touched["transfer"]
    if not copying or not times:
        return
    names = [
        kernel.name
        for kernel in context.profile.kernels
        if kernel.name.startswith("Memcpy")
    ]
    is_upload = "DtoH" not in "".join(names[:1])
    if not is_upload:
        change = "Copy less back: reduce on the GPU first, or keep the result there."
    elif "Pageable" in "".join(names[:1]):
        change = (
            "Keep the data on the device if it fits. Otherwise pin it, "
            "and upload the next part on a second stream meanwhile."
        )
    else:
        change = "Keep the data on the device if it fits, or overlap the copies with compute on a second stream."
    evidence = (
        f"The GPU only copies for {context.time(copying)}, "
        f"mostly {'from the host to the device' if is_upload else 'back to the host'}."
    )
    copying = min(
        copying, times.total()
    )  # a checkpoint's copies belong to the checkpoint
    yield context.advice(
        "transfer", context.top(times), evidence, change, (0.5 * copying, copying)
    )


def garbage(context: AdviceContext) -> Iterator[Advice]:
    if idle := context.budget["gc"]:
        evidence = (
            f"The GPU idles for {context.time(idle)} while Python's garbage collector runs, "
            "mostly set off by this line."
        )
        change = "Call gc.freeze() after set-up; if the loop itself keeps many objects, also gc.set_threshold(100_000)."
        yield context.advice(
            "gc",
            context.users_place(context.top(context.observed.idle_at["gc"])),
            evidence,
            change,
            (0.5 * idle, idle),
        )


def checkpoint(context: AdviceContext) -> Iterator[Advice]:
    if idle := context.budget["checkpoint"]:
        cost = idle + min(
            context.observed.touched["checkpoint"].total(), context.budget["transfer"]
        )
        change = context.for_trainer(
            "Save checkpoints half as often or less, "
            "or in the background with torch.distributed.checkpoint.async_save.",
            "Save checkpoints less often: at least double TrainingArguments(save_steps=...).",
            "Save checkpoints less often, or in the background with Trainer(plugins=[AsyncCheckpointIO()]).",
        )
        evidence = f"The GPU idles for {context.share(idle)} of the loop while a checkpoint is saved or loaded."
        place = context.top(context.observed.idle_at["checkpoint"])
        saving = 0.4 * cost, cost - idle + context.at_best(idle, [place])
        yield context.advice(
            "checkpoint", context.users_place(place), evidence, change, saving
        )


def compiling(context: AdviceContext) -> Iterator[Advice]:
    idle = context.budget["compile"]
    again = max(
        (item for item in context.profile.compiles if item.count > 1),
        key=lambda item: item.seconds,
        default=None,
    )
    if idle and again:
        evidence = (
            f"torch.compile compiled this {again.count} times, because {again.reason}."
        )
        change = (
            "Mark that size with torch._dynamo.mark_dynamic, or pass dynamic=True."
            if "size" in again.reason
            else "Pass that value as a tensor, or keep it out of the compiled function."
        )
        saving = (
            0.4 * idle,
            context.at_best(idle, [context.top(context.observed.idle_at["compile"])]),
        )
        yield context.advice(
            "recompile", (again.file, again.line), evidence, change, saving
        )
    elif idle:
        evidence = f"The GPU idles for {duration(idle)} of one-off module loading or compiling."
        change = (
            "Warm up before recording: a long run pays this once."
            + " --skip leaves the first steps out."
            * (context.profile.gpu_mode != "imported")
        )
        yield context.advice(
            "warm-up",
            context.users_place(context.top(context.observed.idle_at["compile"])),
            evidence,
            change,
            (0.8 * idle, idle),
        )


def launch_overhead(context: AdviceContext) -> Iterator[Advice]:
    idle, loop = context.budget["launch"], context.profile.loop
    # Once the host launches quickly, the GPU's own work is the limit, so less than this is not worth a change.
    if idle < 0.1 * context.span_s or not loop or not loop.launches:
        return
    each = duration(context.budget["compute"] / loop.launches)
    count = f"{loop.launches // (context.steps or 1):,} kernels{' a step' * bool(context.steps)}"
    evidence = f"The GPU finishes {count}, of {each} each, faster than the host can launch them."
    is_compiled = any(
        function.kind == "compiled" for function in context.profile.functions
    )
    if context.observed.uses_graphs:
        change = "Use a larger batch, or bring the launches that are still outside the CUDA graph into it."
    elif is_compiled:
        change = 'Pass mode="reduce-overhead" to torch.compile, which replays CUDA graphs, or use a larger batch.'
    else:
        change = context.for_trainer(
            "Replay them as a CUDA graph, "
            'with torch.compile(mode="reduce-overhead") or torch.cuda.graph, or use a larger batch.',
            'Pass TrainingArguments(torch_compile=True, torch_compile_mode="reduce-overhead"), or use a larger batch.',
        )
    launching = context.observed.idle_at["launch"]
    most = idle + sum(
        seconds
        for place, seconds in context.observed.idle_at["host"].items()
        if place in launching
    )
    most = min(most, idle + context.budget["host"]) + context.budget["sync"]
    yield context.advice(
        "launch-overhead",
        context.users_place(context.top(launching)),
        evidence,
        change,
        (0.5 * idle, most),
        group="launches",
    )


def graph_break(context: AdviceContext) -> Iterator[Advice]:
    idle = context.budget["launch"] + context.budget["host"]
    for found in (
        context.profile.graph_breaks[:1] if idle >= 0.1 * context.span_s else ()
    ):
        evidence = f"torch.compile splits its graph here ({found.reason}), and the GPU waits for the host."
        change = "Move this statement out of the compiled function; fullgraph=True then keeps breaks out."
        yield context.advice(
            "graph-break",
            (found.file, found.line),
            evidence,
            change,
            (0.1 * idle, idle),
            group="launches",
        )


def host_line(context: AdviceContext) -> Iterator[Advice]:
    # Idle time that removing the syncs would fill is offered with the syncs.
    left = context.budget["host"] / (context.observed.idle_at["host"].total() or 1)
    for place, idle in context.observed.idle_at["host"].most_common(HOST_LINES):
        function = context.function_at(place)
        launches = (
            sum(line.launches or 0 for line in function.lines if line.line == place[1])
            if function
            else 0
        )
        is_launching = (
            context.observed.idle_at["launch"][place] > 0.5 * idle
            or launches * LAUNCH_GAP_NS > idle * 1e9
        )
        if (
            place[0]
            and not is_launching
            and (saving := idle * min(left, 1)) >= 0.05 * context.span_s
        ):
            evidence = f"The GPU idles for {context.time(idle)} during this line's work on the host."
            change = (
                "Do half as much here or less, or move it to a thread "
                "or a loader's workers, where it runs beside the GPU."
            )
            if place[1] and not context.is_editable(place):
                evidence, change = (
                    evidence.replace("this line's", f"{context.short(place)}'s"),
                    "Make the call that leads there less often, or give each step more GPU work.",
                )
            most = context.at_best(idle, [place])
            yield context.advice(
                "host-line",
                context.users_place(place),
                evidence,
                change,
                (0.4 * saving, most),
            )


RULES = (
    loader,
    transfer,
    garbage,
    checkpoint,
    compiling,
    launch_overhead,
    graph_break,
    host_line,
)
