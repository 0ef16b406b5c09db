"""Gathers what the rules of the advice need from the totals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

from syncprof.analysis.figures.inputs import BuildInputs
from syncprof.analysis.observations import (
    NOWHERE,
    Observations,
    ObservedSync,
    Saving,
    SecondsByLine,
    SourceLine,
)
from syncprof.analysis.sums import ByStackAndName


def _by_line(
    table: ByStackAndName, place_of: Callable[[int, str], SourceLine]
) -> dict[str, SecondsByLine]:
    seconds: dict[str, SecondsByLine] = defaultdict(lambda: defaultdict(float))
    for (stack, key), nanoseconds in table.items():
        if nanoseconds:
            seconds[key][place_of(stack, key)] += nanoseconds / 1e9
    return {key: dict(by_line) for key, by_line in seconds.items()}


def observe(
    inputs: BuildInputs, syncs: list[ObservedSync], budget: Mapping[str, float] | None
) -> Observations:
    savings = inputs.loop.savings
    codes = {code for code, _ in savings.of_change}
    backward_stacks = {stack for stack, _ in inputs.sample.backward_gpu}

    def place_to_change(stack: int, code: str) -> SourceLine:
        # A change to backward's kernels is made on a forward line.
        if stack in backward_stacks and code in codes:
            return NOWHERE
        return inputs.rollup.place(stack)

    touched = _by_line(savings.touched, place_to_change)
    saving_by_code = {}
    for code in codes:
        touched_s = sum(touched.get(code, {}).values())
        usual_s = savings.of_change[code, False] / 1e9
        best_s = savings.of_change[code, True] / 1e9
        saving_by_code[code] = Saving(min(usual_s, touched_s), min(best_s, touched_s))
    all_syncs_s = 0.0
    if budget:
        all_syncs_s = min(savings.of_all / 1e9, budget["sync"] + budget["input"])
    return Observations(
        syncs=syncs,
        loaders=inputs.context.loaders,
        optimizers=inputs.context.optimizers,
        idle_at=_by_line(
            inputs.pace.idle_at, lambda stack, _: inputs.rollup.place(stack)
        ),
        touched=touched,
        savings=saving_by_code,
        sources=inputs.context.sources,
        all_syncs_s=all_syncs_s,
        data_s=inputs.pace.loading / 1e9,
        capability=inputs.totals.device.capability,
        uses_graphs=bool(inputs.loop.graph_launches),
    )
