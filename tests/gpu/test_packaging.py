"""Installed outside the checkout, with and without a compiler."""

import shutil
import subprocess

import pytest

from support import CASES, TESTS, python, run_on_gpu


@pytest.mark.parametrize(("source", "compiler", "recorder"), [("wheel", "cc", "c"), ("git", "false", "python")])
def test_an_installed_copy_does_the_job(tmp_path, source, compiler, recorder):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(
        TESTS.parent / "syncprof", project / "syncprof", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(TESTS.parent / name, project)
    pip, flags = ("-m", "pip", "-q"), ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
    if source == "wheel":
        python(tmp_path, *pip, "wheel", *flags, project, CC=compiler)
        package = next(tmp_path.glob("*.whl"))
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            subprocess.run([*git, *command], cwd=project, check=True, capture_output=True)
        package = f"git+{project.as_uri()}"
    python(tmp_path, *pip, "install", *flags, "--target", site, package, CC=compiler)
    assert not (site / "tests").exists()

    run = run_on_gpu(tmp_path, CASES / "item_hotspot.py", "-o", "p.html", PYTHONPATH=str(site))
    assert run.profile["environment"]["recorder"] == recorder
    assert run.sync("best =")["waited_on"][0]["line"] == 7 and (tmp_path / "p.html").exists()
