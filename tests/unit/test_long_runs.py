"""Steps, windows and scaling, with made-up clocks."""

import pytest

from syncprof.analysis.totals import Figures, HostTime, Totals
from syncprof.device.windows import Windows
from syncprof.stacks import Location, Scope, Stacks
from syncprof.steps import MAX_ROWS, Steps


def test_the_best_source_of_steps_wins():
    steps = Steps(0, 0)
    for n in range(1, 4):
        steps.note("calls", "helper", 100 * n, 100 * n + 1, 0)
        steps.note("calls", "train", 100 * n + 2, 100 * n + 90, 0)
    assert steps.best.edges == [102, 190, 290, 390]
    for time, optimizer in enumerate("abab", 400):
        steps.note("optimizer", optimizer, time, time, 0)
    assert (steps.best.source, steps.count) == ("optimizer", 2)
    steps.note("explicit", None, 500, 500, 40)
    assert (steps.best.source, steps.best.rows) == ("explicit", {0: 460})


def test_steps_take_bounded_memory():
    steps = Steps(0, 0)
    for time in range(1, 50_001):
        steps.note("explicit", None, time, time, 0)
        steps.forget_before(time)
    assert (steps.count, len(steps.best.edges)) == (50_000, 1)
    assert len(steps.best.rows) <= MAX_ROWS


@pytest.mark.parametrize("records_a_second", [2_000, 200_000])
def test_pauses_stay_small(records_a_second):
    windows, now, paused = Windows(samples=True), 0, []
    windows.open(now)
    opened = now
    while now < 3600e9:
        now += 20_000_000
        records = int((now - opened) / 1e9 * records_a_second)
        if windows.urge(now, records) >= 1:
            if windows.is_open:
                has_gap = windows.close(now, records)
                windows.learn(records)
                paused.append(15_000_000 + records * (5000 if has_gap else 15_000))
                now += paused[-1]
                if has_gap:
                    continue
            windows.open(opened := now)
    assert sum(paused) / now < (0.01 if records_a_second < 10_000 else 0.05) and len(paused) > 100


def test_scaling_conserves_time_and_leaves_unseen_lines_alone():
    stacks, scope = Stacks(), Scope("a.py", "f", 1)
    launcher, waiter, unseen = (stacks.child(0, Location(scope, line)) for line in (2, 3, 4))
    totals, window, gap, figures = Totals(stacks), HostTime(1000), HostTime(9000), Figures(1000)
    window.hits.update({launcher: 10, waiter: 10})
    window.wall.update({launcher: 200, waiter: 800})
    gap.hits.update({launcher: 100, waiter: 100, unseen: 1})
    gap.wall.update({launcher: 1000, waiter: 7200, unseen: 800})
    figures.tables["gpu"][launcher,] = 750
    figures.tables["blocked"][waiter, "read"] = figures.tables["waited_on"][waiter, "read", launcher] = 700
    totals.add_host(window, "kernels")
    totals.add_figures(figures, "kernels", (), is_sample=True)
    totals.add_host(gap, "unrecorded")
    totals.settle()
    assert totals.tables["gpu"] == {(launcher,): 8250}
    assert sum(totals.tables["blocked"].values()) == sum(totals.tables["waited_on"].values()) == 7000
    assert unseen not in totals.recorded_stacks


def test_a_host_that_is_quicker_in_the_gaps_waits_for_earlier_work():
    stacks, scope = Stacks(), Scope("a.py", "f", 1)
    early, late, waiter = (stacks.child(0, Location(scope, line)) for line in (2, 3, 4))
    totals, window, gap, figures = Totals(stacks), HostTime(1000), HostTime(1000), Figures(1000)
    window.hits[waiter], window.wall[waiter] = 10, 300
    gap.hits[waiter], gap.wall[waiter] = 10, 600
    sync = waiter, "read", "site"
    figures.tables["sync_count"][sync] = 10
    figures.tables["blocked"][sync] = figures.tables["waited_on"][(*sync, late)] = 100
    figures.backlog[(*sync, early)] = 50
    totals.add_host(window, "kernels")
    totals.add_figures(figures, "kernels", (), is_sample=True)
    totals.add_host(gap, "unrecorded")
    totals.settle()
    assert totals.tables["blocked"][sync] == sum(totals.tables["waited_on"].values()) == 100 + (600 - 200)
    assert totals.tables["waited_on"][(*sync, early)] == 200
