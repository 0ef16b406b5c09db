"""Jobs of several processes, with real loaders and launchers, on loopback."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

import syncprof
from support import (
    CPU_RANKS,
    EXAMPLES,
    FAULTS,
    cli,
    free_port,
    gpu_program,
    installed,
    launcher,
    line_of,
    python,
    run,
    run_on_gpu,
    torchrun_flags,
    write,
)

PROCESSES = FAULTS / "processes"


def test_a_child_with_the_gpu_work_leads(tmp_path):
    result = run_on_gpu(tmp_path, PROCESSES / "launcher_reported_cpu_only.py")
    assert "CPU only" not in result.report
    assert result.profile["is_of_child"]
    assert not result.codes
    assert result.line("_sleep")["gpu_s"] > 0.05
    assert result.profile["syncs"][0]["kind"] == "explicit"
    assert [child["role"] for child in result.profile["children"]] == ["parent"]


def test_spawned_workers_on_the_cpu(tmp_path):
    python(tmp_path, PROCESSES / "spawned_workers.py")
    (workers,) = syncprof.load(tmp_path / "spawned_workers.syncprof.json").children
    assert (
        workers.count,
        [function.calls for function in workers.functions if function.name == "train"],
    ) == (2, [2])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_of_every_epoch_are_added_up_and_never_touch_cuda(tmp_path, method):
    program = f"""
    import time, torch

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            time.sleep(0.02)  # decodes
            return torch.tensor(torch.cuda.is_initialized())

    if __name__ == "__main__":
        weight = torch.ones(1, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        loader = torch.utils.data.DataLoader(Data(), 2, num_workers=1, multiprocessing_context="{method}")
        for epoch in range(2):
            for batch in loader:
                assert not batch.any()
                (weight * batch.cuda()).sum().backward()
                optimizer.step()
    """
    result = run_on_gpu(tmp_path, program, SIMGPU_TRUTH=str(tmp_path / "truth.jsonl"))
    (workers,) = result.profile["children"]
    assert (workers["role"], workers["count"], workers["samples"], result.codes) == (
        "loader-worker",
        2,
        32,
        set(),
    )
    assert line_of(workers, "# decodes")["hits"] == 32
    assert all(not log.read_text() for log in tmp_path.glob("truth.jsonl.*"))


def test_torchrun_as_typed(tmp_path):
    command = "torchrun", *torchrun_flags(), EXAMPLES / "straggler.py", "ddp", "0"
    result = installed(tmp_path, "run", "-o", "p.json", *command, **CPU_RANKS)
    for rank in (0, 1):
        assert syncprof.load(tmp_path / f"p.rank{rank}.json").rank == rank
    assert len(result.profile["ranks"]) == 2
    assert not result.codes
    assert result.done.stderr.count("recorded;") == 1


def test_accelerate_launch_as_typed_and_stop(tmp_path):
    script = write(
        tmp_path,
        gpu_program(
            "import syncprof\nwhile True:\n    torch.cuda._sleep(5 * MS)  # works\n    x.sum().item()\n    syncprof.step()"
        ),
    )
    flags = "--skip=2", "--steps=10", "--stop", "-o", "p.json"
    result = installed(
        tmp_path,
        "run",
        *flags,
        "accelerate",
        "launch",
        script,
        prefix=launcher(),
        HF_HOME=str(tmp_path),
    )
    assert (result.profile["step_count"], result.profile["gpu_mode"], result.codes) == (
        10,
        "kernels",
        set(),
    )
    assert result.line("# works")["hits"] == 10


def test_lightnings_ddp(tmp_path):
    result = run(tmp_path, PROCESSES / "lightning_ddp_rank_lost.py", **CPU_RANKS)
    assert [
        syncprof.load(tmp_path / f"p.rank{rank}.json").step_count for rank in (0, 1)
    ] == [8, 8]
    assert [rank["rank"] for rank in result.profile["ranks"]] == [
        0,
        1,
    ]
    assert result.done.stderr.count("recorded;") == 1


def test_forked_ranks_on_gpus_and_their_workers(tmp_path):
    program = f"""
    import torch, torch.distributed as dist

    class Data(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return torch.ones(4)  # loads

    def train(rank):
        dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
        torch.cuda.set_device(rank)
        for batch in torch.utils.data.DataLoader(Data(), sampler=range(5), num_workers=1):
            torch.cuda._sleep(20_000_000)  # works
            batch.cuda()
        dist.barrier()

    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    result = run_on_gpu(tmp_path, program, SIMGPU_DEVICES="2", GLOO_SOCKET_IFNAME="lo")
    assert result.line("# works")["gpu_s"] > 0.04
    assert len(result.profile["ranks"]) == 2
    assert not result.codes
    workers = next(
        child
        for child in result.profile["children"]
        if child["role"] == "loader-worker"
    )
    assert (workers["count"], line_of(workers, "# loads")["hits"]) == (2, 10)


def test_attaching_to_a_training_job_twice(tmp_path):
    script = gpu_program("""
    import os
    class Data(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return torch.ones(4)  # loads

    weight = torch.ones(1, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for step, batch in enumerate(torch.utils.data.DataLoader(Data(), sampler=range(10**6), num_workers=1)):
        torch.cuda._sleep(20 * MS)  # works
        weight.sum().backward()
        optimizer.step()
        weight.item()  # waits
        if step == 2:
            print("ready", flush=True)
        if os.path.exists("end"):
            break
    """)
    command = [
        *launcher(),
        sys.executable,
        "-m",
        "syncprof",
        "run",
        "--standby",
        write(tmp_path, script),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        command, cwd=tmp_path, start_new_session=True, **pipes
    ) as job:
        try:
            assert job.stdout.readline() == "ready\n"
            for _ in range(2):
                result = cli(tmp_path, "attach", job.pid, "--steps=20", "-o", "p.json")
                assert (
                    result.profile["step_count"],
                    result.profile["gpu_mode"],
                    result.codes,
                ) == (
                    20,
                    "kernels",
                    set(),
                )
                assert (
                    result.sync("# waits")["waited_on"][0]["line"]
                    == result.line("# works")["line"]
                )
                assert line_of(result.profile["children"][0], "# loads")["hits"] >= 19
            (tmp_path / "end").touch()
            assert (job.communicate(timeout=60)[0], job.returncode) == ("", 0)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
