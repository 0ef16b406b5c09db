"""Makes one result of what a job's processes have recorded. It touches no process, so tests give it made-up ones."""

from __future__ import annotations

from msgspec.structs import replace

from syncprof.advice import advise_merged, advise_with_workers
from syncprof.analysis.runs import worst_ending
from syncprof.collector.ingest.result import Result
from syncprof.ipc.settings import JobReport
from syncprof.merge.children import added_up, as_child, claim_to_lead
from syncprof.merge.ranks import merge
from syncprof.model.text import counted
from syncprof.profile import PARENT, SNAPSHOT, Child, Notice, Profile, Run, parse

MAX_COMMANDS = 1000
MAX_KEPT = 8  # of finished processes that are no ranks; the others cannot lead, and are only added up
_OF_THE_WHOLE_JOB = "incomplete", "internal-error", "collector-failed", "not-saved"


def _copy(profile: Profile) -> Profile:
    return parse(profile.to_json(), "a child's profile")


def _run_of_job(
    own: Result | None, lead: Result, candidates: list[Result]
) -> Run | None:
    """A job has failed if its first process or the one that did the work has, or if any has raised."""
    run = lead.profile.run
    if not run:
        return None
    endings = [run.ending]
    for other in (*candidates, own):
        if (
            other
            and other.profile.run
            and (other is own or other.profile.run.ending == "error")
        ):
            endings.append(other.profile.run.ending)
    if own and own.profile.run and lead.profile.rank is None and not lead.profile.ranks:
        run = own.profile.run
    return replace(run, ending=worst_ending(endings))


class JobResults:
    def __init__(self) -> None:
        self.greeted: set[int] = set()
        self.unseen: dict[int, str] = {}  # processes that are known not to record
        self.is_command = False  # the first process ran none of the user's Python
        self._before_exec: list[Result] = []
        self._analysed: dict[object, Result] = {}
        self._finished: set[object] = set()
        self._added: list[Child] = []
        self._commands: dict[int, list[Child]] = {}
        self._matched: set[str] = set()
        self._started: dict[int, str] = {}

    @property
    def has_results(self) -> bool:
        return bool(self._analysed or self._added)

    def add_children(self, children: list[Child]) -> None:
        self._added = added_up([*self._added, *children])

    def note(self, result: Result) -> None:
        self._matched |= result.matched
        self._started |= result.started

    def add_if_users(self, pid: int, children: list[Child]) -> None:
        """A Python that ran only a -c command. Its parent says, perhaps later, whether the user's code started it."""
        if children and len(self._commands) < MAX_COMMANDS:
            self._commands[pid] = children

    def forget_command(self, pid: int) -> None:
        """A snapshot may have counted it before it got a collector of its own."""
        self._commands.pop(pid, None)

    def add_before_exec(self, result: Result) -> None:
        """What the first process recorded as an earlier program."""
        if result.profile.functions:
            self.note(result)
            self._before_exec = [*self._before_exec, result][-MAX_KEPT:]

    def add_analysed(self, key: object, result: Result, *, is_final: bool) -> None:
        """It replaces that process's snapshot."""
        self.note(result)
        self._analysed[key] = result
        if is_final and result.profile.rank is None:
            self._finished.add(key)
        if len(self._finished) > MAX_KEPT:
            least = min(
                self._finished,
                key=lambda key: claim_to_lead(self._analysed[key].profile),
            )
            self._finished.remove(least)
            self.add_children(as_child(self._analysed.pop(least).profile))

    def _candidates(
        self, own: Result | None, chosen_ranks: frozenset[int] | None
    ) -> list[Result]:
        """The first process if it is not one of the ranks, their merge, and the other analysed processes."""
        results = list(self._analysed.values())
        ranks = [result for result in results if result.profile.rank is not None]
        others = [result for result in results if result.profile.rank is None]
        if not ranks:
            return [own, *others] if own else others
        # A launcher can inherit a rank from its scheduler.
        taken = {result.profile.rank for result in ranks}
        if (
            own
            and own.profile.world_size == ranks[0].profile.world_size
            and own.profile.rank not in taken
        ):
            ranks, own = (
                [own] * (chosen_ranks is None or own.profile.rank in chosen_ranks)
                + ranks,
                None,
            )
        # Of a rank that was restarted, the longest attempt comes first and is the one used.
        ranks.sort(
            key=lambda result: (result.profile.rank or 0, -result.profile.wall_s)
        )
        merged = merge(_copy(result.profile) for result in ranks)
        advise_merged(merged)
        return [*filter(None, [own]), ranks[0]._replace(profile=merged), *others]

    def _notices(self, report: JobReport) -> list[Notice]:
        notices = []
        if unmatched := [
            given for key, given in report.patterns if key not in self._matched
        ]:
            notices.append(
                Notice("nothing-matched", f"no code ran from -p {', '.join(unmatched)}")
            )
        unseen = {
            pid: name for pid, name in self._started.items() if pid not in self.greeted
        } | self.unseen
        if unseen and report.why_unseen:
            names = ", ".join(list(dict.fromkeys(unseen.values()))[:3])
            count = counted(len(unseen), "other process")
            notices.append(
                Notice(
                    "children-unseen",
                    f"the report lacks {count} ({names}): {report.why_unseen}",
                )
            )
        elif self.is_command and not self.has_results:
            notices.append(
                Notice(
                    "children-unseen",
                    f"the command ran no Python that was recorded: {report.why_unseen}",
                )
            )
        return notices

    def joined(
        self, own: Result | None, running: list[Child], report: JobReport
    ) -> Result | None:
        """`own` is the first process's, and `running` those children that are neither analysed nor added up yet."""
        if own:
            self.note(own)
        candidates = self._candidates(own, report.ranks) + self._before_exec
        if not candidates:
            return None
        lead = max(candidates, key=lambda result: claim_to_lead(result.profile))
        is_own_chosen = own and any(
            function.is_chosen for function in own.profile.functions
        )
        if own and (
            not report.child_may_lead or (is_own_chosen and not lead.profile.functions)
        ):
            lead, candidates = own, [own, *self._analysed.values(), *self._before_exec]
        parents = {id(result) for result in (own, *self._before_exec)}
        beside = [
            as_child(other.profile, PARENT if id(other) in parents else "")
            for other in candidates
            if other is not lead
        ]
        beside += [
            children for pid, children in self._commands.items() if pid in self._started
        ]
        profile = replace(
            lead.profile,
            is_of_child=bool(own)
            and id(lead) not in parents
            and not lead.profile.ranks,
        )
        profile.run = _run_of_job(own, lead, candidates)
        profile.children = added_up(
            [
                *self._added,
                *running,
                *(child for children in beside for child in children),
            ]
        )
        warnings = [*profile.warnings, *self._notices(report)]
        for other in (
            other for other in candidates if other is own or other.profile.gpu_busy_s
        ):
            warnings += [
                notice
                for notice in other.profile.warnings
                if notice.code in _OF_THE_WHOLE_JOB
            ]
        if own and own.profile.is_snapshot:  # which `report --watch` goes by
            warnings.append(Notice("incomplete", SNAPSHOT))
        profile.warnings = list({notice.code: notice for notice in warnings}.values())
        advise_with_workers(profile)
        return lead._replace(profile=profile)
