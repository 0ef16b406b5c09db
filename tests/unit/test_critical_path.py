"""Costs and ceilings, against what shortening each line really gains."""

import oracle
import pytest

A_LITTLE = 0.001


def measured(seed, folder):
    lines = oracle.loop_of(seed)
    profile = oracle.trace_of(lines).profile(folder)
    rows = {row.line: row for _, row in profile.all_lines()}
    return lines, rows, profile.loop


@pytest.mark.parametrize("seed", range(150))
def test_a_line_costs_what_shortening_it_gains(tmp_path, seed):
    lines, rows, loop = measured(seed, tmp_path)
    step = oracle.step_time(lines)
    misplaced = 0
    for line in lines:
        true_share = oracle.gain(lines, line.number, A_LITTLE) / A_LITTLE / step
        misplaced += max(true_share - rows[line.number].critical_s / loop.seconds, 0)
    assert misplaced <= 0.02
    in_lines = sum(row.critical_s for row in rows.values())
    assert in_lines + loop.outside_s == pytest.approx(loop.seconds)


@pytest.mark.parametrize("seed", range(150))
def test_a_ceiling_is_what_removing_the_line_gains(tmp_path, seed):
    lines, rows, loop = measured(seed, tmp_path)
    step = oracle.step_time(lines)
    for number, row in rows.items():
        if row.critical_s > 0.02 * loop.seconds:
            true_share = oracle.gain(lines, number, 1) / step
            assert row.ceiling_s / loop.seconds == pytest.approx(true_share, abs=0.05)
