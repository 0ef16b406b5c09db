"""What a rule finds. It holds facts, and its words are made from them last."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from syncprof.advice.context import AdviceContext, longest
from syncprof.analysis.observations import Saving, SourceLine
from syncprof.profile import Advice


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: ClassVar[str]
    changes_numerics: ClassVar[bool] = False

    place: SourceLine  # to edit
    saving: Saving
    group: str | None = None  # the savings of one group do not add up

    def evidence(self, context: AdviceContext) -> str:
        """Say what was observed."""
        raise NotImplementedError

    def change(self, context: AdviceContext) -> str:
        """Say what to do."""
        raise NotImplementedError

    def source(self, context: AdviceContext) -> str:
        return context.text_at(self.place)

    @property
    def least_s(self) -> float:
        return max(min(self.saving), 0)

    def worded(self, context: AdviceContext) -> Advice:
        file, line = self.place
        return Advice(
            code=self.code,
            file=file,
            line=line,
            source=self.source(context),
            evidence=self.evidence(context),
            change=self.change(context),
            least_s=self.least_s,
            most_s=max(*self.saving, 0),
            alters_results=self.changes_numerics,
            group=self.group,
        )


Rule = Callable[[AdviceContext], Iterable[Finding]]


@dataclass(frozen=True, kw_only=True)
class KernelFinding(Finding):
    """A change to the GPU's own work. Its saving is the replay's."""

    kernels: ClassVar[str]  # what the time is spent on
    gpu_s: float

    @classmethod
    def find(cls, context: AdviceContext, **facts: Any) -> Iterator[Finding]:
        if cls.code in context.observed.savings:
            yield cls(
                place=context.users_place(cls.heaviest_line(context)),
                saving=context.observed.savings[cls.code],
                gpu_s=context.touched_s(cls.code),
                **facts,
            )

    @classmethod
    def heaviest_line(cls, context: AdviceContext) -> SourceLine:
        return longest(context.touched(cls.code))

    def evidence(self, context: AdviceContext) -> str:
        return f"The GPU spends {context.time(self.gpu_s)} on {self.kernels}."
