"""Seeded loops, and a small machine that runs them. It shares no code with syncprof.

A line's true cost is found by experiment: run the loop again with that line shorter.
Times are microseconds.
"""

import random
from collections import defaultdict
from typing import NamedTuple

from made_up import Trace

STEPS = 30
CALL = 5  # that each CUDA call takes
LATENCY = 8  # from a launch to its kernel, on an idle stream
STREAMS = 7, 13
WEIGHTS = {
    "cpu": 4,
    "kernel": 6,
    "record": 2,
    "stream waits": 2,
    "event sync": 1,
    "stream sync": 1,
    "device sync": 0.5,
}


class Line(NamedTuple):
    number: int
    kind: str
    length: float
    stream: int


def loop_of(seed):
    generator = random.Random(seed)
    streams = STREAMS[: generator.choice([1, 2])]
    count = generator.randint(3, 9)
    kinds = generator.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
    return [
        Line(number, kind, generator.uniform(200, 9000), generator.choice(streams))
        for number, kind in enumerate(["kernel", *kinds], 2)
    ]


class Machine:
    def __init__(self):
        self.trace = Trace()
        self.now = 0.0
        self.free_at = defaultdict(float)  # by stream
        self.event_done_at = 0.0
        self.event = {}

    def _call(self, name, until=0.0):
        end = max(self.now + CALL, until + 2)
        self.trace.call(name, self.now, end)
        return end

    def _sync_record(self, name, end, stream, **more):
        ids = {"correlation": self.trace.correlation, "device": 0, "stream": stream}
        self.trace.add("cuda_sync", name, self.now, end, 0, stream, **ids, **more)

    def _launch(self, stream, length):
        end = self._call("cudaLaunchKernel")
        start = max(self.now + LATENCY, self.free_at[stream] + 1)
        self.free_at[stream] = start + length
        self.trace.work(start, start + length, stream)
        return end

    def _record(self, stream):
        end = self._call("cudaEventRecord")
        self.event_done_at = self.free_at[stream]
        self.event = {
            "wait_on_stream": stream,
            "wait_on_cuda_event_record_corr_id": self.trace.correlation,
        }
        return end

    def _execute(self, kind, length, stream):
        """Return when the CPU is done with a line."""
        if kind == "kernel":
            return self._launch(stream, length)
        if kind == "record":
            return self._record(stream)
        if kind == "cpu":
            return self.now + length
        if kind == "stream sync":
            end = self._call("cudaStreamSynchronize", self.free_at[stream])
            self._sync_record("Stream Sync", end, stream)
            return end
        if kind == "device sync":
            return self._call("cudaDeviceSynchronize", max(self.free_at.values()))
        if not self.event:
            return self.now + CALL
        if kind == "event sync":
            end = self._call("cudaEventSynchronize", self.event_done_at)
            self._sync_record("Event Sync", end, -1, **self.event)
            return end
        end = self._call("cudaStreamWaitEvent")
        self.free_at[stream] = max(self.free_at[stream], self.event_done_at)
        self._sync_record("Stream Wait Event", end, stream, **self.event)
        return end

    def run(self, lines, steps):
        """Return when all the work is done."""
        for step in range(steps):
            step_start = self.now
            for number, kind, length, stream in lines:
                start = self.now
                self.now += 1
                self.now = self._execute(kind, length, stream) + 1
                self.trace.line(number, start, self.now)
            name = f"ProfilerStep#{step}"
            self.trace.add("user_annotation", name, step_start, self.now)
        return max(self.now, *self.free_at.values())


def trace_of(lines):
    machine = Machine()
    machine.run(lines, STEPS)
    return machine.trace


def step_time(lines):
    return Machine().run(lines, STEPS) / STEPS


def gain(lines, number, fraction):
    """Return what a step gains if a line is shorter by this fraction."""
    shorter = [
        line._replace(length=line.length * (1 - fraction))
        if line.number == number
        else line
        for line in lines
    ]
    return step_time(lines) - step_time(shorter)
