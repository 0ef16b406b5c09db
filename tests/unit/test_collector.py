"""The collector, on a made-up program's records and a clock that the test holds."""

import random
from typing import get_args

import numpy as np
import pytest

from syncprof.collector.ingest import collector as collector_module
from syncprof.collector.ingest.chunk import Chunk
from syncprof.collector.ingest.collector import Collector, ResultRequest
from syncprof.ipc import layout, messages
from syncprof.model import steps
from syncprof.model.stacks import Scope
from syncprof.options import Options
from syncprof.runtime.session import Session
from syncprof.runtime.tracing.selection import Wanted

US = 1000
MS = 1_000_000
THREAD = 77
NAMES = ["unnamed", "cudaLaunchKernel", "cudaStreamSynchronize", "gemm"]
SOURCE = "def step():\n    y = a @ b\n    work()\n    y.item()\n"


class Program:
    """Writes what the recorder and the CUPTI reader would for SOURCE. Node N is its
    line N + 1.
    """

    def __init__(self, **options):
        self.collector = Collector()
        self.now = 10**12
        self.tracing_ns = {}  # for each hit of a node
        self.free_at = 0
        self.correlation = 0
        self.nodes = np.zeros((5, layout.NODE_WORDS), np.int64)
        self.nodes[1:, layout.CODE] = 1
        self.nodes[1:, layout.LINE] = [2, 3, 4, layout.CALLS]
        self.rows = {"lines": [], "steps": [], "device": []}
        self.names = "".join(f"{name}\0" for name in NAMES[1:]).encode()
        session = Session(Options.checked(**options), wanted=Wanted(everything=True))
        self.messages = [
            messages.SessionOpened(1, session.settings()),
            messages.SourceText("/job/train.py", SOURCE),
            messages.CodeSeen(1, Scope("/job/train.py", "step", 1), None, None),
            messages.PythonThreads([THREAD]),
            messages.SessionResumed(1, self.now, self.nodes.tobytes(), first_step=0),
            messages.CudaStarted(self.now),
            messages.SegmentBegan(self.now, "cupti", was_busy=False),
        ]

    def _line(self, node, length):
        self.rows["lines"].append(
            (self.now, THREAD << 32 | node, self.tracing_ns.get(node, 0))
        )
        self.nodes[node, [layout.HITS, layout.WALL]] += 1, length
        self.now += length

    def _call(self, name, end):
        self.correlation += 1
        self.rows["device"].append(
            (
                layout.CALL_ROW,
                self.now + US,
                end,
                self.correlation % 2**32,
                THREAD,
                NAMES.index(name),
                0,
                0,
            )
        )

    def step(self, kernel=10 * MS, host=2 * MS, has_record=True):
        began = self.now
        self._call("cudaLaunchKernel", began + 6 * US)
        self.free_at = began + 10 * US + kernel
        if has_record:
            self.rows["device"].append(
                (
                    layout.WORK_ROW,
                    began + 10 * US,
                    self.free_at,
                    self.correlation % 2**32,
                    0,
                    7,
                    3,
                    0,
                )
            )
        self._line(1, 10 * US)
        self._line(2, host)
        end = max(self.free_at, self.now + US) + 9 * US
        self._call("cudaStreamSynchronize", end)
        self._line(3, end + US - self.now)
        self.nodes[4, layout.HITS] += 1
        self.rows["steps"].append(
            (steps.OPTIMIZER << 32 | 1, began, self.now, self.now - began, 0)
        )

    def send(self, dropped=0, overflowed=()):
        self.rows["device"].append(
            (layout.COMPLETE_ROW, self.now, 0, 0, dropped, 0, 0, 0)
        )
        positions = np.array([[THREAD, 0, self.now, self.now, 0, 0, 0, 0]], np.int64)
        rings = {
            name: np.array(rows, np.int64).tobytes() for name, rows in self.rows.items()
        }
        chunk = Chunk(
            self.now,
            self.messages,
            self.nodes.copy(),
            positions,
            names=self.names,
            overflowed=frozenset(overflowed),
            **rings,
        )
        self.collector.take(chunk)
        self.messages = []
        self.names = b""
        self.rows = {name: [] for name in self.rows}

    def profile(self, cut_short="", **how):
        self.send(**how)
        return self.collector.result(ResultRequest(1, cut_short=cut_short)).profile


def lines(profile, figure):
    return [getattr(line, figure) for _, line in profile.all_lines()]


def codes(profile):
    return {notice.code for notice in profile.warnings}


def test_a_wait_goes_back_to_the_launch():
    program = Program()
    for _ in range(20):
        program.step()
    profile = program.profile()
    assert lines(profile, "gpu_s") == pytest.approx([0.2, 0, 0])
    assert lines(profile, "adjusted_s") == pytest.approx([0.16, 0.04, 0], abs=0.001)
    assert (
        profile.step_count,
        profile.verdict,
        profile.gpu_coverage,
        codes(profile),
    ) == (20, "gpu-bound", 1, set())


@pytest.mark.parametrize("seed", range(4))
def test_chunks_and_snapshots_change_nothing_and_records_are_let_go(seed, monkeypatch):
    def run(share_sent):
        lengths = random.Random(seed)
        cuts = random.Random(seed)
        program = Program()
        program.correlation = 2**32 - 500
        for _ in range(600):
            program.step(lengths.randrange(MS, 9 * MS), lengths.randrange(MS, 9 * MS))
            if cuts.random() < share_sent:
                if cuts.random() < 0.1:
                    program.profile()
                else:
                    program.send()
        return program.profile(), len(program.collector.segments)

    whole, rows = run(0)
    monkeypatch.setattr(collector_module, "SETTLED_ROWS", 600)
    pieced, kept = run(0.2)
    assert kept < rows / 2
    assert pieced.step_count == 600
    assert not codes(pieced)
    for figure in ("hits", "wall_s", "gpu_s", "blocked_s", "caused_s", "adjusted_s"):
        assert lines(pieced, figure) == pytest.approx(lines(whole, figure), abs=1e-4), (
            figure
        )


def test_a_recording_that_is_cut_short_says_so():
    program = Program()
    program.step()
    assert codes(program.profile(cut_short="the program was killed")) == {"incomplete"}


def test_launches_without_records_are_reported():
    program = Program()
    for number in range(40):
        program.step(has_record=number % 4)
    assert codes(program.profile(dropped=10)) == {"kernels-lost", "records-dropped"}


def test_a_full_ring_leaves_exact_host_times_and_scaled_gpu_times():
    program = Program()
    for number in range(60):
        program.step()
        if number == 29:
            program.send()
        if number == 39:
            program.rows["device"].clear()
            program.send(overflowed=["device"])
    profile = program.profile()
    assert "records-dropped" in codes(profile)
    assert profile.gpu_coverage == pytest.approx(5 / 6, abs=0.02)
    assert lines(profile, "hits") == [60] * 3
    assert lines(profile, "gpu_s")[0] == pytest.approx(0.6, rel=0.02)


def test_paths_past_the_limit_are_reported():
    program = Program()
    program.step()
    program.nodes[1, layout.PARENT] = layout.NO_PATH
    assert codes(program.profile()) == {"too-many-paths"}


def marker(number, thread, node, since, before, reached, previous_reached):
    return messages.EventMarker(
        elapsed_ms=(reached - previous_reached) / MS,
        number=number,
        device=0,
        lane=7,
        since=since,
        before=before,
        after=before + 2 * US,
        thread=thread,
        node=node,
        blamed=node,
        tag="" if number else "anchor",
        caller=-1,
        is_main=True,
        awaits=None,
        sync=None,
        allocations=0,
    )


@pytest.mark.parametrize(
    ("second_begins", "expected"), [(0, {"stream-shared"}), (150 * US, set())]
)
def test_threads_whose_lines_overlap_on_a_stream_are_reported(second_begins, expected):
    program = Program(gpu="events")
    start = program.now
    work_ends = start + 10 * MS
    markers = [
        marker(0, THREAD, 0, start, start, reached=start, previous_reached=start),
        marker(1, THREAD, 1, start, start + 100 * US, work_ends, start),
        marker(
            2,
            THREAD + 1,
            1,
            start + second_begins,
            start + 200 * US,
            work_ends,
            work_ends,
        ),
    ]
    program.step(has_record=False)
    program.rows["device"].clear()
    program.messages[-1] = program.messages[-1]._replace(backend="events")
    program.messages.append(messages.EventMarkers(markers, program.now))
    assert codes(program.profile()) == expected


def test_every_message_has_a_handler():
    for_server = {messages.Question, messages.Goodbye, messages.SaveRecording}
    assert set(Collector().handlers) == set(get_args(messages.Message)) - for_server
