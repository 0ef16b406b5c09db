"""Blocks, gates and threads with torch."""

import pytest

import syncprof
from support import (
    FAULTS,
    gpu_program,
    launcher,
    python,
    run,
    run_on_gpu,
    script_on_gpu,
    write,
)

SAFETY = FAULTS / "safety"


def on_gpu(folder, source, **environment):
    program = write(folder, gpu_program(source))
    return python(folder, program, prefix=launcher(), **environment)


@pytest.mark.parametrize(
    "name",
    [
        "allowed_by_a_name",
        "blocks_under_gevent",
        "from_torch_profiler_loses_the_trace",
        "no_syncs_as_decorator",
        "notebook_after_magic",
    ],
)
def test_programs_that_check_themselves(tmp_path, name):
    result = python(
        tmp_path, SAFETY / f"{name}.py", prefix=launcher(), TMPDIR=str(tmp_path)
    )
    assert "Traceback" not in result.done.stderr


REQUESTS = {
    "threads": """
    import threading, syncprof
    all_inside = threading.Barrier(3)

    def request(count):
        with syncprof(quiet=True, output=f"{count}.json"):
            all_inside.wait()
            for _ in range(count):
                torch.cuda._sleep(20 * MS)
            x.sum().item()
            all_inside.wait()

    threads = [threading.Thread(target=request, args=[count]) for count in (1, 2, 3)]
    for thread in threads:
        thread.start()
    """,
    "tasks": """
    import asyncio, syncprof

    async def request(count):
        with syncprof(quiet=True, output=f"{count}.json"):
            for _ in range(count):
                await asyncio.sleep(0)
                torch.cuda._sleep(20 * MS)
            x.sum().item()

    async def main():
        await asyncio.gather(request(3), request(1), request(2))

    asyncio.run(main())
    """,
}


@pytest.mark.parametrize("way", REQUESTS)
def test_overlapping_blocks_each_hold_their_own_kernels_and_syncs(tmp_path, way):
    on_gpu(tmp_path, REQUESTS[way])
    for count in (1, 2, 3):
        profile = syncprof.load(tmp_path / f"{count}.json")
        line = max(
            (line for _, line in profile.all_lines()), key=lambda line: line.gpu_s
        )
        assert (line.hits, line.launches) == (count, count)
        assert [kernel.count for kernel in line.kernels] == [count]
        assert [sync.count for sync in profile.syncs] == [1]
        assert (profile.outside.gpu_s, profile.outside_syncs, profile.warnings) == (
            0,
            [],
            [],
        )
        assert all(line.wall_s <= profile.wall_s for _, line in profile.all_lines())


def test_a_block_holds_what_autograds_thread_runs_for_it(tmp_path):
    source = """
    import syncprof

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return value * 2

        @staticmethod
        @syncprof(quiet=True)
        def backward(context, gradient):
            torch.cuda._sleep(MS)  # in backward
            return gradient

    weight = torch.ones(4, device="cuda", requires_grad=True)
    for output in ("first.json", "p.json"):
        with syncprof(quiet=True, output=output):
            for _ in range(3):
                Slow.apply(weight).sum().backward()
    """
    line = on_gpu(tmp_path, source).line("# in backward")
    assert (line["hits"], line["launches"]) == (3, 3)


def test_a_gate_judges_only_its_own_thread_and_works_as_a_decorator(tmp_path):
    source = """
    import asyncio, threading, syncprof
    both_inside = threading.Barrier(2)

    def guarded(syncs):
        with syncprof.no_syncs():
            both_inside.wait()
            x.sum().item() if syncs else x.sum()
            both_inside.wait()

    def verdict(function, *arguments):
        try:
            function(*arguments)
            return "passes"
        except syncprof.SyncError:
            return "fails"
        except syncprof.SyncprofError:
            return "refused"

    other = threading.Thread(target=verdict, args=[guarded, True])
    other.start()
    print(verdict(guarded, False))
    other.join()

    class Model:
        @syncprof.no_syncs()
        @torch.no_grad()
        def step(self, syncs):
            return x.sum().item() if syncs else x.sum()

    @syncprof.no_syncs()
    async def handle():
        await asyncio.sleep(0)
        print("# syncprof: allow"[:0] * int(x.sum().item()), end="")

    @syncprof.no_syncs()
    def excused():
        return x.sum().item()  # syncprof: allow

    def numbers():
        yield 1

    print(verdict(Model().step, False), verdict(Model().step, True))
    print(verdict(asyncio.run, handle()), verdict(excused))
    print(verdict(syncprof.no_syncs(), numbers), verdict(syncprof.no_syncs(), Model))
    """
    expected = ["passes", "passes fails", "fails passes", "refused refused"]
    assert on_gpu(tmp_path, source).done.stdout.splitlines() == expected


def test_a_thread_for_each_request(tmp_path):
    result = run_on_gpu(tmp_path, SAFETY / "thread_per_request.py", "-q")
    assert (result.profile["step_count"], result.codes, result.done.stderr) == (
        100,
        set(),
        "",
    )


def test_data_parallels_threads_make_torch_print_nothing(tmp_path):
    program = SAFETY / "parallel_apply_leaks_callback.py"
    result = run_on_gpu(tmp_path, program, "-q", SIMGPU_DEVICES="2")
    assert (result.profile["step_count"], result.done.stderr) == (25, "")


def test_blocking_launches_get_a_warning(tmp_path):
    result = run_on_gpu(tmp_path, gpu_program(""), CUDA_LAUNCH_BLOCKING="1")
    assert "launch-blocking" in result.codes


def test_a_model_on_another_accelerator_is_not_called_cpu_only(tmp_path):
    source = """
    import torch
    from torch._subclasses import FakeTensorMode

    class Model(torch.nn.Module):
        def forward(self):
            return 1

    model = Model()
    with FakeTensorMode():
        model.weight = torch.nn.Parameter(torch.empty(1, device="mps"), requires_grad=False)
    model()
    """
    result = run(tmp_path, source)
    assert (result.codes, result.profile["verdict"]) == ({"gpu-unmeasured"}, None)
    assert "no GPU work" not in result.report


def test_each_cycle_of_a_torch_profiler_gets_its_own_files(tmp_path):
    source = """
    import torch, syncprof

    handler = syncprof.from_torch_profiler(output="p.json", quiet=True)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=2)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=handler) as profiler:
        for _ in range(6):
            torch.ones(8) + 1
            profiler.step()
    """
    python(tmp_path, write(tmp_path, source))
    paths = sorted(tmp_path.glob("p.*"))
    assert [path.name for path in paths] == ["p.2.json", "p.json"]
    assert [syncprof.load(path).step_count for path in paths] == [2, 2]


def test_no_syncs(tmp_path):
    program = gpu_program("""
    import syncprof

    with syncprof.no_syncs():
        y = x * 2
        y.sum().item()  # syncprof: allow
    try:
        with syncprof.no_syncs():
            if (x > 0).any():
                pass
    except AssertionError as error:
        print(error)
    """)
    output = script_on_gpu(tmp_path, program).done
    assert "1 branch" in output.stdout
    assert "(x > 0).any()" in output.stdout
    assert output.stderr == ""
