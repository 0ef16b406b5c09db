"""The loop's adjusted time as flame graphs, by call stack and by module: for the page, and for speedscope."""

from __future__ import annotations

import json

from syncprof.profile import Frame, Profile
from syncprof.reports.modules import folded


def by_stack(profile: Profile) -> list[Frame]:
    """A profile without stacks gives one level."""
    if profile.stacks and all(
        -1 <= frame.parent < position for position, frame in enumerate(profile.stacks)
    ):
        return profile.stacks
    return [
        Frame(-1, function.name, function.file, line.line, line.own_s)
        for function, line in profile.all_lines()
        if line.own_s > 0
    ]


def by_module(profile: Profile) -> list[Frame]:
    frames: list[Frame] = []
    above: list[int] = []
    forwards = {
        f.name.removesuffix(".forward"): f
        for f in profile.functions
        if f.name.endswith(".forward") and f.lines
    }
    for row in folded(profile, 1e-9):
        del above[row.depth :]
        forward = forwards.get(row.members[0].type)
        place = (forward.file, forward.lines[0].line) if forward else ("", 0)
        frames.append(
            Frame(
                above[-1] if above else -1, row.name or row.root, *place, row.weight_s
            )
        )
        if above:
            frames[above[-1]].seconds = max(frames[above[-1]].seconds - row.weight_s, 0)
        above.append(len(frames) - 1)
    return frames


def speedscope(profile: Profile) -> str:
    shared: list[dict[str, object]] = []
    profiles: list[dict[str, object]] = []
    for name, frames in (
        ("By call stack", by_stack(profile)),
        ("By module", by_module(profile)),
    ):
        paths: list[list[int]] = []
        for frame in frames:
            paths.append(
                [*(paths[frame.parent] if frame.parent >= 0 else ()), len(shared)]
            )
            label = (
                f"{frame.name}:{frame.line}"
                if frame.line and name == "By call stack"
                else frame.name
            )
            shared.append({"name": label, "file": frame.file, "line": frame.line})
        weights = [max(frame.seconds, 0) for frame in frames]
        if frames or not profiles:
            profiles.append(
                {
                    "type": "sampled",
                    "name": name,
                    "unit": "seconds",
                    "startValue": 0,
                    "endValue": sum(weights),
                    "samples": paths,
                    "weights": weights,
                }
            )
    header = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": "syncprof",
    }
    return json.dumps({**header, "shared": {"frames": shared}, "profiles": profiles})
