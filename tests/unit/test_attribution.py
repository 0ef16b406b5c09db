"""The six rules of reassignment, on made-up timelines."""

import random

import numpy as np
import pytest

from made_up import Trace, by_line, hotspot
from syncprof.analysis.constants import WAKE_NS
from syncprof.analysis.kernel_names import readable
from syncprof.analysis.waits.attribution import share_waits
from syncprof.analysis.waits.statements import ends_in_upload
from syncprof.model.timeline import Coverage, Waits, Work


def test_a_wait_goes_to_the_pending_work(tmp_path):
    profile = hotspot().profile(tmp_path)
    assert by_line(profile, "blocked_s") == {2: 0, 3: 9929}
    assert by_line(profile, "caused_s") == {2: 9920, 3: 9}
    assert by_line(profile, "gpu_s") == {2: 10_000, 3: 0}


def test_a_slow_call_with_nothing_pending_is_no_wait(tmp_path):
    trace = Trace()
    trace.launch(2, 10, 2_000_010, 2_000_100, call_length=2_000_000)
    trace.line(3, 2_000_200, 2_100_000)
    trace.call("cudaFree", 2_000_201, 2_099_999)
    assert trace.profile(tmp_path).blocked_s == 0


def test_a_wait_follows_stream_waits_and_ignores_unrelated_work(tmp_path):
    trace = Trace()
    trace.launch(2, 10, 20, 50_000, stream=11)
    trace.launch(3, 30, 40, 20_000, stream=9)
    trace.call("cudaEventRecord", 40, 42)
    trace.call("cudaStreamWaitEvent", 43, 45)
    trace.launch(4, 50, 20_002, 30_000)
    trace.sync(5, 100, 30_009, stream=7)
    assert by_line(trace.profile(tmp_path), "caused_s") == {
        2: 0,
        3: 19_900,
        4: 9998,
        5: 11,
    }


@pytest.mark.parametrize("skew", [-200, 0, 200])
def test_skew_is_corrected(tmp_path, skew):
    trace = Trace()
    for base in range(1000, 9000, 1000):
        trace.launch(2, base, base + 7 + skew, base + 407 + skew)
        trace.sync(3, base + 20, base + 415, stream=7)
    assert by_line(trace.profile(tmp_path), "caused_s")[2] == pytest.approx(
        8 * 387, abs=8 * 10
    )


@pytest.mark.parametrize(("depth", "is_wait"), [(1022, True), (100, False)])
def test_a_slow_launch_is_a_wait_only_on_a_full_queue(tmp_path, depth, is_wait):
    trace = Trace()
    trace.launch(2, 10, 20, 50_000)
    for n in range(depth):
        trace.launch(3, 20 + 10 * n, 50_001 + 3 * n, 50_003 + 3 * n)
    trace.launch(4, 20_000, 60_000, 60_002, call_length=30_010)
    assert by_line(trace.profile(tmp_path), "blocked_s")[4] == pytest.approx(
        30_005 if is_wait else 0, abs=3
    )


def test_autograds_work_belongs_to_the_backward_line(tmp_path):
    trace = Trace()
    trace.add("cpu_op", "aten::mm", 1, 5, **{"Sequence number": 3})
    trace.line(2, 0, 6)
    trace.line(4, 10, 100)
    trace.add(
        "cpu_op",
        "autograd::engine::evaluate_function: MmBackward0",
        20,
        60,
        tid=2,
        **{"Sequence number": 3},
    )
    trace.call("cudaLaunchKernel", 30, 35, tid=2)
    trace.work(40, 540)
    profile = trace.profile(tmp_path)
    assert (by_line(profile, "gpu_s"), by_line(profile, "backward_s")) == (
        {2: 0, 4: 500},
        {2: 500, 4: 0},
    )


@pytest.mark.parametrize(
    ("host_time", "second_sync", "saved"), [(1000, False, 0.5), (0, True, 0.0)]
)
def test_savings(tmp_path, host_time, second_sync, saved):
    trace = Trace()
    now = 10
    for _ in range(50):
        now += host_time
        trace.launch(2, now, now + 7, now + 1007)
        trace.sync(3, now + 10, now + 1015)
        if second_sync:
            trace.sync(4, now + 1018, now + 1020)
        now += 1025
    profile = trace.profile(tmp_path)
    assert profile.syncs[0].saving_s / profile.wall_s == pytest.approx(saved, abs=0.02)
    assert (
        profile.syncs[0].moves_to is not None and profile.syncs[0].moves_to.line == 4
    ) == second_sync
    assert profile.verdict == ("gpu-bound" if second_sync else "sync-bound")


def random_program(seed):
    """A small device model of its own, which also knows the true wait of every line."""
    generator = random.Random(seed)
    trace = Trace()
    now = 10
    drained = {7: 0, 9: 0, 11: 0}
    waited = 0
    for _ in range(generator.randrange(1, 120)):
        stream = generator.choice(list(drained))
        line = generator.randrange(2, 9)
        choice = generator.random()
        if choice < 0.6:
            start = max(now + 7, drained[stream] + 1)
            drained[stream] = start + generator.choice([2, 40, 3000])
            trace.launch(line, now, start, drained[stream], stream=stream)
            now += 5
        elif choice < 0.7:
            trace.call("cudaEventRecord", now, now + 1)
            trace.call("cudaStreamWaitEvent", now + 2, now + 3)
            drained[stream] = max(
                drained[stream], drained[generator.choice(list(drained))]
            )
            now += 3
        elif choice < 0.9:
            until = drained[stream] if choice < 0.85 else max(drained.values())
            end = until + 8 if until > now else now + 2
            waited += end - now if until > now else 0
            trace.sync(
                line,
                now,
                end,
                *([stream] if choice < 0.85 else [None, "cudaDeviceSynchronize"]),
            )
            now = end
        now += generator.choice([3, 3, 500])
    trace.launch(2, now, max(now + 7, drained[7] + 1), max(now + 7, drained[7] + 1) + 5)
    return trace, waited


@pytest.mark.parametrize("seed", range(120))
def test_time_is_conserved_and_nothing_is_negative(tmp_path, seed):
    trace, waited = random_program(seed)
    profile = trace.profile(tmp_path)
    lines = [line for _, line in profile.all_lines()]
    assert profile.blocked_s == pytest.approx(waited / 1e6, abs=4e-5)
    assert sum(
        line.caused_s for line in lines
    ) + profile.outside.caused_s == pytest.approx(profile.blocked_s)
    assert sum(line.adjusted_s for line in lines) == pytest.approx(
        sum(line.wall_s for line in lines)
    )
    figures = (
        "wall_s",
        "blocked_s",
        "caused_s",
        "adjusted_s",
        "self_adjusted_s",
        "gpu_s",
        "idle_s",
    )
    assert all(getattr(line, figure) >= 0 for line in lines for figure in figures)
    assert all(
        0 <= sync.saving_s <= profile.saving_all_s + 1e-9 <= profile.wall_s
        for sync in profile.syncs
        if sync.saving_s
    )


@pytest.mark.parametrize("seed", range(50))
def test_shares_add_up_even_on_nonsense(seed):
    generator = np.random.default_rng(seed)
    start = np.sort(generator.integers(0, 1000, 30))
    after = np.where(
        generator.random(30) < 0.7, np.arange(30) - 1, generator.integers(-1, 30, 30)
    )
    work = Work.of(
        start=start,
        end=start + generator.integers(0, 90, 30),
        device=0,
        stream=np.arange(30) // 10,
        after=after,
    )
    begins = generator.integers(0, 1000, 8)
    waits = Waits.of(
        start=begins,
        end=begins + generator.integers(0, 400, 8),
        target=generator.integers(-1, 30, 8),
    )
    shares = share_waits(work, waits)
    assert (shares.duration > 0).all()
    assert (
        np.bincount(shares.wait, shares.duration, 8).tolist()
        == (waits.end - waits.start).tolist()
    )
    covered = {
        time for first, last in zip(work.start, work.end) for time in range(first, last)
    }
    assert Coverage(work.start, work.end).within(100, 700) == len(
        covered & set(range(100, 700))
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, std::array<char*, 3> >(int)", "elementwise add"),
        ("void at::native::vectorized_elementwise_kernel<4, at::native::tanh_kernel_cuda(at::TensorIteratorBase&)::{lambda()#1}>()", "elementwise tanh"),
        ("void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, at::native::MeanOps<float, float> > >(int)", "reduce Mean"),
        ("at::cuda::(anonymous namespace)::spin_kernel(long)", "spin_kernel"),
        ("ampere_sgemm_128x64_tn", "ampere_sgemm_128x64_tn"),
    ],
)  # fmt: skip
def test_kernel_names(name, expected):
    assert readable(name) == expected


def test_a_copy_that_outlasts_its_stream_by_far_did_not_wait_for_it(tmp_path):
    trace = Trace()
    trace.launch(2, 10, 20, 3000)
    trace.line(3, 99, 35_010)
    trace.call("cudaMemcpyAsync", 100, 35_008)
    trace.work(
        30_000, 35_000, name="Memcpy DtoH (Device -> Pageable)", category="gpu_memcpy"
    )
    assert by_line(trace.profile(tmp_path), "caused_s") == {2: 0, 3: 5008}


def test_bookkeeping_after_a_wait_is_host_time(tmp_path):
    trace = Trace()
    trace.launch(2, 10, 20, 10_020)
    trace.sync(3, 100, 10_080)
    assert (
        by_line(trace.profile(tmp_path), "blocked_s")[3]
        == 10_020 + WAKE_NS // 1000 - 100
    )


@pytest.mark.parametrize(
    ("statement", "expression", "is_last"),
    [
        ("x = batch.to(device)  # f(x)", "batch.to(device)", True),
        ("x, y = load(n).cuda(), y.cuda()", "load(n).cuda()", True),
        ("x = model(batch.to(device))", "batch.to(device)", False),
        ("x = batch.cuda() @ weight", "batch.cuda()", False),
        ("x = batch.to('cpu')", "batch.to('cpu')", False),
    ],
)
def test_the_source_says_whether_an_upload_ends_its_line(
    statement, expression, is_last
):
    assert ends_in_upload(statement, expression) == is_last


def test_time_after_the_last_profiled_line_makes_no_saving(tmp_path):
    trace = Trace()
    for start in range(0, 100_000, 10_100):
        trace.launch(2, start + 10, start + 20, start + 10_020)
        trace.sync(3, start + 30, start + 10_029)
    trace.add("cpu_op", "aten::exit", 200_000, 900_000)
    assert trace.profile(tmp_path).syncs[0].saving_s < 0.002
