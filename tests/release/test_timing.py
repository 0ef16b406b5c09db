"""Checks that take long, or whose figures need a quiet machine."""

import pytest

from support import FAULTS, cli, launcher, python


def test_doctor_finds_every_backend_within_its_limit(tmp_path):
    run = cli(tmp_path, "doctor", "-o", "p.json", prefix=launcher())
    results = run.profile["sources"]
    assert list(results) == ["cupti", "kineto", "events", "sync", "off"]
    assert [result["used"] for result in results.values()] == list(results)
    assert results["cupti"]["adjusted_error"] <= 0.05
    assert results["kineto"]["adjusted_error"] <= 0.05
    assert results["events"]["adjusted_error"] <= 0.08
    assert results["sync"]["adjusted_error"] <= 0.08
    assert results["off"]["adjusted_error"] > 0.8


@pytest.mark.parametrize("name", ["busy_cpu", "killed"])
def test_programs_that_check_themselves(tmp_path, name):
    result = python(tmp_path, FAULTS / "harm" / f"{name}.py")
    assert "Traceback" not in result.done.stderr


def test_doctor_fails_on_a_fallback(tmp_path):
    prefix = launcher(needs_simulator=True)
    run = cli(
        tmp_path,
        "doctor",
        "--gpu",
        "cupti",
        prefix=prefix,
        status=1,
        SIMGPU_CUPTI_BUSY="1",
    )
    assert "cupti: it ran as events" in run.report
    assert "driver for CUDA 1" in run.report
