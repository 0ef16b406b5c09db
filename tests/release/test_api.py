"""The Python names that the manual shows, against each release in the git history."""

import griffe
import pytest

from support import TESTS

RELEASES = [
    path.stem.removeprefix("released-")
    for path in sorted(TESTS.glob("fixtures/released-*.json"))
]
FUNCTIONS = "syncprof", "step", "no_syncs", "load", "from_torch_profiler", "is_enabled"
DOCUMENTED = [
    *(f"syncprof.{name}" for name in FUNCTIONS),
    "syncprof.errors.SyncprofError",
    "syncprof.errors.SyncError",
    "syncprof.profile.parse",
    "syncprof.integrations.lightning.SyncprofCallback",
    "syncprof.integrations.transformers.SyncprofCallback",
    "syncprof.integrations.trainer.TrainerWindow",
    "syncprof.integrations.wandb.log",
]


def is_documented(thing):
    if thing.name.startswith("on_"):  # a hook, which only its framework calls
        return False
    is_record = thing.is_class and thing.parent.path == "syncprof.profile"
    if is_record or thing.path in DOCUMENTED:
        return True
    return (
        thing.parent is not None
        and thing.parent.is_class
        and is_documented(thing.parent)
    )


@pytest.mark.parametrize("release", RELEASES)
def test_nothing_documented_has_changed(release):
    then = griffe.load_git("syncprof", ref=release, repo=TESTS.parent)
    now = griffe.load("syncprof", search_paths=[TESTS.parent])
    changes = [
        change
        for change in griffe.find_breaking_changes(then, now)
        if not change.obj.is_alias
    ]
    assert [change.explain() for change in changes if is_documented(change.obj)] == []
