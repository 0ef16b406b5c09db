"""Made-up traces and profiles. Times are microseconds."""

import json
import sqlite3

from syncprof.importers import import_traces
from syncprof.profile import Function, Line, Profile, Share, Sync

KERNEL_ADVICE = {
    "tf32",
    "autocast",
    "attention",
    "channels-last",
    "fuse",
    "fused-optimizer",
}


class Trace:
    """Builds what torch.profiler would write, a line of a pretend program at a time."""

    def __init__(self):
        self.events = []
        self.correlation = 0

    def add(self, category, name, start, end, pid=1, tid=1, **args):
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": pid,
                "tid": tid,
                "ts": start,
                "dur": end - start,
                "args": args,
            }
        )

    def line(self, number, start, end, tid=1):
        self.add("user_annotation", f"train.py:{number} in step:1", start, end, tid=tid)

    def call(self, name, start, end, tid=1):
        self.correlation += 1
        self.add(
            "cuda_runtime", name, start, end, tid=tid, correlation=self.correlation
        )

    def work(self, start, end, stream=7, name="kernel", category="kernel", device=0):
        self.add(
            category,
            name,
            start,
            end,
            device,
            stream,
            correlation=self.correlation,
            device=device,
            stream=stream,
        )

    def launch(self, line, at, start, end, call_length=5, **where):
        self.line(line, at - 1, at + call_length + 1)
        self.call("cudaLaunchKernel", at, at + call_length)
        self.work(start, end, **where)

    def sync(self, line, start, end, stream=None, name="cudaStreamSynchronize"):
        self.line(line, start - 1, end + 1)
        self.call(name, start, end)
        if stream:
            self.add(
                "cuda_sync",
                "Stream Sync",
                start,
                end,
                0,
                stream,
                correlation=self.correlation,
                device=0,
                stream=stream,
            )

    def text(self, **header):
        return json.dumps(
            {
                "schemaVersion": 1,
                **header,
                "traceEvents": self.events,
                "traceName": "t",
            },
            indent=1,
        )

    def profile(self, folder):
        path = folder / "trace.json"
        path.write_text(self.text())
        return import_traces([str(path)])[0]


def hotspot():
    trace = Trace()
    trace.launch(2, 10, 20, 10_020)
    trace.sync(3, 100, 10_029)
    return trace


LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
WORK = {
    "kernel": {},
    "upload": {"name": "Memcpy HtoD (Pinned -> Device)", "category": "gpu_memcpy"},
}


def steps_of(actions, count=12, slow=()):
    """Make the trace of a host that runs ahead of one stream.

    `actions` are (line, kind, µs), and are done in each step. Any other kind is a
    kernel's name.
    """
    trace = Trace()
    now = 100
    free_at = 0
    for step in range(count):
        began = now
        extra = [(9, "host", 50_000)] if step in slow else []
        for line, kind, length in [*actions, *extra]:
            called = now + 3
            if kind in ("host", "loader"):
                now = called + length
                if kind == "loader":
                    trace.add("user_annotation", LOADER, called, now)
                trace.line(line, called, now)
            elif kind == "sync":
                now = max(free_at + 9, called + 2)
                trace.sync(line, called, now)
            else:
                now = called + 6
                start = max(now, free_at + 1)
                free_at = start + length
                trace.launch(
                    line, called, start, free_at, **WORK.get(kind, {"name": kind})
                )
        now += 2
        trace.add("user_annotation", f"ProfilerStep#{step}", began, now)
    return trace


def by_line(profile, figure):
    """In microseconds."""
    return {
        line.line: round(getattr(line, figure) * 1e6) for _, line in profile.all_lines()
    }


def profile_of(rows, steps=10, waits=(), file="/work/train.py", **fields):
    """`rows` are (text, adjusted seconds); `waits` are (line, seconds, the line waited
    for).
    """
    lines = [
        Line(n, steps, seconds, seconds, 0.0, 0.0, 0.0, self_adjusted_s=seconds)
        for n, (_, seconds) in enumerate(rows, 2)
    ]
    source = "def step():\n" + "".join(f"    {text}\n" for text, _ in rows)
    syncs = [
        Sync(
            file,
            n,
            "read",
            steps,
            seconds,
            waited_on=[Share(file, cause, seconds)],
            per_step=1.0,
        )
        for n, seconds, cause in waits
    ]
    total = sum(seconds for _, seconds in rows)
    return Profile(
        gpu_mode="kernels", verdict="gpu-bound", wall_s=total, blocked_s=0.0, step_count=steps, step_s=total / steps,
        functions=[Function(file, "step", 1, steps, lines, source=source)], syncs=syncs, **fields,
    )  # fmt: skip


def check_account(profile):
    """What holds for every profile with a loop."""
    span = profile.loop.unprofiled_s
    budget = profile.budget
    slack = 1e-6 + profile.loop.seconds * 1e-3
    assert abs(sum(budget.values()) - span) <= slack
    assert min(budget.values()) >= 0
    assert abs(profile.evidence.span_s - span) <= slack
    lines = [line for _, line in profile.all_lines()]
    assert all(
        0 <= (line.loop_s or 0) <= profile.loop.seconds + slack for line in lines
    )
    costs = sum(line.critical_s for line in lines)
    assert abs(costs + profile.loop.outside_s - span) <= slack
    idle = span - budget["compute"]
    for sync in profile.syncs:
        assert (sync.loop_saving_s or 0) <= idle + slack
    for item in profile.advice:
        assert 0 <= item.least_s <= item.most_s <= span + slack
        assert item.code in KERNEL_ADVICE or item.most_s <= idle + slack, item


def nsight(path, without=()):
    tables = {
        "StringIds(id, value)": [(1, "cudaLaunchKernel_v7000"), (2, "cudaDeviceSynchronize_v3020"), (3, "gemm"), (4, "cudaGraphLaunch_v10000")],
        "CUPTI_ACTIVITY_KIND_RUNTIME(start, end, globalTid, correlationId, nameId)": [
            (10_000, 15_000, 5 << 24 | 5, 1, 1), (100_000, 10_029_000, 5 << 24 | 5, 2, 2), (11_000_000, 11_005_000, 6 << 24 | 6, 1, 4),
        ],
        "CUPTI_ACTIVITY_KIND_KERNEL(start, end, deviceId, streamId, correlationId, globalPid, demangledName)": [(20_000, 10_020_000, 0, 7, 1, 5 << 24, 3)],
        "CUPTI_ACTIVITY_KIND_GRAPH_TRACE(start, end, deviceId, streamId, correlationId, globalPid)": [(11_010_000, 12_010_000, 0, 7, 1, 6 << 24)],
        "NVTX_EVENTS(start, end, eventType, text, textId, globalTid)": [
            (9000, 16_000, 60, "train.py:2 in step:1", None, 5 << 24 | 5), (99_000, 10_030_000, 60, "train.py:3 in step:1", None, 5 << 24 | 5),
        ],
    }  # fmt: skip
    connection = sqlite3.connect(path)
    for table, rows in tables.items():
        if not table.startswith(without):
            connection.execute(f"CREATE TABLE {table}")
            connection.executemany(
                f"INSERT INTO {table.split('(')[0]} VALUES ({','.join('?' * len(rows[0]))})",
                rows,
            )
    connection.commit()
    connection.close()
    return path.read_bytes()
