import os

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.path.parent.name == "gpu" and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a GPU test may not be skipped in CI: {report.longrepr}"
    return report
