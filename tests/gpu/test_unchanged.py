"""torch's compilers and autograd behave as they do without the decorator."""

import pytest

from support import gpu_program, launcher, python, run_on_gpu, script_on_gpu, write


@pytest.mark.parametrize("recorder", ["c", "python"])
def test_compile_adds_no_break_and_no_recompile(tmp_path, recorder):
    program = write(
        tmp_path,
        """
    import sys, torch, syncprof
    from torch._dynamo.testing import CompileCounter

    counter = CompileCounter()

    @syncprof(gpu=sys.argv[1], output="p.json")
    def inner(x):
        return x.sin()

    @torch.compile(fullgraph=True, backend=counter)
    @syncprof
    def below(x):
        return inner(x) + 1

    @syncprof
    @torch.compile(backend=counter)
    def above(x):
        x = x.cos()
        torch._dynamo.graph_break()
        return x * 2

    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    update = torch.compile(lambda: (optimizer.step(), syncprof.step()), backend=counter)

    @syncprof
    def step(x):
        below(x), above(x)
        model(x).sum().backward()
        update()

    for _ in range(5):
        step(torch.ones(4, device="cuda"))
    print(counter.frame_count, len(torch._dynamo.utils.counters["graph_break"]))
    """,
    )
    bare = python(tmp_path, program, "off", prefix=launcher(), SYNCPROF="0")
    for mode in ("auto", "events"):
        run = python(
            tmp_path, program, mode, prefix=launcher(), SYNCPROF_RECORDER=recorder
        )
        assert run.done.stdout == bare.done.stdout
        regions = {
            f["name"]: (f["calls"], len(f["lines"]))
            for f in run.profile["functions"]
            if f["kind"] == "compiled"
        }
        assert regions == {"below": (5, 1), "above": (5, 1)}
        assert "compiled region" in run.done.stderr


def test_modules_torchscript_hooks_and_cloudpickle(tmp_path):
    run = python(
        tmp_path,
        write(
            tmp_path,
            """
    import copy, pickle, cloudpickle, torch
    from syncprof import syncprof

    class Block(torch.nn.Module):
        def forward(self, x):
            return x.relu()  # block

    @torch.jit.script
    @syncprof(output="p.json")
    def scripted(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    @syncprof
    @torch.no_grad()
    def evaluate(x):
        return model(x)  # evaluate

    @syncprof
    def hook(gradient):
        return gradient * 2  # hook

    model = syncprof(torch.nn.Sequential(torch.nn.Linear(2, 2), Block()).cuda())
    x = torch.ones(2, device="cuda", requires_grad=True)
    x.register_hook(hook)
    model(x).sum().backward()
    assert not evaluate(x).requires_grad and scripted(torch.ones(1)).item() == 2
    assert pickle.loads(cloudpickle.dumps(hook))(2) == 4
    torch.jit.script(copy.deepcopy(model))
    """,
        ),
        prefix=launcher(),
    )
    assert [
        run.line(f"# {name}")["hits"] for name in ("block", "evaluate", "hook")
    ] == [2, 1, 1]
    assert all(
        function["file"].endswith("program.py") for function in run.profile["functions"]
    )


def test_torch_without_a_gpu_is_a_plain_line_profile(tmp_path):
    run = python(
        tmp_path,
        write(
            tmp_path,
            """
    import torch, syncprof

    with syncprof(ops=True, output=["p.json", "p.html"]):
        torch.ones(200, 200) @ torch.ones(200, 200)  # product
    print(torch.cuda.is_initialized())
    """,
        ),
        CUDA_VISIBLE_DEVICES="",
    )
    assert (
        run.done.stdout,
        run.profile["verdict"],
        run.line("# product")["gpu_s"],
    ) == ("False\n", "cpu-only", None)
    assert "aten::matmul" in {
        operator["name"] for operator in run.line("# product")["operators"]
    }
    assert "Waited" not in run.done.stderr


@pytest.mark.parametrize(
    "flags", [["--gpu", "kernels"], ["--gpu", "events"], ["--memory"]], ids=" ".join
)
@pytest.mark.parametrize("recorder", ["c", "python"])
def test_an_exception_survives_the_frees_that_it_causes(tmp_path, recorder, flags):
    program = gpu_program("""
    from torch.utils.checkpoint import checkpoint

    try:
        [x + 1, torch.cuda.current_stream().record_event(), 1 / 0]
    except ZeroDivisionError:
        print("caught")
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16).cuda()
    checkpoint(layer, x.view(1, 16), use_reentrant=False).sum().backward()  # it ends by an exception of its own
    x.sum().item()  # the sync
    """)
    run = run_on_gpu(tmp_path, program, *flags, SYNCPROF_RECORDER=recorder)
    assert run.done.stdout == "caught\n"
    assert run.sync("# the sync")["site"]["expression"] == "x.sum().item()"
    assert run.codes == (
        {"memory-unavailable"}
        if (recorder, flags) == ("python", ["--memory"])
        else set()
    )


def test_a_signal_that_lands_before_a_sync_still_raises(tmp_path):
    program = gpu_program("""
    import collections, ctypes, functools, os, signal

    def on_alarm(*_):
        raise TimeoutError("the program's")

    signal.signal(signal.SIGALRM, on_alarm)
    # No bytecode runs between these two calls, so the handler first gets its turn inside our callback.
    calls = functools.partial(getattr(ctypes.CDLL(None), "raise"), int(signal.SIGALRM)), x.sum().item
    try:
        collections.deque(map(functools.partial.__call__, map(functools.partial, calls)))
        time.sleep(0.01)
    except TimeoutError as error:
        print(error)
    """)
    assert run_on_gpu(tmp_path, program).done.stdout == "the program's\n"


def test_the_programs_own_gpu_trace_hears_everything(tmp_path):
    program = """
    import torch, torch.cuda._gpu_trace as trace, syncprof
    heard = []
    torch._C._activate_gpu_trace()
    trace.register_callback_for_memory_allocation(heard.append)
    with syncprof():
        kept = [torch.empty(4, device="cuda") for _ in range(3)]
    kept.append(torch.empty(4, device="cuda"))
    print(heard == [tensor.data_ptr() for tensor in kept])
    """
    assert script_on_gpu(tmp_path, program).done.stdout == "True\n"


def test_reading_an_input_size_runs_none_of_the_programs_code(tmp_path):
    source = """
    import torch

    calls = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **(kwargs or {}))

    model = torch.nn.ReLU()
    x = torch.zeros(4, 2)
    with Watching():
        model(x)
    model(torch.nested.nested_tensor([x, x[:1]]))
    print(calls, torch.jit.trace(model, x).graph.str().count("aten::size"))
    """
    assert run_on_gpu(tmp_path, source).done.stdout == "['relu'] 0\n"
