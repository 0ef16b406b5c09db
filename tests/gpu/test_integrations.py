"""Each integration's example, against the real library."""

import json

from support import EXAMPLES, launcher, python, write


def test_lightning(tmp_path):
    run = python(tmp_path, EXAMPLES / "lightning_callback.py", prefix=launcher())
    profile = json.loads((tmp_path / "lightning.json").read_text())
    assert {function["name"] for function in profile["functions"]} >= {"Classifier.training_step"}
    assert (profile["step_count"], profile["gpu_mode"]) == (10, "kernels")
    assert any("lightning" in sync["site"]["file"].split("/") and sync["per_step"] for sync in profile["syncs"])
    assert run.done.stderr.count("recorded;") == 1


def test_transformers(tmp_path):
    python(tmp_path, EXAMPLES / "transformers_callback.py", prefix=launcher(), HF_HUB_OFFLINE="1")
    profile = json.loads((tmp_path / "transformers.json").read_text())
    assert {function["name"] for function in profile["functions"]} >= {"Trainer.training_step", "GPT2MLP.forward"}
    assert profile["step_count"] == 5
    assert any(
        sync["site"]["file"].endswith("transformers/trainer.py") and sync["per_step"] for sync in profile["syncs"]
    )


def test_wandb_offline(tmp_path):
    folders = {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR")}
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
        key in log for key in (b"syncprof/verdict", b"syncprof/lines", b"syncprof/report", b"trace.pt.trace.json")
    )
    staged = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b'"traceEvents"' in content for content in staged) and any(
        b'id="verdict"' in content for content in staged
    )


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
    assert run.line("_sleep(n)")["adjusted_s"] > 5 * run.line("x.sum()")["adjusted_s"]
    assert run.line("# cell")["hits"] == 1
