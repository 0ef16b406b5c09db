"""Traces from real GPUs.

They belong to other projects, so SYNCPROF_TRACES names the folder that holds them.
"""

import csv
import gzip
import json
import os
from pathlib import Path

import pytest

from made_up import check_account
from syncprof.cli import main
from syncprof.importers import import_traces
from syncprof.reports.terminal import plain

FOLDER = Path(os.environ.get("SYNCPROF_TRACES") or "unset")
# It is given a whole embedding table, and reads only a few rows.
OVER_PEAK_IN_DLRM = ["fbgemm::split_embedding_codegen_lookup_adagrad_function"]
pytestmark = pytest.mark.skipif(
    FOLDER.name == "unset",
    reason="SYNCPROF_TRACES does not name a folder of real traces",
)


def expected_rows():
    if FOLDER.name == "unset":
        return []
    lines = (FOLDER / "expected.tsv").read_text().splitlines()
    return list(csv.DictReader(lines, delimiter="\t"))


def imported(pattern):
    return import_traces(sorted(map(str, FOLDER.glob(pattern))))[0]


@pytest.mark.parametrize("row", expected_rows(), ids=lambda row: row["file"])
def test_expected_figures(row):
    profile = imported(row["file"])
    busy = float(row["gpu_busy_ms"])
    if profile.budget:
        check_account(profile)
    over_peak = [
        function.name
        for function, line in profile.all_lines()
        if line.rate and line.rate.is_impossible
    ]
    assert over_peak == (OVER_PEAK_IN_DLRM if "dlrm" in row["file"] else [])
    assert profile.gpu_busy_s * 1e3 == pytest.approx(busy, abs=0.002 * busy + 0.01)
    assert (
        float(row["blocked_ms_least"]) * 0.9 - 0.5
        <= profile.blocked_s * 1e3
        <= float(row["blocked_ms_most"]) * 1.1 + 0.5
    )
    assert "attributed to" in " ".join(plain(profile).split())


def test_a_starved_gpu():
    profile = imported("v100-old-resnet50-callstack-workers0*")
    assert profile.verdict == "input-bound"
    assert "num_workers=0" in plain(profile)


def test_a_full_queue():
    profile = imported("v100-queue-full-ns*")
    assert profile.verdict == "gpu-bound"
    assert profile.syncs[0].kind == "full-queue"


def test_a_branch_waits_for_the_matrix_products():
    sync = imported("a100-moe-stacks-item-stall*").syncs[0]
    assert (Path(sync.file).name, sync.line, sync.count, round(sync.blocked_s, 3)) == (
        "model.py",
        143,
        20,
        0.387,
    )
    cause = sync.waited_on[0]
    assert (Path(cause.file).name, cause.line) == (
        "feedforward.py",
        126,
    )
    assert cause.seconds > 0.3


def test_a_cold_start_is_no_wait():
    profile = imported("a100-alexnet-cuda-sync*")
    assert profile.wall_s > 5
    assert profile.blocked_s < 0.07


def test_ranks_merge_and_waiting_is_told_from_transfer():
    merged = imported("v100-dlrm-nccl-rank*")
    assert [rank.rank for rank in merged.ranks] == list(range(8))
    assert min(merged.ranks, key=lambda rank: rank.peer_wait_s).rank == 7
    assert merged.ranks[1].peer_wait_s > 0.01 > 0.001 > merged.ranks[1].transfer_s


def window_of(trace, start, end):
    """Return what a profiler that ran between these times would have recorded."""

    def correlation(event):
        return event.get("args", {}).get("correlation")

    events = trace["traceEvents"]
    spans = [event for event in events if event.get("ph") == "X"]
    inside = [event for event in spans if start <= float(event["ts"]) < end]
    launched = set(map(correlation, inside)) - {None}
    finished_later = [
        event
        for event in spans
        if float(event["ts"]) >= end and correlation(event) in launched
    ]
    names = [event for event in events if event.get("ph") == "M"]
    return trace | {"traceEvents": names + inside + finished_later}


@pytest.mark.parametrize(
    "name", ["v100-deep-queue-nccl-graphs-item", "v100-queue-full-ns"]
)
def test_two_windows_of_one_run_pass_against_each_other(tmp_path, name):
    trace = json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))
    starts = sorted(
        float(event["ts"])
        for event in trace["traceEvents"]
        if event.get("name", "").startswith("ProfilerStep#")
        and event["cat"] != "gpu_user_annotation"
    )
    paths = [str(tmp_path / "first.json"), str(tmp_path / "second.json")]
    for path, start, end in zip(paths, starts[::2], starts[2::2]):
        window = tmp_path / "window.json"
        window.write_text(json.dumps(window_of(trace, start, end)))
        import_traces([str(window)])[0].save(path)
    assert main(["diff", *paths, "--fail-over", "8%"]) == 0
    assert main(["diff", *reversed(paths), "--fail-over", "8%"]) == 0


def test_the_path_leads_through_graphs_of_short_kernels():
    profile = imported("v100-deep-queue-nccl-graphs-item*")
    function, line = max(profile.all_lines(), key=lambda row: row[1].critical_s or 0)
    assert function.name == "CompiledFunctionBackward"
    assert line.critical_s == pytest.approx(line.loop_gpu_s, rel=0.15)
    assert profile.loop.rate is None
