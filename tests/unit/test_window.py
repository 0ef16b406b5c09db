"""What counts as a step, and which steps are recorded."""

import pytest

from syncprof.model import steps
from syncprof.options import Options
from syncprof.runtime.window import Window

MAIN = steps.FIRST_CALL_KEY
HELPER = steps.FIRST_CALL_KEY + 1
MODEL = steps.FIRST_MODULE_KEY
MS = 1_000_000


def recorded(keys, **options):
    """The positions in `keys` that the window is open for, at the end."""
    window = Window(Options.checked(**options), steps.SOURCES)
    positions = []
    window.advance(False, False)
    for position, key in enumerate(keys):
        positions += [position] if window.is_open else []
        window.steps.add(key, 1, 10 * MS)
        if window.wants_change and window.advance(False, False).discards:
            positions = []
    return positions


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, range(10)),
        ({"skip": 7}, [7, 8, 9]),
        ({"steps": 2}, [0, 1]),
        ({"skip": 3, "steps": 2}, [3, 4]),
        ({"skip": 10}, []),
    ],
)
def test_windows(options, expected):
    assert recorded([steps.OPTIMIZER] * 10, **options) == list(expected)


def test_a_window_that_counted_a_helper_starts_again_on_better_steps():
    assert recorded([HELPER] * 3 + [steps.OPTIMIZER] * 8, skip=2, steps=3) == [5, 6, 7]


def test_a_window_on_guessed_steps_ends_only_provisionally():
    for key, is_provisional in ((HELPER, True), (steps.OPTIMIZER, False)):
        window = Window(Options.checked(steps=2), steps.SOURCES)
        window.advance(True, True)
        window.steps.add(key, 2, 20 * MS)
        change = window.advance(True, True)
        assert (change.has_ended, change.is_provisional) == (True, is_provisional)


@pytest.mark.parametrize(
    ("seen", "best"),
    [
        (
            [(steps.OPTIMIZER, 5, 1, False), (steps.EXPLICIT, 2, 1, False)],
            steps.EXPLICIT,
        ),
        ([(HELPER, 50, 90, True), (steps.OPTIMIZER, 5, 1, False)], steps.OPTIMIZER),
        ([(HELPER, 50, 90, True), (steps.BACKWARD, 5, 50, False)], HELPER),
        (
            [
                (HELPER, 50, 90, False),
                (steps.BACKWARD, 5, 50, False),
                (MODEL, 5, 20, False),
            ],
            steps.BACKWARD,
        ),
        (
            [
                (HELPER, 50, 90, False),
                (steps.BACKWARD, 1, 50, False),
                (MODEL, 5, 20, False),
            ],
            MODEL,
        ),
        ([(MAIN, 1, 1000, True), (HELPER, 50, 9, True)], MAIN),
    ],
)
def test_the_best_evidence_is_the_step(seen, best):
    for order in (seen, seen[::-1]):
        choice = steps.StepChoice(steps.SOURCES)
        for key, count, milliseconds, is_chosen in order:
            choice.add(key, count, milliseconds * MS, is_chosen)
        assert choice.best == best
