"""Each kind of sync is found and named, what is no sync is not, and savings are what removal really saves."""

import pytest

import savings
from crowding import on_live_clocks
from support import gpu_program, launcher, python, run_on_gpu, write

ROWS = {
    "explicit": ["torch.cuda.synchronize()", "stream.synchronize()", "event.record(); event.synchronize()"],
    "read": ["s.item()", "float(s)", "int(s)", "x.tolist()", "print(x)", "f'{s:.2f}'", "torch.equal(x, y)"],
    "branch": ["if s > 0: pass", "while s > 5: pass", "assert not s > 5", "max(s, s + 1)"],
    "download": ["x.cpu()", "x.to('cpu')"],
    "upload": ["host.cuda()", "host.to('cuda')", "torch.tensor([1.0, 2.0], device='cuda')", "x[[0, 1]]"],
    "pageable-copy": ["large.to('cuda', non_blocking=True)"],
    "data-dependent-shape": [
        "x.nonzero()", "x[chosen]", "x.masked_select(chosen)", "torch.where(chosen)", "index.unique()",
        "torch.bincount(index)", "with tolerant: x.repeat_interleave(index)",
        "with tolerant: torch.nn.functional.one_hot(index)",
    ],
    "tensor-as-number": ["x[n]", "x[:n]", "torch.zeros(n)"],
    "library-check": [
        "with tolerant: torch.distributions.Normal(x, y)", "scaler.step(optimizer)", "encoder(sequence, mask=causal)",
    ],
    "allocator": ["torch.empty(1 << 26, device='cuda'); torch.cuda.empty_cache()"],
    "distributed": ["dist.barrier()", "with tolerant: dist.all_gather_object([None], 1)"],
    None: [
        "x[chosen] = 1.0", "x[index]", "torch.zeros(4, device='cuda')", "event.record(); event.wait()",
        "stream.wait_stream(torch.cuda.current_stream())", "pinned.to('cuda', non_blocking=True)", "event.query()",
        "x.to('cuda', torch.half)", "x.to(torch.cuda.device_count() - 1)",
    ],
}  # fmt: skip
SET_UP = """
import contextlib
import torch.distributed as dist
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
y, s, chosen = x + 1, x.sum(), x > 0
index, n = torch.zeros(16, dtype=torch.long, device="cuda"), torch.zeros((), dtype=torch.long, device="cuda")
host, pinned, large = torch.ones(4), torch.ones(4).pin_memory(), torch.ones(1 << 22)
stream, event = torch.cuda.Stream(), torch.cuda.Event()
weight = torch.ones(4, device="cuda", requires_grad=True)
optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler()
scaler.scale(weight.sum()).backward()
layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
encoder, sequence = torch.nn.TransformerEncoder(layer, 1).cuda(), torch.ones(1, 4, 16, device="cuda")
causal = torch.nn.Transformer.generate_square_subsequent_mask(4, device="cuda")
tolerant = contextlib.suppress(Exception)  # the simulated device computes nothing, so checks on values fail

@profile
def every_row():
"""


@pytest.fixture(scope="module", params=["kernels", "events"])
def table(request, tmp_path_factory):
    body = "".join(
        f"    torch.cuda._sleep(20 * MS)\n    {row}  # row\n"
        for rows in ROWS.values()
        for row in rows
    )
    source = gpu_program(
        SET_UP + body + "\nevery_row()\ndist.destroy_process_group()\n"
    )
    return run_on_gpu(
        tmp_path_factory.mktemp("rows"),
        source,
        "--gpu",
        request.param,
        SIMGPU_DEVICES="2",
    )


@pytest.mark.parametrize(
    ("kind", "row"), [(kind, row) for kind, rows in ROWS.items() for row in rows]
)
def test_row(table, kind, row):
    if row == "dist.barrier()" and table.profile["environment"]["torch"].startswith(
        "2.4."
    ):
        pytest.xfail("this torch does not announce the barrier's sync")
    line = table.line(f"    {row}  # row")["line"]
    found = {sync["kind"] for sync in table.profile["syncs"] if sync["line"] == line}
    if kind and table.profile["gpu_mode"] == "events" and row == "x[chosen]":
        assert (
            found
        )  # without kernel records, a mask cannot be told from a scalar index
    else:
        assert kind in found if kind else not found


def test_a_sync_inside_a_library_names_its_site(table):
    sync = table.sync("scaler.step")
    assert sync["site"]["file"].endswith("grad_scaler.py")
    assert "item()" in sync["site"]["expression"]
    assert "fused" in sync["fix"]


@pytest.mark.parametrize("name", savings.NAMES)
def test_saving_is_what_removal_really_saves(tmp_path, name):
    def attempt():
        predicted, before, after = savings.remove_the_sync(tmp_path, name)
        assert predicted["saving_s"] == pytest.approx(before - after, abs=0.05 * before)
        return predicted

    predicted = on_live_clocks(attempt)
    if name == "futile_removal":
        assert predicted["moves_to"]["line"] == predicted["line"] + 1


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
    output = python(tmp_path, write(tmp_path, program), prefix=launcher()).done
    assert "1 branch" in output.stdout and "(x > 0).any()" in output.stdout
    assert output.stderr == ""
