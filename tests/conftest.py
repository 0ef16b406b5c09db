import fcntl
import os

import pytest

CROWDED = {"test_distributed", "test_integrations", "test_html", "test_jobs"}


@pytest.fixture(autouse=True)
def share_the_cores(request, tmp_path_factory):
    """Tests that start many processes run alone, or they would deschedule those that are scored on live clocks."""
    folder = tmp_path_factory.getbasetemp().parent  # common to all workers
    with open(folder / "turn.lock", "w") as turn, open(folder / "cores.lock", "w") as cores:
        fcntl.flock(turn, fcntl.LOCK_EX)
        fcntl.flock(cores, fcntl.LOCK_EX if request.path.stem in CROWDED else fcntl.LOCK_SH)
        fcntl.flock(turn, fcntl.LOCK_UN)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.path.parent.name == "gpu" and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a GPU test may not be skipped in CI: {report.longrepr}"
    return report
