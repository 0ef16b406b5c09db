"""The plugin, in a pytest of its own.

The marker needs a GPU, and is in gpu/test_integrations.py.
"""

import pytest

import syncprof
from support import python, write
from syncprof.integrations.pytest import file_name

TESTS = """
import time, pytest

def helper(seconds):
    time.sleep(seconds)

@pytest.mark.parametrize("name", ["../a b", "../a/b"])
def test_naps(name):
    helper(0.05)

def test_fails():
    assert 1 == 2
"""


@pytest.mark.parametrize("flags", [[], ["-n", "1"]])
def test_each_test_gets_a_profile_and_keeps_its_outcome(tmp_path, flags):
    result = python(
        tmp_path,
        "-m",
        "pytest",
        "--syncprof",
        write(tmp_path, TESTS, "test_it.py"),
        *flags,
        status=1,
    )
    assert "1 failed, 2 passed" in result.report
    assert "saved 3 profiles" in result.report
    profiles = [
        syncprof.load(path) for path in sorted(tmp_path.glob("syncprof-profiles/*"))
    ]
    assert [
        {function.name for function in profile.functions} for profile in profiles
    ] == [
        {"test_fails"},
        *[{"helper", "test_naps"}] * 2,
    ]
    assert profiles[1].functions[0].adjusted_s >= 0.05
    assert not any(profile.warnings for profile in profiles)


def test_unused_it_imports_next_to_nothing(tmp_path):
    source = "import sys\ndef test():\n    print(sorted(m for m in sys.modules if m.startswith(('syncprof', 'numpy', 'torch'))))"
    result = python(
        tmp_path, "-m", "pytest", "-s", write(tmp_path, source, "test_it.py")
    )
    assert (
        "['syncprof', 'syncprof.errors', 'syncprof.integrations', 'syncprof.integrations.pytest']"
        in result.report
    )


def test_a_folder_that_cannot_be_written(tmp_path):
    write(tmp_path, "", "taken")
    assert (
        "cannot write"
        in python(tmp_path, "-m", "pytest", "--syncprof-dir=taken", status=4).report
    )


def test_file_names_are_plain_and_distinct():
    ids = [
        "a/test_x.py::test",
        "a/test_x.py::test[A]",
        "a/test_x.py::test[a]",
        "a/test_x.py::test[é/..]",
        "x" * 300,
        "x" * 301,
    ]
    names = [file_name(test) for test in ids]
    assert names[0] == "a.test_x.test.json"
    assert len({name.lower() for name in names}) == len(ids)
    assert all(name.isascii() and "/" not in name and len(name) < 150 for name in names)
