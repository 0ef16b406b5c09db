"""For each piece of advice, a program that gets it, and with FOLLOWED set, the same
program with the change made.
"""

import textwrap

from support import gpu_program, launcher, python, run_on_gpu, write

FRAME = """
import gc, os, syncprof, tempfile
import torch.nn.functional as F
FOLLOWED = bool(os.environ.get("FOLLOWED"))
steps = range(34)
{set_up}
for step, _ in enumerate(steps):
    if step == 4:
        torch.cuda.synchronize()
        start = time.perf_counter()
{body}
    syncprof.step()
torch.cuda.synchronize()
print((time.perf_counter() - start) / (step - 3))
"""
PRODUCT = "w = torch.ones(4096, 4096, device='cuda'); a = w[:1024]\n"
# The code: set-up, and the body of the loop.
REMEDIES = {
    "sync": (
        "",
        "torch.cuda._sleep(8 * MS)\nFOLLOWED or x.sum().item()\ntime.sleep(0.004)",
    ),
    "loader": (
        "class Slow(torch.utils.data.Dataset):\n    def __len__(self): return 34\n"
        "    def __getitem__(self, index): return time.sleep(0.03) or 0\n"
        "steps = torch.utils.data.DataLoader(Slow(), num_workers=4 * FOLLOWED)",
        "torch.cuda._sleep(10 * MS)",
    ),
    "transfer": (
        "weights = torch.empty(1 << 25, pin_memory=True)\nweights = weights.cuda() if FOLLOWED else weights",
        "weights.to('cuda', non_blocking=True)\ntorch.cuda._sleep(4 * MS)",
    ),
    "gc": (
        "index = [[n] for n in range(500_000)]\nFOLLOWED and gc.freeze()",
        "torch.cuda._sleep(20 * MS)\nstep % 5 or gc.collect()\ntorch.cuda.synchronize()",
    ),
    "checkpoint": (
        "state = [torch.zeros(1 << 20) for _ in range(16)]",
        "torch.cuda._sleep(4 * MS)\ntime.sleep(0.004)\nif step % (100 if FOLLOWED else 5) == 2:\n    torch.save(state, tempfile.TemporaryFile())",
    ),
    "host-line": ("", "torch.cuda._sleep(4 * MS)\nFOLLOWED or time.sleep(0.012)"),
    "launch-overhead": (
        "def small():\n    for _ in range(300):\n        x.add_(1)\n"
        "if FOLLOWED:\n    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):\n        small()\n    small = graph.replay",
        "small()",
    ),
    "tf32": (
        PRODUCT + "FOLLOWED and torch.set_float32_matmul_precision('high')",
        "a @ w\ntorch.cuda._sleep(2 * MS)",
    ),
    "autocast": (
        PRODUCT,
        "with torch.autocast('cuda', torch.bfloat16, FOLLOWED):\n    a @ w, a @ w, a @ w\ntorch.cuda._sleep(2 * MS)",
    ),
    "attention": (
        "q = torch.ones(64, 8, 1024, 64, device='cuda', dtype=torch.half)",
        "if FOLLOWED:\n    F.scaled_dot_product_attention(q, q, q)\nelse:\n    (q @ q.transpose(-1, -2) / 8).softmax(-1) @ q",
    ),
    "fuse": (
        "big = torch.ones(1 << 28, device='cuda')\ndef chain(t):\n    return ((t * 2 + 1).relu() * 3 - 1).tanh()\n"
        "chain = torch.compile(chain) if FOLLOWED else chain",
        "chain(big)",
    ),
    "fused-optimizer": (
        "weights = [torch.nn.Parameter(torch.ones(1 << 24, device='cuda')) for _ in range(4)]\n"
        "for weight in weights:\n    weight.grad = torch.ones_like(weight)\n"
        "optimizer = torch.optim.AdamW(weights, fused=True) if FOLLOWED else torch.optim.AdamW(weights)",
        "torch.cuda._sleep(2 * MS)\noptimizer.step()",
    ),
    "recompile": (
        "scaled = torch.compile(lambda t, name: t * len(name), backend='eager')",
        "scaled(x, 'a' if FOLLOWED else 'a' * (step // 5))\ntorch.cuda._sleep(2 * MS)",
    ),
    "graph-break": (
        "def inner(t):\n    t = t + 1\n    FOLLOWED or torch._dynamo.graph_break()\n    return t * 2\n"
        "inner = torch.compile(inner, backend='aot_eager')",
        "for _ in range(200):\n    inner(x)",
    ),
}


def program_for(code, followed):
    set_up, body = REMEDIES[code]
    source = gpu_program(
        FRAME.format(set_up=set_up, body=textwrap.indent(body, "    "))
    )
    return source, {
        "SIMGPU_TENSOR_CORES": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "FOLLOWED": "1" if followed else "",
    }


def profiled(folder, code, followed):
    source, settings = program_for(code, followed)
    return run_on_gpu(folder, source, "--skip", "4", **settings)


def bare_step_seconds(folder, code, followed):
    source, settings = program_for(code, followed)
    return float(
        python(
            folder,
            write(folder, source),
            prefix=launcher(needs_simulator=True),
            **settings,
        ).done.stdout
    )
