"""The loop's critical path as flame graphs, by call stack and by module: for the page,
and for speedscope.
"""

from __future__ import annotations

import json

from syncprof.profile import Frame, Profile
from syncprof.reports.modules import folded
from syncprof.reports.upgrade import upgraded


def label_of(frame: Frame, *, with_line: bool) -> str:
    return f"{frame.name}:{frame.line}" if with_line and frame.line else frame.name


def by_module(profile: Profile) -> list[Frame]:
    functions = {
        function.name: function for function in profile.functions if function.lines
    }
    frames: list[Frame] = []
    ancestors: list[int] = []
    for row in folded(profile, min_s=1e-9):
        del ancestors[row.depth :]
        parent = ancestors[-1] if ancestors else -1
        if ancestors:
            frames[parent].seconds = max(frames[parent].seconds - row.weight_s, 0)
        forward = functions.get(f"{row.members[0].type}.forward")
        file, line = (forward.file, forward.lines[0].line) if forward else ("", 0)
        ancestors.append(len(frames))
        frames.append(Frame(parent, row.name or row.root, file, line, row.weight_s))
    return frames


def _sampled(
    name: str, frames: list[Frame], shared: list[dict[str, object]], *, with_lines: bool
) -> dict[str, object]:
    """Return one of speedscope's profiles, and add its frames to those that all share."""
    samples: list[list[int]] = []
    for frame in frames:
        callers = samples[frame.parent] if frame.parent >= 0 else []
        samples.append([*callers, len(shared)])
        shared.append(
            {
                "name": label_of(frame, with_line=with_lines),
                "file": frame.file,
                "line": frame.line,
            }
        )
    weights = [max(frame.seconds, 0) for frame in frames]
    return {
        "type": "sampled",
        "name": name,
        "unit": "seconds",
        "startValue": 0,
        "endValue": sum(weights),
        "samples": samples,
        "weights": weights,
    }


def speedscope(profile: Profile) -> str:
    shared: list[dict[str, object]] = []
    profiles = [
        _sampled("By call stack", upgraded(profile).stacks, shared, with_lines=True)
    ]
    modules = by_module(profile)
    if modules:
        profiles.append(_sampled("By module", modules, shared, with_lines=False))
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": "syncprof",
        "shared": {"frames": shared},
        "profiles": profiles,
    }
    return json.dumps(document)
