"""What a release offered is still there."""

import json

import pytest

from released import surface
from support import TESTS

# The integrations' other names are private.
DOCUMENTED = {
    "integrations.lightning.SyncprofCallback",
    "integrations.transformers.SyncprofCallback",
    "integrations.trainer.TrainerWindow.__init__",
    "integrations.trainer.TrainerWindow.profile",
    "integrations.wandb.log",
}


@pytest.mark.parametrize(
    "path", sorted(TESTS.glob("fixtures/released-*.json")), ids=lambda path: path.stem
)
def test_released_names_flags_variables_and_codes(path):
    then = json.loads(path.read_text())
    now = surface(TESTS.parent)
    for name, parameters in then["names"].items():
        if name.startswith("integrations.") and name not in DOCUMENTED:
            continue
        positional = [parameter for parameter in parameters if parameter[0] != "*"]
        assert now["names"][name][: len(positional)] == positional, name
        assert set(parameters) <= set(now["names"][name]), name
        assert all(
            added.endswith("=") for added in set(now["names"][name]) - set(parameters)
        ), name
    assert all(
        set(flags) <= set(now["flags"][command])
        for command, flags in then["flags"].items()
    )
    assert set(then["variables"]) <= set(now["variables"])
    assert set(then["warnings"]) <= set(now["warnings"])


def test_every_warning_is_raised_somewhere_and_tested():
    source, tests = (
        "".join(path.read_text() for path in folder.rglob(pattern))
        for folder, pattern in (
            (TESTS.parent / "syncprof", "*.py"),
            (TESTS, "test_*.py"),
        )
    )
    codes = surface(TESTS.parent)["warnings"]
    assert [code for code in codes if code not in source or code not in tests] == []
