"""Runs that are too long to keep as recordings."""

import pytest

from support import LONG_RUN, gpu_program, run_on_gpu, run_with_truth


@pytest.mark.parametrize(
    ("source", "limit", "coverage"),
    [("cupti", 0.005, (1, 1)), ("kineto", 0.05, (0.05, 0.8))],
)
def test_a_long_run(tmp_path, source, limit, coverage):
    run = run_with_truth(tmp_path, LONG_RUN, SYNCPROF_GPU_SOURCE=source)
    assert run.score["adjusted"] <= limit
    assert run.score["gpu"] <= limit
    assert coverage[0] <= run.profile["gpu_coverage"] <= coverage[1]
    assert (run.line("add_")["hits"], run.sync("item")["per_step"]) == (180_000, 1)
    # Windows are scaled.
    assert run.sync("item")["count"] == pytest.approx(
        3000, rel=0 if source == "cupti" else 0.01
    )
    caused = (
        sum(row["caused_s"] for row in run.profile["functions"][0]["lines"])
        + run.profile["outside"]["caused_s"]
    )
    assert caused == pytest.approx(run.profile["blocked_s"], rel=1e-6)


def test_a_late_phase_and_a_rare_sync_are_on_record(tmp_path):
    program = gpu_program("""
    @profile
    def main():
        for step in range(800):
            for _ in range(200):
                x.add_(1)
            if step == 700:
                x.sum().item()  # rare
        for _ in range(50):
            torch.cuda._sleep(10 * MS)  # validation
            x.sum().item()

    main()
    """)
    run = run_on_gpu(tmp_path, program)
    assert (run.profile["gpu_coverage"], run.sync("# rare")["count"]) == (1, 1)
    # None is lost. One at the very edge of its line can count for the next.
    assert (
        sum(line["launches"] for line in run.profile["functions"][0]["lines"])
        == 160_000 + 2 + 50 * 3
    )
    assert run.line("add_")["launches"] >= 159_990
    assert run.line("# validation")["gpu_s"] == pytest.approx(0.5, rel=0.1)
