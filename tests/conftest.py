import contextlib
import fcntl
import os
import re

import pytest

# Tests that start many processes would deschedule those that are scored on live clocks.
CROWDED = {"test_distributed", "test_integrations", "test_html", "test_jobs"}
UNTIMED = {
    "test_blocks",
    "test_docs",
    "test_packaging",
    "test_unchanged",
    "test_real_traces",
    "test_generated_programs",
}


def _group(item):
    if item.path.stem in UNTIMED or item.path.parent.name == "unit":
        return "untimed"
    return "crowded" if item.path.stem in CROWDED else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker begins with the crowded tests, and the other with those that do not mind them."""
    for item in items:
        if group := _group(item):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def share_the_cores(request, tmp_path_factory):
    folder, group = (
        tmp_path_factory.getbasetemp().parent,
        _group(request.node),
    )  # common to all workers
    locks = {"turn": fcntl.LOCK_EX, "cores": fcntl.LOCK_EX if group else fcntl.LOCK_SH}
    if group == "untimed":
        locks = {"machine": fcntl.LOCK_SH}
    elif request.node.get_closest_marker("alone"):
        locks = dict.fromkeys(("turn", "cores", "machine"), fcntl.LOCK_EX)
    with contextlib.ExitStack() as held:
        files = {
            name: held.enter_context(open(folder / f"{name}.lock", "w"))
            for name in locks
        }
        for name, kind in locks.items():
            fcntl.flock(files[name], kind)
        if "turn" in files:
            files["turn"].close()
        yield


@pytest.fixture(autouse=True)
def quick_imports(request, monkeypatch):
    """Not where the program's ending, or the collector of its garbage, is under test."""
    if not re.search(r"harm|garbage|\[gc\]", request.node.nodeid):
        monkeypatch.setenv("SIMGPU_QUICK_IMPORTS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.path.parent.name == "gpu" and os.environ.get("CI"):
        report.outcome, report.longrepr = (
            "failed",
            f"a GPU test may not be skipped in CI: {report.longrepr}",
        )
    return report
