"""The line recorders, in C and in Python. Nothing here needs torch."""

import json
import sys

import pytest

from support import python, run, write
from syncprof.runtime import extensions


@pytest.fixture(params=["c", "python"])
def recorder(request, monkeypatch):
    monkeypatch.setenv("SYNCPROF_RECORDER", request.param)
    return request.param


def test_the_c_extensions_were_built():
    assert all(
        map(
            extensions.load,
            ("tracing._recorder", "_signals", "gpu._relay", "gpu._cupti"),
        )
    )


def test_time_includes_callees_and_self_time_does_not(tmp_path, recorder):
    result = run(
        tmp_path,
        """
    import time

    def inner():
        time.sleep(0.05)

    def outer():
        for _ in range(3):
            inner()  # call

    outer()
    """,
    )
    assert result.profile["environment"]["recorder"] == recorder
    assert [function["name"] for function in result.profile["functions"]] == [
        "<module>",
        "inner",
        "outer",
    ]
    assert (result.line("for _")["hits"], result.line("# call")["hits"]) == (4, 3)
    assert result.line("# call")["wall_s"] >= result.line("sleep")["wall_s"] >= 0.15
    around_sleep_s = result.line("# call")["wall_s"] - result.line("sleep")["wall_s"]
    assert result.line("# call")["self_adjusted_s"] == pytest.approx(
        around_sleep_s, abs=1e-6
    )
    assert (result.profile["verdict"], result.line("sleep")["gpu_s"]) == (
        "cpu-only",
        None,
    )
    assert "GPU " not in result.done.stderr.split("Top lines")[1]


LIBRARY_WORK = """
import argparse, ast, difflib, fractions, heapq, inspect, pprint, shlex, textwrap, tokenize, io, asyncio, contextlib

@contextlib.contextmanager
def managed():
    try:
        yield 1
    finally:
        pass

async def waits(n):
    for _ in range(n):
        await asyncio.sleep(0)
    return [i
            for i in range(n)]

def odd_shapes():
    total = 0
    with managed() as one, managed():
        while total < 5: total += one
    for i in range(3): total += i
    total += sum(x for x in range(4)) + len([y for y in range(4) if y])
    try:
        raise KeyError(
            total,
        )
    except KeyError:
        pass
    return asyncio.run(waits(3))

targets = [
    textwrap.TextWrapper._wrap_chunks, difflib.SequenceMatcher.find_longest_match, difflib.unified_diff,
    difflib.SequenceMatcher.get_matching_blocks, pprint.PrettyPrinter._safe_repr, shlex.shlex.read_token,
    fractions.Fraction._add, ast.walk, ast.iter_child_nodes, heapq.merge, managed.__wrapped__, waits, odd_shapes,
]

def work():
    text = inspect.getsource(textwrap)
    textwrap.wrap(text[:3000], 30)
    list(difflib.unified_diff(text.splitlines()[:120], text.upper().splitlines()[:60] + text.splitlines()[60:130]))
    pprint.saferepr({"a": [1, (2, {3: [4]})] * 5})
    shlex.split('a "b c" d\\\\ e # f')
    sum(fractions.Fraction(1, n) for n in range(1, 30))
    list(ast.walk(ast.parse(text)))
    list(heapq.merge(range(9), range(4, 20)))
    odd_shapes()
"""


def test_hits_equal_line_profilers(tmp_path, recorder):
    theirs = (
        LIBRARY_WORK
        + """
import json, line_profiler
profiler = line_profiler.LineProfiler(*targets)
profiler.runcall(work)
print(json.dumps(sorted([line, hits] for rows in profiler.get_stats().timings.values() for line, hits, _ in rows)))
"""
    )
    ours = (
        LIBRARY_WORK
        + """
import json, syncprof
for target in targets:
    syncprof(target, quiet=True, output="p.json")
work()
"""
    )
    expected = json.loads(python(tmp_path, write(tmp_path, theirs)).done.stdout)
    functions = python(tmp_path, write(tmp_path, ours)).profile["functions"]
    assert len(expected) > 250
    assert (
        sorted(
            [row["line"], row["hits"]]
            for function in functions
            for row in function["lines"]
            if row["hits"]
        )
        == expected
    )


def test_decorated_code_behaves_as_before(tmp_path, recorder):
    result = python(
        tmp_path,
        write(
            tmp_path,
            """
    import asyncio, contextlib, functools, inspect, pickle, time
    from syncprof import syncprof

    def plain(a, b=2, *, c):
        return a

    assert syncprof(plain, output="p.json") is plain and vars(plain) == {}
    assert pickle.loads(pickle.dumps(plain)) is plain

    @syncprof
    def generator():
        try:
            sent = (yield 1), time.sleep(0.05)  # resumed
            yield sent[0]
        except KeyError:
            return "thrown"

    g = generator()
    assert (next(g), time.sleep(0.3), g.send(7)) == (1, None, 7)
    try:
        g.throw(KeyError())
    except StopIteration as stop:
        assert stop.value == "thrown"

    @syncprof
    async def stream():
        yield await asyncio.sleep(0.3, "value"), time.sleep(0.05)  # awaited

    async def consume():
        return [item async for item in stream()]

    assert asyncio.run(consume()) == [("value", None)]

    def hides(function):
        def wrapper(*arguments):
            return function(*arguments)
        return wrapper

    @syncprof
    class Thing:
        @property
        def size(self):
            return 3  # property

        @staticmethod
        @functools.lru_cache
        def cached():
            return 4  # cached

        @classmethod
        @contextlib.contextmanager
        def opened(cls):
            yield 5  # manager

        @hides
        def hidden(self):
            return 6  # hidden

    with Thing.opened() as five:
        assert (Thing().size, Thing.cached(), five, Thing().hidden()) == (3, 4, 5, 6)

    @syncprof
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)  # recursive

    assert fibonacci(15) == 610
    """,
        ),
    )
    for resumed in ("# resumed", "# awaited"):
        # The two sleeps of 0.3 s are on neither line.
        assert 0.05 <= result.line(resumed)["wall_s"] < result.profile["wall_s"] - 0.6
    assert [
        result.line(f"# {name}")["hits"]
        for name in ("property", "cached", "manager", "hidden")
    ] == [1] * 4
    assert result.line("# recursive")["hits"] == 1973
    assert result.line("# recursive")["wall_s"] <= result.profile["wall_s"]
    assert {f["name"]: f["calls"] for f in result.profile["functions"]}.items() >= {
        "generator": 1,
        "Thing.size": 1,
    }.items()


def test_overlapping_threads_lose_no_hits(tmp_path, recorder):
    result = run(
        tmp_path,
        """
    import sys, threading
    sys.setswitchinterval(1e-4)

    @profile
    def work():
        for _ in range(20000):
            x = 1  # body

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads]
    """,
    )
    assert result.line("# body")["hits"] == 80000


def test_a_block_records_its_own_lines_and_decorated_functions(tmp_path, recorder):
    result = python(
        tmp_path,
        write(
            tmp_path,
            """
    import sys, time
    import syncprof

    @syncprof
    def chosen():
        time.sleep(0.01)

    def other():
        pass

    def main():
        before = 1
        for _ in range(2):
            with syncprof(output="p.json") as session:
                chosen()
                other()
        after = 2
        print(*[(function.name, [row.line for row in function.lines]) for function in session.profile.functions])

    main()
    """,
        ),
    )
    assert result.done.stdout.strip() == "('chosen', [6]) ('main', [14, 15, 16])"
    assert result.done.stderr.count("CPU only: no GPU work") == 2


def test_a_window_of_calls_detaches_and_saves(tmp_path, recorder):
    result = python(
        tmp_path,
        write(
            tmp_path,
            """
    import os, sys, syncprof

    @syncprof(skip=3, steps=4, output="p.json")
    def step(seen):
        seen.append(os.path.exists("p.json"))  # body

    seen = []
    for _ in range(10):
        step(seen)
    tools = [sys.monitoring.get_tool(n) for n in range(6)] if hasattr(sys, "monitoring") else []
    print(seen.index(True), sys.gettrace(), "syncprof" in tools)
    """,
        ),
    )
    assert result.done.stdout.split() == ["7", "None", "False"]
    assert (result.line("# body")["hits"], result.profile["step_count"]) == (4, 4)


def test_a_window_that_opens_inside_a_call(tmp_path, recorder):
    source = """
    import time, syncprof

    @syncprof(skip=2, steps=4, output="p.json")
    def step():
        syncprof.step()
        return 1  # quick

    for _ in range(9):
        step()
        time.sleep(0.05)
    """
    result = python(tmp_path, write(tmp_path, source))
    assert result.line("# quick")["hits"] == 4
    assert result.line("# quick")["wall_s"] < result.profile["wall_s"] - 3 * 0.05


def test_set_up_helpers_do_not_use_up_the_window(tmp_path, recorder):
    result = run(
        tmp_path,
        """
    import syncprof, time

    def build():
        time.sleep(0.001)

    for _ in range(20):
        build()
    for _ in range(20):
        time.sleep(0.001)  # body
        syncprof.step()
    """,
        "--skip",
        "2",
        "--steps",
        "5",
    )
    assert (result.line("# body")["hits"], result.profile["step_source"]) == (
        5,
        "explicit",
    )
    assert [function["name"] for function in result.profile["functions"]] == [
        "<module>"
    ]


def test_cores_tell_work_from_sleep(tmp_path, recorder):
    source = """
    import time
    time.sleep(0.1)
    began = time.process_time()
    sum(range(10_000_000))
    print(time.process_time() - began)
    first = 1
    second = 2
    """
    result = run(tmp_path, source)
    assert result.line("sleep")["cores"] < 0.2
    work = result.line("sum")
    assert work["cores"] * work["wall_s"] == pytest.approx(
        float(result.done.stdout), rel=0.2
    )
    assert {row["cores"] for _, row in result.lines if row["wall_s"] < 1e-3} == {None}


def test_other_tools_work_beside_it_or_it_says_so(tmp_path, recorder):
    program = write(
        tmp_path,
        """
    import syncprof

    @syncprof(output="p.json")
    def work():
        return sum(range(10))  # body

    work()
    """,
    )
    result = python(tmp_path, "-m", "cProfile", "-o", "stats", program)
    assert result.line("# body")["hits"] == 1
    result = python(tmp_path, "-m", "coverage", "run", program)
    assert (
        "100%"
        in python(
            tmp_path, "-m", "coverage", "report", "--include", program
        ).done.stdout
    )
    if recorder == "c" or sys.version_info >= (3, 12):
        assert result.line("# body")["hits"] == 1
    else:
        assert "tracer-conflict" in result.codes
    debugged = write(
        tmp_path,
        program.read_text()
        + "import pdb, io\npdb.Pdb(stdin=io.StringIO('c'), stdout=io.StringIO(), nosigint=True).set_trace()\nwork()\n",
    )
    result = python(tmp_path, debugged)
    if sys.version_info >= (3, 12):
        assert result.line("# body")["hits"] == 2
        assert not result.codes
    else:
        assert result.line("# body")["hits"] == 1
        assert result.codes == {"tracer-conflict"}


def test_each_function_is_classified_once(tmp_path, recorder):
    """Doing it at every call gives the same figures, and takes many times as long."""
    source = """
    import json, syncprof
    from syncprof.runtime.tracing.selection import Selection

    seen, classify = [], Selection.classify
    Selection.classify = lambda self, code, frame: seen.append(code.co_name) or classify(self, code, frame)

    def numbers():
        yield 1

    @syncprof(quiet=True)
    def chosen():
        return json.dumps(list(numbers()))

    chosen()
    seen.clear()
    for _ in range(50):
        chosen()
    print([name for name in seen if name in ("chosen", "numbers", "dumps")])
    """
    assert python(tmp_path, write(tmp_path, source)).done.stdout == "[]\n"
