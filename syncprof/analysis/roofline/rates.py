"""How far each line and module is from the GPU's limits, by the sampled step."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from syncprof.analysis.hardware import Device
from syncprof.analysis.rollup import Rollup
from syncprof.analysis.sums import Sample
from syncprof.model.stacks import Location
from syncprof.profile import Line, Module, Profile, Rate

TINY_KERNEL_S = 10e-6  # such a kernel is over in about the time that it takes to launch
IMPOSSIBLE = 1.02


def _rate(
    flops: float,
    traffic: float,
    seconds: float,
    launches: float,
    least_s: float | None,
    peaks: dict[str, float],
) -> Rate:
    """`least_s` is the time that the arithmetic would take at the peak."""
    rate = Rate(flops / seconds, traffic / seconds)
    rate.of_arithmetic = None if least_s is None else least_s / seconds
    rate.of_memory = rate.bytes_per_s / peaks["bytes"] if "bytes" in peaks else None
    shares = {"arithmetic": rate.of_arithmetic or 0, "memory": rate.of_memory or 0}
    rate.is_impossible = max(shares.values()) > IMPOSSIBLE
    if launches and seconds / launches < TINY_KERNEL_S:
        rate.bound = "launches"
    elif rate.of_memory is not None and (rate.of_arithmetic is not None or not flops):
        rate.bound = max(shares, key=shares.__getitem__)
    return rate


def add_limits(
    profile: Profile,
    sample: Sample,
    device: Device,
    rollup: Rollup,
    rows: dict[Any, Line | Module],
) -> None:
    """`rows` are the lines by location, and the modules by number."""
    if not sample.bytes:
        return
    peaks = profile.peaks = device.peaks()

    def spread(table: dict[Any, float], backward: bool | None = None) -> Any:
        return rollup.spread(
            (
                (key[0], value)
                for key, value in table.items()
                if backward in (None, key[1])
            ),
            unit=1,
        )

    least = {
        key: value / peaks.get(key[2] or "single", peaks.get("single", 1))
        for key, value in sample.flops.items()
    }
    hits: dict[Any, float] = defaultdict(float)
    for stack, count in sample.hits.items():
        hits[rollup.stacks.modules[stack] or rollup.stacks.leaves[stack]] += count
    per_hit = [
        spread(table, backward).whole
        for backward in (False, True)
        for table in (sample.flops, sample.bytes)
    ]
    totals = [
        spread(table)
        for table in (
            sample.flops,
            sample.bytes,
            sample.known_gpu,
            sample.known_launches,
            least,
        )
    ]
    for key, row in rows.items():
        if hits[key]:
            row.flops, row.bytes, row.backward_flops, row.backward_bytes = (
                table[key] / hits[key] for table in per_hit
            )
        flops, traffic, gpu, launches, least_s = (
            (t.own if isinstance(key, Location) else t.whole)[key] for t in totals
        )
        if gpu:
            row.rate = _rate(
                flops,
                traffic,
                gpu / 1e9,
                launches,
                least_s if "single" in peaks else None,
                peaks,
            )
    # The sample's work, spread over the part of the loop in which the GPU works.
    if (
        profile.budget
        and profile.loop
        and (gpu_s := sum(sample.gpu.values()) / 1e9)
        and profile.budget["compute"]
    ):
        seconds = gpu_s * profile.loop.seconds / profile.budget["compute"]
        least_s = sum(least.values()) if "single" in peaks else None
        profile.loop.rate = _rate(
            sum(sample.flops.values()),
            sum(sample.bytes.values()),
            seconds,
            0,
            least_s,
            peaks,
        )
