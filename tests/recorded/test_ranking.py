"""The top line is the one that holds the step back."""

import pytest

from support import FAULTS, gpu_program
from syncprof.reports.terminal import plain
from syncprof.reports.view import View

RANKING = FAULTS / "ranking"


def profiled(recorded, name, **environment):
    return recorded.run(name, RANKING / f"{name}.py", **environment)


def shares(run):
    """Return each statement's share of the loop, by its text, the largest first."""
    view = View(run.result.profile)
    found = {}
    for statement in view.ranked:
        text = statement.text.partition("  #")[0]
        found.setdefault(text, view.fraction(statement))
    assert sum(map(view.fraction, view.ranked)) <= 1.001
    return found


def step_ms(run):
    loop = run.result.profile.loop
    return loop.unprofiled_s / loop.steps * 1e3


def test_cpu_work_that_the_gpu_hides_costs_nothing(recorded):
    run = profiled(recorded, "hidden_host_time_ranks_first")
    found = shares(run)
    assert found["torch.cuda._sleep(25_000_000)"] == pytest.approx(25 / 40, abs=0.03)
    assert found["torch.cuda._sleep(15_000_000)"] == pytest.approx(15 / 40, abs=0.03)
    assert found["time.sleep(HOST_S)"] < 0.01
    assert "GPU work hides 30 ms of CPU time" in run.report
    # Without that kernel, the sleep would set the pace.
    ceiling_ms = (
        run.line("25_000_000")["ceiling_s"] / run.profile["loop"]["steps"] * 1e3
    )
    assert ceiling_ms == pytest.approx(10, abs=2)


def test_a_wait_for_many_lines_is_not_given_to_one(recorded):
    report = profiled(recorded, "wait_given_to_one_line").report
    assert "waits for 6 lines; the largest, line 14, is" in report
    assert "Line 14 costs the most (19%)" in report


def test_a_polled_event_is_a_wait(recorded):
    program = gpu_program("""
    import syncprof

    done = torch.cuda.Event()
    for _ in range(20):
        torch.cuda._sleep(20 * MS)
        done.record()
        while not done.query():
            time.sleep(0.0005)
        syncprof.step()
    """)
    assert shares(recorded.run("polling", program))["torch.cuda._sleep(20 * MS)"] > 0.9


def test_a_sleeping_thread_costs_nothing(recorded):
    found = shares(profiled(recorded, "sleeping_thread_is_hotspot"))
    assert next(iter(found)) == "y = model(x)"
    assert found["time.sleep(0.05)"] == 0


def test_a_thread_that_is_waited_for_is_on_the_path(recorded):
    program = gpu_program("""
    import concurrent.futures
    import syncprof

    def prepare():
        time.sleep(0.02)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for _ in range(20):
            batch = pool.submit(prepare)
            torch.cuda._sleep(5 * MS)
            x.sum().item()
            batch.result()
            syncprof.step()
    """)
    assert shares(recorded.run("awaited_thread", program))["time.sleep(0.02)"] > 0.9


def test_a_thread_that_holds_the_gil_is_on_the_path(recorded):
    run = profiled(recorded, "gil_holder_is_invisible")
    assert next(iter(shares(run))).startswith("json.dumps(")
    assert "loss.backward()" not in [item["source"] for item in run.profile["advice"]]


def test_threads_share_the_path(recorded):
    run = profiled(recorded, "thread_pool_figures")
    assert next(iter(shares(run))).startswith("y = model(")
    assert run.profile["loop"]["rate"]["of_arithmetic"] == pytest.approx(0.95, abs=0.07)


def test_a_recomputed_forward_counts_on_its_own_layers(recorded):
    name = "recompute_charged_to_last_layer"
    run = profiled(recorded, name, SIMGPU_TENSOR_CORES="1")
    found = shares(run)
    assert found["x = self.big(x)"] > 0.85
    assert found["return self.tiny(x)"] < 0.05
    assert run.line("self.tiny(x)")["backward_s"] < 0.05 * run.profile["gpu_busy_s"]


def test_the_helper_of_a_librarys_forward_is_traced(recorded):
    assert "x = self.maxpool(x)" in shares(profiled(recorded, "forward_helper"))


def test_a_lines_cost_is_the_same_in_the_listing(recorded):
    run = recorded.script("listing_adjusted", RANKING / "listing_adjusted.py")
    top, listed = [row for row in run.text.splitlines() if "b = a @ a" in row][-2:]
    cost = " ".join(top.split()[:3])
    assert cost in " ".join(listed.split())


def test_tracing_does_not_change_the_bottleneck(recorded):
    run = profiled(recorded, "own_overhead_reported_as_input")
    assert run.profile["verdict"] == "gpu-bound"
    assert run.profile["budget"]["compute"] / run.profile["loop"][
        "steps"
    ] == pytest.approx(0.006, rel=0.02)
    assert "loader" not in run.advice
    assert "Profiling added" in run.report


def test_no_saving_comes_from_tracing(recorded):
    run = profiled(recorded, "tracing_cost", SIMGPU_TENSOR_CORES="1")
    # Unprofiled, the GPU computes for 3.5 ms of a 4.0 ms step.
    assert step_ms(run) == pytest.approx(4, rel=0.1)
    steps = run.profile["loop"]["steps"]
    assert all(item["most_s"] / steps < 0.001 for item in run.profile["advice"])


def test_the_first_screen_fits(recorded):
    profile = profiled(recorded, "hidden_host_time_ranks_first").result.profile
    rows = plain(profile).splitlines()
    assert len(rows) <= 32
    assert max(map(len, rows)) <= 80
