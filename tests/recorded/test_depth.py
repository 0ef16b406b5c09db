"""Inside a model: library lines, modules, backward, arithmetic and compiled code."""

import pytest

from support import (
    EXAMPLES,
    FAULTS,
    gpu_program,
    truth,
)

MODELS = {
    "llama": """
        from transformers import LlamaConfig, LlamaForCausalLM
        config = LlamaConfig(num_hidden_layers=2, hidden_size=512, intermediate_size=2048, num_attention_heads=8, vocab_size=4096)
        model, batch = LlamaForCausalLM(config).cuda(), torch.zeros(8, 256, dtype=torch.long, device="cuda")
    """,
    "gpt2": """
        from transformers import GPT2Config, GPT2LMHeadModel
        config = GPT2Config(n_layer=2, n_embd=512, n_head=8, vocab_size=4096, bos_token_id=0, eos_token_id=0)
        model, batch = GPT2LMHeadModel(config).cuda(), torch.zeros(8, 256, dtype=torch.long, device="cuda")
    """,
    "resnet": """
        import torchvision
        model, batch = torchvision.models.resnet18().cuda(), torch.zeros(4, 3, 224, 224, device="cuda")
    """,
}
TRAINING = """
from torch.utils.flop_counter import FlopCounterMode
import syncprof

def loss():
    output = model(batch)
    return getattr(output, "logits", output).sum()

for _ in range(10):
    value = loss()
    value.backward()
    value.item()
    syncprof.step()
with FlopCounterMode(display=False) as counter:
    loss().backward()
print(counter.get_total_flops())
"""


@pytest.fixture(scope="module", params=MODELS)
def trained(request, recorded_once):
    source = gpu_program(MODELS[request.param]) + TRAINING
    return recorded_once.run(f"model.{request.param}", source)


def test_a_library_model_with_no_flag(trained):
    followed = [
        (f, row)
        for f, row in trained.lines
        if f["is_followed"] and f["name"].endswith(".forward")
    ]
    assert followed
    assert all(f["reached_from"]["file"].endswith("program.py") for f, _ in followed)
    assert not any("/torch/nn/" in f["file"] for f, _ in trained.lines)
    assert not any(
        "def forward(self, *args, **kwargs)" in f["source"] for f, _ in followed
    )
    true = truth.true_lines(trained.truth)
    pairs = [
        (row["gpu_s"], true[truth.absolute(f["file"]), row["line"]].gpu_s)
        for f, row in followed
    ]
    assert (
        sum(abs(ours - right) for ours, right in pairs)
        <= 0.02 * sum(right for _, right in pairs)
        > 0
    )

    (root,) = [module for module in trained.profile["modules"] if not module["name"]]
    assert root["calls"] == 11
    assert root["gpu_s"] == pytest.approx(
        true[
            truth.absolute(trained.line("= model(")["file"]),
            trained.line("= model(")["line"],
        ].gpu_s,
        rel=0.02,
    )
    assert root["backward_s"] >= 0.9 * trained.line("value.backward()")["gpu_s"] > 0
    assert root["flops"] + root["backward_flops"] == pytest.approx(
        int(trained.stdout), rel=0.01
    )


def test_libraries_can_be_left_alone(recorded):
    program = gpu_program(MODELS["resnet"]) + "model(batch), model(batch)"
    run = recorded.run("no_libraries", program, "--no-libraries")
    assert run.lines
    assert not any(function["is_followed"] for function, _ in run.lines)


def test_compiled_lines_cold_warm_and_moved(recorded):
    source = (EXAMPLES / "compiled_model.py").read_text()
    cache = {
        "TORCHINDUCTOR_CACHE_DIR": "./cache",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    moved = "# two\n# more lines\n" + source
    graphed = moved.replace("Block().cuda()", "Block().cuda(), mode='reduce-overhead'")
    for name, text in {"cold": source, "moved": moved, "graphed": graphed}.items():
        run = recorded.run(f"compiled.{name}", text, **cache)
        up = run.line("self.up(x)")
        down = run.line("self.down(hidden)")
        # The matmuls' FLOPs are as two to one, and the first needs no gradient of its
        # input.
        assert up["gpu_s"] == pytest.approx(2 * down["gpu_s"], rel=0.2)
        assert down["gpu_s"]
        assert [up["backward_s"], down["backward_s"]] == pytest.approx(
            [up["gpu_s"], 2 * down["gpu_s"]], rel=0.25
        )
        modules = {
            module["name"].removeprefix("_orig_mod."): module
            for module in run.profile["modules"]
        }
        assert [
            modules["up"][name] for name in ("gpu_s", "backward_s")
        ] == pytest.approx([up["gpu_s"], up["backward_s"]], rel=0.02)
        assert modules["down"]["calls"] == 20
        assert run.line("torch.relu")["is_fused"]
        assert "compiled-lines-unknown" not in run.codes
        assert not any(
            "cache" in function["file"] for function in run.profile["functions"]
        )
        assert run.profile["loop"]["set_up"]["seconds"] > run.profile["loop"]["seconds"]


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("layers", "for layer in model:\n    layer.compile()"),
        ("function", "step = torch.compile(step)"),
    ],
    ids=["layers", "function"],
)
def test_compiled_layers_are_told_apart(recorded, name, how):
    program = gpu_program("""
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(2048, 2048, bias=False)

        def forward(self, x):
            return self.inner(x)

    model = torch.nn.Sequential(Layer(), Layer()).cuda()
    step = lambda x: model(x)
    __import__("gc").freeze()
    """)
    loop = "\nfor _ in range(5):\n    step(torch.ones(1024, 2048, device='cuda', requires_grad=True)).sum().backward()"
    run = recorded.run(
        f"compiled.{name}", program + how + loop, TORCHINDUCTOR_COMPILE_THREADS="1"
    )
    first, second = (
        next(m for m in run.profile["modules"] if m["name"] == f"{n}.inner")
        for n in (0, 1)
    )
    assert first["gpu_s"] == pytest.approx(second["gpu_s"], rel=0.1)
    assert first["gpu_s"]
    assert first["calls"] == 5
    assert [first["backward_s"], second["backward_s"]] == pytest.approx(
        [2 * first["gpu_s"]] * 2, rel=0.2
    )


def test_modules_under_activation_checkpointing(recorded):
    program = gpu_program("""
    from torch.utils.checkpoint import checkpoint

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.kept = torch.nn.Linear(2048, 2048, bias=False)
            self.redone = torch.nn.Sequential(torch.nn.Linear(2048, 2048, bias=False), torch.nn.Tanh())

        def forward(self, x):
            return checkpoint(self.redone, self.kept(x), use_reentrant=False)

    model = Model().cuda()
    for _ in range(10):
        model(torch.ones(1024, 2048, device="cuda", requires_grad=True)).sum().backward()
    """)
    modules = {
        module["name"]: module
        for module in recorded.run("recomputed_modules", program).profile["modules"]
    }
    assert set(modules) == {"", "kept", "redone", "redone.0", "redone.1"}
    assert modules["redone.0"]["gpu_s"] == pytest.approx(
        2 * modules["kept"]["gpu_s"], rel=0.1
    )
    assert modules["kept"]["backward_s"] == pytest.approx(
        2 * modules["kept"]["gpu_s"], rel=0.2
    )


def test_code_compiled_before_recording_stays_one_row(recorded):
    program = (FAULTS / "depth/inductor_cache_counted_as_mine.py").read_text()
    cache = {"TORCHINDUCTOR_CACHE_DIR": "./cache", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    run = recorded.run(
        "compiled.in_skipped_steps", program, "--skip", "2", "--steps", "10", **cache
    )
    assert not [
        function for function in run.profile["functions"] if "cache" in function["file"]
    ]
    assert (
        run.sync("item()")["waited_on"][0]["line"] == run.line("torch.compile(")["line"]
    )

    late = program.replace(
        "import syncprof",
        "compiled(torch.zeros(2048, 2048, device='cuda'))\nimport syncprof",
    )
    late += "with syncprof(output='p.json'):\n    compiled(x).sum().item()\n"
    run = recorded.script("compiled.before_import", late, **cache)
    assert "compiled-lines-unknown" in run.codes
    assert run.line("compiled(x).sum()")["gpu_s"]
