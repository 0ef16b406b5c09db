"""Real torchrun processes and a real local Ray, on loopback."""

import json
import socket

import pytest

import syncprof
from support import EXAMPLES, cli, launcher, python, truth, write

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def torchrun(folder, *arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    return python(
        folder, "-m", "torch.distributed.run", *flags, *arguments, **LOOPBACK, **options
    )


def merged(folder):
    cli(folder, "report", ".", "-o", "merged.json")
    return syncprof.load(folder / "merged.json")


@pytest.mark.parametrize(("wrapper", "delay"), [("fsdp", "0.02"), ("ddp", "0")])
def test_a_planted_delay_is_the_first_straggler(tmp_path, wrapper, delay):
    example = EXAMPLES / "straggler.py"
    run = torchrun(
        tmp_path,
        "-m",
        "syncprof",
        "run",
        example,
        wrapper,
        delay,
        CUDA_VISIBLE_DEVICES="",
    )
    assert run.done.stderr.count("Top lines") == 1
    ranks = [
        syncprof.load(tmp_path / f"straggler.syncprof.rank{rank}.json")
        for rank in (0, 1)
    ]
    assert [(profile.rank, profile.world_size, profile.host) for profile in ranks] == [
        (n, 2, socket.gethostname()) for n in (0, 1)
    ]
    assert (
        sum(
            module.type.endswith("Linear") and module.calls == 30
            for module in ranks[0].modules
        )
        >= 2
    )
    planted = next(
        n
        for n, text in enumerate(example.read_text().splitlines(), 1)
        if "time.sleep" in text
    )
    found = [
        (straggler.rank, straggler.line) for straggler in merged(tmp_path).stragglers
    ]
    assert found == ([] if delay == "0" else [(1, planted)])


def test_chosen_ranks_and_a_terminated_rank(tmp_path):
    program = write(
        tmp_path,
        """
    import os, time, torch, torch.distributed as dist, syncprof

    @syncprof(ranks=[1])
    def work():
        dist.barrier()
        if dist.get_rank() == 0:
            os._exit(1)
        time.sleep(60)

    dist.init_process_group("gloo")
    work()
    """,
    )
    torchrun(tmp_path, program, status=1, CUDA_VISIBLE_DEVICES="")
    assert [path.name for path in tmp_path.glob("*.json")] == [
        "program.syncprof.rank1.json"
    ]
    assert (
        syncprof.load(tmp_path / "program.syncprof.rank1.json")
        .functions[0]
        .lines[-1]
        .line
        == 8
    )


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


RAY = """
import time, ray, syncprof
ray.init(num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")

@ray.remote
@syncprof(output="p.json")
def task():
    time.sleep(0.05)  # task

@ray.remote
class Actor:
    @syncprof
    def call(self):
        return 1  # actor

actor = Actor.remote()
ray.get([task.remote(), *(actor.call.remote() for _ in range(400))])
"""


@pytest.mark.parametrize("ending", ["", "ray.shutdown()"])
def test_ray_tasks_and_actors_reach_the_driver(tmp_path, ending):
    run = python(tmp_path, write(tmp_path, RAY + ending), **LOOPBACK)
    hits = {
        f.name: f.lines[0].hits
        for path in tmp_path.glob("p.rank*.json")
        for f in syncprof.load(path).functions
    }
    assert hits == {"task": 1, "Actor.call": 400}
    assert len(run.profile["ranks"]) == 2
    assert not run.profile["stragglers"]
    assert run.line("# task")["ranks"]["most_s"] >= 0.05


def test_ray_train(tmp_path):
    python(
        tmp_path,
        EXAMPLES / "ray_train.py",
        **LOOPBACK,
        HOME=str(tmp_path),
        CUDA_VISIBLE_DEVICES="",
    )
    profile = syncprof.load(tmp_path / "ray.json")
    assert [rank.rank for rank in profile.ranks] == [0, 1]
    assert profile.step_count == 20
