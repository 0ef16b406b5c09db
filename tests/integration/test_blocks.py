"""A block belongs to the thread or task that entered it. Nothing here needs torch."""

import importlib.util
import time

import pytest

import syncprof
from support import FAULTS, python, write

DRIVERS = ["racing_threads", "threads_in_turn", "tasks"]
if importlib.util.find_spec("gevent"):  # which the newest Pythons have no wheel of
    DRIVERS.append("greenlets")

PRELUDE = """
import asyncio, signal, threading, time
from concurrent.futures import ThreadPoolExecutor
import syncprof

@syncprof(quiet=True)
def work(*_):
    return 1

def calls(session):
    return sum(f.calls for f in session.profile.functions if f.name == "work")
"""


@pytest.fixture(params=["c", "python"], autouse=True)
def recorder(request, monkeypatch):
    monkeypatch.setenv("SYNCPROF_RECORDER", request.param)
    return request.param


def printed(folder, source):
    program = write(folder, source)
    program.write_text(PRELUDE + program.read_text())
    return python(folder, program).done.stdout.split()


@pytest.mark.parametrize("driver", DRIVERS)
def test_interleavings_of_enter_leave_snapshot_fork_and_raise(tmp_path, driver):
    program = FAULTS / "safety" / "interleavings.py"
    done = python(tmp_path, program, driver, 0, 5, PYTHONWARNINGS="ignore").done
    assert int(done.stdout) > 50
    assert done.stderr == ""


def test_a_block_holds_the_threads_jobs_and_tasks_that_it_starts(tmp_path):
    source = """
    async def in_task():
        work()

    async def gather():
        await asyncio.gather(in_task(), asyncio.to_thread(work))

    pool = ThreadPoolExecutor(2)
    list(pool.map(work, range(4)))
    with syncprof(quiet=True) as session:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        list(pool.map(work, range(10)))
        asyncio.run(gather())
    print(calls(session))
    """
    assert printed(tmp_path, source) == ["13"]


def test_a_block_leaves_out_a_thread_that_was_running_before(tmp_path):
    source = """
    entered = threading.Event()
    thread = threading.Thread(target=lambda: entered.wait() and work())
    thread.start()
    with syncprof(quiet=True) as session:
        entered.set()
        thread.join()
    print(calls(session))
    """
    assert printed(tmp_path, source) == ["0"]


def test_a_thread_that_outlives_its_block_is_not_in_the_next(tmp_path):
    source = """
    go = threading.Event()
    with syncprof(quiet=True):
        thread = threading.Thread(target=lambda: go.wait() and work())
        thread.start()
    with syncprof(quiet=True) as session:
        go.set()
        thread.join()
    print(calls(session))
    """
    assert printed(tmp_path, source) == ["0"]


def test_calls_beside_a_block_are_reported_at_exit(tmp_path):
    source = """
    import threading, syncprof

    @syncprof
    def work():
        return 1

    entered = threading.Event()
    thread = threading.Thread(target=lambda: entered.wait() and [work(), work()])
    thread.start()
    with syncprof(quiet=True):
        entered.set()
        work()
        thread.join()
    """
    assert (
        "work program.py:3 2 calls" in python(tmp_path, write(tmp_path, source)).report
    )


def test_a_line_ends_when_another_threads_block_takes_its_code_away(tmp_path):
    source = """
    import threading, time, syncprof

    @syncprof(output="p.json")
    def work():
        return 1

    has_left = threading.Event()
    may_return = threading.Event()

    def handle(inside, after):
        with syncprof(quiet=True):
            inside()
        after()  # last

    def wait_outside():
        has_left.set()
        may_return.wait()

    def start_other():
        thread.start()
        has_left.wait()

    thread = threading.Thread(target=handle, args=[work, wait_outside])
    handle(start_other, may_return.set)
    thread.join()
    time.sleep(2)
    """
    began = time.monotonic()
    result = python(tmp_path, write(tmp_path, source))
    assert result.line("# last")["wall_s"] < time.monotonic() - began - 2


def test_each_window_counts_its_own_tasks_steps(tmp_path):
    source = """
    async def train(steps):
        with syncprof(quiet=True, skip=1, steps=steps) as session:
            for _ in range(20):
                work()
                syncprof.step()
                await asyncio.sleep(0)
        return session

    async def main():
        for session in await asyncio.gather(train(3), train(7)):
            print(session.profile.step_count, calls(session))

    asyncio.run(main())
    """
    assert printed(tmp_path, source) == ["3", "3", "7", "7"]


def test_a_signal_handler_takes_a_snapshot_and_has_a_block(tmp_path):
    source = """
    def handle(*_):
        print(session.snapshot().run.ending)
        with syncprof(quiet=True) as inner:
            work()
        print(calls(inner))

    signal.signal(signal.SIGUSR1, handle)
    with syncprof(quiet=True) as session:
        work()
        signal.raise_signal(signal.SIGUSR1)
        work()
    print(calls(session))
    """
    assert printed(tmp_path, source) == ["running", "1", "3"]


def test_signal_handlers_that_interrupt_syncprof_itself(tmp_path, recorder):
    source = """
    import random, signal, syncprof
    chance = random.Random(0)
    inner_profiles = []
    outer_profiles = []

    def handle(*_):
        session.snapshot()
        with syncprof(quiet=True) as inner:
            for _ in range(5):
                pass
        inner_profiles.append(inner.profile)
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.0005, 0.02))

    def most_hits(profiles, name):
        functions = [[f for f in profile.functions if f.name == name] for profile in profiles]
        return {max((line.hits for f in each for line in f.lines), default=0) for each in functions}

    def main():
        global session
        with syncprof(quiet=True) as session:
            for _ in range(3):
                pass
        outer_profiles.append(session.profile)

    main()
    signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.001)
    while len(inner_profiles) < 100:
        main()
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    print(most_hits(outer_profiles, "main"))
    print(most_hits([p for p in inner_profiles if not p.warnings], "handle"))
    print({notice.code for p in inner_profiles for notice in p.warnings})
    """
    outer, inner, codes = python(
        tmp_path, write(tmp_path, source)
    ).done.stdout.splitlines()
    assert (outer, inner) == ("{4}", "{6}")
    # Python cannot switch tracing back on inside a trace function.
    assert recorder == "python" or codes == "set()"


def test_blocks_share_one_collector_and_import_no_analysis(tmp_path):
    source = """
    import sys, syncprof
    from syncprof.runtime.controller import controller

    addresses = set()
    for _ in range(5):
        with syncprof(quiet=True):
            addresses.add(controller.instruments.client.address)
    print(len(addresses), "numpy" in sys.modules, controller.instruments, sys.gettrace())
    """
    assert (
        python(tmp_path, write(tmp_path, source)).done.stdout == "1 False None None\n"
    )


def test_blocks_with_one_output_get_numbered_files(tmp_path):
    source = """
    for count in (1, 2, 3):
        with syncprof(quiet=True, output="epoch.html"):
            for _ in range(count):
                work()
    """
    printed(tmp_path, source)
    for count, stem in enumerate(["epoch", "epoch.2", "epoch.3"], 1):
        profile = syncprof.load(tmp_path / f"{stem}.syncprof.json")
        assert [f.calls for f in profile.functions if f.name == "work"] == [count]
        assert (tmp_path / f"{stem}.html").exists()
