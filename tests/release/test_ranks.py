"""Figures of real torchrun jobs, which need a quiet machine."""

import json

import pytest

import syncprof
from support import (
    CPU_RANKS,
    EXAMPLES,
    FAULTS,
    cli,
    installed,
    launcher,
    python,
    torchrun,
    torchrun_flags,
    truth,
    write,
)

STRAGGLER = EXAMPLES / "straggler.py"


def merged(folder):
    cli(folder, "report", ".", "-o", "merged.json")
    return syncprof.load(folder / "merged.json")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_planted_delay_is_the_only_straggler(tmp_path, wrapper):
    command = "torchrun", *torchrun_flags(), STRAGGLER, wrapper, "0.02"
    result = installed(tmp_path, "run", "-o", "p.json", *command, **CPU_RANKS)
    found = [(each["rank"], each["line"]) for each in result.profile["stragglers"]]
    assert found == [(1, result.line("time.sleep")["line"])]
    assert "wait for rank 1" in result.report


def test_equal_ranks_have_no_straggler(tmp_path):
    torchrun(tmp_path, "-m", "syncprof", "run", STRAGGLER, "ddp", "0", **CPU_RANKS)
    assert merged(tmp_path).stragglers == []


def test_ddp_over_nccl_is_as_accurate(tmp_path):
    program = write(
        tmp_path,
        """
    import os, torch, torch.distributed as dist

    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    layers = [torch.nn.Linear(4096, 4096) for _ in range(3)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda(), init_sync=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.ones(1024, 4096, device="cuda")

    @profile
    def step():
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return loss.item()

    for _ in range(25):
        step()
    dist.destroy_process_group()
    print(rank, os.getpid())
    """,
    )
    settings = {
        "SIMGPU_DEVICES": "2",
        "SIMGPU_KEEP_BYTES": "4096",
        "SIMGPU_TRUTH": str(tmp_path / "truth.%p"),
    }
    run = torchrun(
        tmp_path,
        "-m",
        "syncprof",
        "run",
        "-o",
        "p.json",
        program,
        prefix=launcher(needs_simulator=True),
        **settings,
    )
    for rank, pid in map(str.split, run.done.stdout.splitlines()[-2:]):
        profile = json.loads((tmp_path / f"p.rank{rank}.json").read_text())
        score = truth.score(truth.read_records(tmp_path / f"truth.{pid}"), profile)
        assert score["adjusted"] <= 0.02, score
        assert score["gpu"] <= 0.01, score
        backward = profile["functions"][0]["lines"][1]
        assert 0 < backward["exposed_s"] < backward["communication_s"]
    assert [rank.transfer_s > 0 for rank in merged(tmp_path).ranks] == [True, True]


def test_lightnings_ddp_with_the_callback(tmp_path):
    python(
        tmp_path,
        FAULTS / "processes" / "lightning_ddp_rank_lost.py",
        "callback",
        **CPU_RANKS,
    )
    assert [
        syncprof.load(tmp_path / f"ranks/p.rank{rank}.json").step_count
        for rank in (0, 1)
    ] == [4, 4]
