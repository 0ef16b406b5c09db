"""These tests check figures and sentences on recordings, which give the same profile
every time.

--record makes the recordings again, and --golden the golden reports. --live checks new runs instead.
"""

import pytest

from recordings import DIRECTORY, RECORD_AGAIN, Job, Recording

GOLDEN = DIRECTORY.with_name("golden")


class Recordings:
    def __init__(self, config, folder):
        self._option = config.getoption
        self._folder = folder

    def run(self, name, program, *flags, **environment):
        """`syncprof run` on a path or on source text."""
        return self._recording(name, Job.of(program, list(flags), environment))

    def script(self, name, program, **environment):
        """A program that starts syncprof itself."""
        return self._recording(name, Job.of(program, None, environment))

    def _recording(self, name, job):
        if self._option("live"):
            live = Recording.make(name, job, self._folder)
            if self._option("match"):
                assert live.counts == Recording.load(name).counts
            return live
        if self._option("record"):
            Recording.make(name, job, self._folder).save(name)
        saved = Recording.load(name)
        assert saved.job == job, f"the program of {name} has changed; {RECORD_AGAIN}"
        golden = GOLDEN / f"{name}.txt"
        if self._option("record") or self._option("golden"):
            golden.write_text(saved.text)
        assert saved.text == golden.read_text(), (
            "if the change is meant, run with --golden"
        )
        return saved


@pytest.fixture
def recorded(pytestconfig, tmp_path):
    return Recordings(pytestconfig, tmp_path)


@pytest.fixture(scope="module")
def recorded_once(pytestconfig, tmp_path_factory):
    """For a fixture that several tests share."""
    return Recordings(pytestconfig, tmp_path_factory.mktemp("recorded"))
