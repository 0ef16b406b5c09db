"""Each integration's example, against the real library."""

import json
import re
from datetime import datetime

from support import EXAMPLES, launcher, python, script_on_gpu, write


def test_lightning(tmp_path):
    run = python(tmp_path, EXAMPLES / "lightning_callback.py", prefix=launcher())
    profile = json.loads((tmp_path / "lightning.json").read_text())
    assert {function["name"] for function in profile["functions"]} >= {
        "Classifier.training_step"
    }
    assert (profile["step_count"], profile["gpu_mode"]) == (10, "kernels")
    assert any(
        "lightning" in sync["site"]["file"].split("/") and sync["per_step"]
        for sync in profile["syncs"]
    )
    assert run.done.stderr.count("recorded;") == 1


def test_transformers(tmp_path):
    python(
        tmp_path,
        EXAMPLES / "transformers_callback.py",
        prefix=launcher(),
        HF_HUB_OFFLINE="1",
    )
    profile = json.loads((tmp_path / "transformers.json").read_text())
    assert {function["name"] for function in profile["functions"]} >= {
        "Trainer.training_step",
        "GPT2MLP.forward",
    }
    assert profile["step_count"] == 5
    assert any(
        sync["site"]["file"].endswith("transformers/trainer.py") and sync["per_step"]
        for sync in profile["syncs"]
    )


def test_wandb_offline(tmp_path):
    folders = {
        f"WANDB_{name}": str(tmp_path)
        for name in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR")
    }
    python(
        tmp_path,
        EXAMPLES / "wandb_logging.py",
        prefix=launcher(),
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        **folders,
    )
    log = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(
        key in log
        for key in (
            b"syncprof/verdict",
            b"syncprof/lines",
            b"syncprof/report",
            b"trace.pt.trace.json",
        )
    )
    staged = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b'"traceEvents"' in content for content in staged)
    assert any(b'id="verdict"' in content for content in staged)


def test_ipython(tmp_path):
    run = python(
        tmp_path,
        write(
            tmp_path,
            r"""
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    shell = InteractiveShell.instance()
    shell.display_formatter.active_types = ["text/plain", "text/html"]
    for cell in ("%load_ext syncprof", "import torch\nx = torch.ones(4, device='cuda')",
                 "def step(n):\n    torch.cuda._sleep(n)\n    return x.sum().item()"):
        shell.run_cell(cell, store_history=True).raise_error()
    with capture_output() as captured:
        result = shell.run_cell("%syncprof -r -f step {'a': step(50_000_000)}", store_history=True).result
        shell.run_cell("%%syncprof -o p.json\nkept = step(50_000_000)  # cell", store_history=True).raise_error()
        failed = shell.run_cell("%syncprof -f missing 1")
    assert [function.name for function in result.functions] == ["step"] and "kept" in shell.user_ns and not failed.success
    reports = [output.data for output in captured.outputs if "text/html" in output.data]
    assert len(reports) == 2 and all("torch.cuda._sleep(n)" in data["text/plain"] and "<iframe" in data["text/html"] for data in reports)
    """,
        ),
        prefix=launcher(),
        IPYTHONDIR=str(tmp_path),
    )
    assert run.line("_sleep(n)")["gpu_s"] > 5 * run.line("x.sum()")["gpu_s"]
    assert run.line("# cell")["hits"] == 1


def test_the_no_syncs_marker(tmp_path):
    tests = """
    import pytest, torch

    @pytest.fixture
    def x():
        return torch.ones(4).cuda() * 2

    @pytest.mark.no_syncs
    def test_clean(x):
        x * 2

    @pytest.mark.no_syncs(gpu="events")
    def test_allowed(x):
        x.sum().item()  # syncprof: allow

    @pytest.mark.no_syncs
    def test_syncs(x):
        x.sum().item()
    """
    flags = "--strict-markers", "--syncprof"
    run = python(
        tmp_path,
        "-m",
        "pytest",
        write(tmp_path, tests, "test_it.py"),
        *flags,
        prefix=launcher(),
        status=1,
    )
    assert "1 failed, 2 passed" in run.report
    assert "test_it.py:17: 1 read x.sum().item()" in run.report


def test_a_notebook_through_a_real_kernel(tmp_path):
    cells = [
        "%load_ext syncprof\nimport syncprof, torch\nx = torch.ones(4, device='cuda')",
        "%%syncprof\ntorch.cuda._sleep(50_000_000)\nx.sum().item() * 0 + 4",
        "with syncprof() as block:\n    x.sum().item()",
        "block.profile",
        "@syncprof\ndef step():\n    torch.cuda._sleep(50_000_000)\n    return x.sum().item()",
        "import time; time.sleep(1)",
        "step(), step()",
        "step();",
    ]
    source = f"""
    import json, nbclient, nbformat
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in {cells!r}])
    nbclient.NotebookClient(notebook, kernel_name="python3").execute()
    print(json.dumps([[output.get("data", output) for output in cell.outputs] for cell in notebook.cells]))
    print(notebook.cells[5].metadata.execution["iopub.status.busy"], notebook.cells[6].metadata.execution["iopub.status.idle"])
    """
    folders = {name: str(tmp_path) for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR")}
    printed, times = script_on_gpu(tmp_path, source, **folders).done.stdout.splitlines()
    outputs = json.loads(printed)
    pages = [
        [
            output["text/plain"]
            for output in cell
            if "<iframe" in output.get("text/html", "")
        ]
        for cell in outputs
    ]
    assert list(map(len, pages)) == [0, 1, 1, 1, 0, 0, 1, 1]
    assert list(map(len, outputs)) == [0, 2, 1, 1, 0, 0, 2, 1]
    assert "Cell In[2], line 2" in pages[1][0]
    assert outputs[1][-1] == {"text/plain": "4.0"}
    assert "Cell In[5], line 3" in pages[6][0]
    assert "2 calls" in pages[6][0]
    assert "1 call" in pages[7][0]
    # The second of sleep in the cell before is in no report.
    began, ended = map(datetime.fromisoformat, times.replace("Z", "").split())
    number, unit = re.search(r"([\d.]+) (m?s)\s+recorded", pages[6][0]).groups()
    recorded_s = float(number) / (1000 if unit == "ms" else 1)
    assert recorded_s < (ended - began).total_seconds() - 0.9
