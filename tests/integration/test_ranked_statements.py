"""What the report makes of statements that span lines, and of imports."""

import pytest

from support import python, write
from syncprof import load
from syncprof.reports.view import View


def view_of(folder, source):
    write(folder, source)
    flags = "-p", "program.py", "-o", "p.json"
    python(folder, "-m", "syncprof", "run", *flags, "program.py")
    return View(load(folder / "p.json"))


@pytest.mark.parametrize(
    "lines",
    [
        ["abs(", "    3", "    if index == 0", "    else 2", ")"],
        ["abs(", "    index", "    or 3", ")"],
        ["assert index >= 0 and (", "    index < 200", "), (", "    'never'", ")"],
        ["if (", "    index > 0", "    or index < 0", "):", "    pass"],
    ],
)
def test_a_statement_has_the_hits_of_its_runs(tmp_path, lines):
    source = "\n    ".join(["for index in range(100):", "sum(range(9))", *lines])
    view = view_of(tmp_path, source)
    assert [each.hits for each in view.timed if each.line == 3] == [100]


def test_an_import_in_the_loop_is_ranked(tmp_path):
    source = """
    import syncprof

    for _ in range(3000):
        try:
            import a_package_that_is_not_installed
        except ImportError:
            pass
        syncprof.step()
    """
    ranked = [each.text for each in view_of(tmp_path, source).ranked]
    assert ranked[0] == "import a_package_that_is_not_installed"
    assert "import syncprof" not in ranked
