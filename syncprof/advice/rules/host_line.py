"""The GPU idles during one line's work on the CPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from syncprof.advice.context import AdviceContext, is_editable
from syncprof.advice.finding import Finding
from syncprof.analysis.constants import LAUNCH_GAP_NS
from syncprof.analysis.observations import NOWHERE, Saving, SourceLine

MAX_LINES = 2
MIN_IDLE_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class SlowCpuLine(Finding):
    code = "host-line"

    idle_s: float
    library_line: SourceLine | None  # if the work is not the user's own

    def evidence(self, context: AdviceContext) -> str:
        line = context.short(self.library_line) if self.library_line else "this line"
        return f"The GPU idles for {context.time(self.idle_s)} during {line}'s work on the CPU."

    def change(self, context: AdviceContext) -> str:
        if self.library_line:
            return "Make the call that leads there less often, or give each step more GPU work."
        return (
            "Do half as much here or less, or move it to a thread "
            "or a loader's workers, where it runs beside the GPU."
        )


def _mostly_launches(context: AdviceContext, place: SourceLine, idle_s: float) -> bool:
    launches = sum(line.launches or 0 for line in context.lines_at(place)[-1:])
    between_launches_s = context.idle_at("launch").get(place, 0)
    return between_launches_s > 0.5 * idle_s or launches * LAUNCH_GAP_NS > idle_s * 1e9


def find(context: AdviceContext) -> Iterator[Finding]:
    idle_at = context.idle_at("host")
    # Idle time that removing the syncs would fill is offered with the syncs.
    share_left = min(context.budget["host"] / (sum(idle_at.values()) or 1), 1)
    for place, idle_s in Counter(idle_at).most_common(MAX_LINES):
        own_s = idle_s * share_left
        if place == NOWHERE or own_s < MIN_IDLE_SHARE * context.span_s:
            continue
        # The time of backward() is its forward lines', and cannot be moved.
        cost_s = sum(line.critical_s or 0 for line in context.lines_at(place))
        if cost_s < idle_s / 2 or _mostly_launches(context, place, idle_s):
            continue
        is_in_library = place[1] and not is_editable(place)
        yield SlowCpuLine(
            place=context.users_place(place),
            saving=Saving(0.4 * own_s, context.best_saving_s(idle_s, place)),
            idle_s=idle_s,
            library_line=place if is_in_library else None,
        )
