"""Built as a release is, installed outside the checkout with no compiler, and given the
main job.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import CASES, TESTS, python, run_on_gpu

PIP = (
    "-m",
    "pip",
    "-q",
    "install",
    "--no-deps",
    "--no-build-isolation",
    "--no-index",
    "--no-cache-dir",
)


def copy_of_the_project(folder):
    project = folder / "project"
    shutil.copytree(
        TESTS.parent / "syncprof",
        project / "syncprof",
        ignore=shutil.ignore_patterns("*.so", "__pycache__"),
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(TESTS.parent / name, project)
    return project


def install_and_profile(folder, package):
    site = folder / "site-packages"
    python(folder, *PIP, "--target", site, package, CC="false")
    assert sorted(path.name for path in site.iterdir() if "-info" not in path.name) == [
        "bin",
        "syncprof",
        "syncprof.pth",
    ]
    launcher = f"import subprocess, sys\nsubprocess.run([sys.executable, {str(CASES / 'item_hotspot.py')!r}])"
    run = run_on_gpu(folder, launcher, "-o", "p.html", PYTHONPATH=str(site))
    assert run.sync("best =")["waited_on"][0]["line"] == 7
    assert (folder / "p.html").exists()
    return run.profile["environment"]


def test_a_manylinux_wheel_built_from_the_source_package(tmp_path):
    python(
        tmp_path,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        "dist",
        copy_of_the_project(tmp_path),
    )
    # For patchelf.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    python(
        tmp_path, "-m", "auditwheel", "repair", *tmp_path.glob("dist/*.whl"), PATH=path
    )
    (wheel,) = tmp_path.glob("wheelhouse/*manylinux*.whl")
    environment = install_and_profile(tmp_path, wheel)
    assert (environment["recorder"], environment["gpu source"]) == ("c", "cupti")
    python(
        tmp_path, TESTS / "check_wheel.py", PYTHONPATH=str(tmp_path / "site-packages")
    )


def test_a_git_url(tmp_path):
    project = copy_of_the_project(tmp_path)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        subprocess.run([*git, *command], cwd=project, check=True, capture_output=True)
    environment = install_and_profile(tmp_path, f"git+{project.as_uri()}")
    assert (environment["recorder"], environment["gpu source"]) == ("python", "kineto")
