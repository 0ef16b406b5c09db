"""The recording that a user saves for a bug report. Nothing here needs torch."""

import pytest

from support import cli, run

NAPS = "import time\nfor _ in range(5):\n    time.sleep(0.01)  # naps\n"


@pytest.fixture
def recording(tmp_path):
    run(tmp_path, NAPS, SYNCPROF_RECORDING="saved")
    (path,) = (tmp_path / "saved").iterdir()
    return path


def test_it_gives_the_same_profile_without_the_program(tmp_path, recording):
    (tmp_path / "program.py").unlink()
    cli(tmp_path, "report", recording, "-o", "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "p.json").read_bytes()


def test_only_its_owner_can_read_it(recording):
    assert recording.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: b"text",
    ],
    ids=["cut", "empty", "other"],
)
def test_a_damaged_one_is_refused(tmp_path, recording, damage):
    recording.write_bytes(damage(recording.read_bytes()))
    (error,) = cli(tmp_path, "report", recording, status=2).done.stderr.splitlines()
    assert recording.name in error


def test_a_directory_that_cannot_be_made_costs_one_warning(tmp_path):
    result = run(tmp_path, NAPS, SYNCPROF_RECORDING="program.py/saved")
    assert result.done.stderr.count("not-saved") == 1
    assert result.line("# naps")["hits"] == 5
