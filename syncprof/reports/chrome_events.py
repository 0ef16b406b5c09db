"""Writes the events of a Chrome trace: named tracks, the slices on them, and arrows
between them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

HOST = 1000  # a process id above every device's


class Track(NamedTuple):
    process: int  # HOST, or a device
    number: int


class Point(NamedTuple):
    track: Track
    time: int


class EventWriter:
    def __init__(self, origin: int) -> None:
        self.events: list[dict[str, Any]] = []
        self._origin = origin
        self._tracks: set[Track] = set()
        self._threads: dict[int, int] = {}

    def _microseconds(self, time: int) -> float:
        return (time - self._origin) / 1000

    def _describe(self, track: Track, what: str, /, **args: object) -> None:
        self.events.append(
            {
                "ph": "M",
                "ts": 0,
                "pid": track.process,
                "tid": track.number,
                "name": what,
                "args": args,
            }
        )

    def track(self, process: int, number: int, name: str) -> Track:
        """Return a track, and name it if it is new."""
        track = Track(process, number)
        if track in self._tracks:
            return track
        if all(process != known.process for known in self._tracks):
            label = "CPU" if process == HOST else f"GPU {process}"
            position = 0 if process == HOST else process % HOST + 1
            self._describe(track, "process_name", name=label)
            self._describe(track, "process_labels", labels=label)
            self._describe(track, "process_sort_index", sort_index=position)
        self._tracks.add(track)
        self._describe(track, "thread_name", name=name)
        return track

    def thread_track(self, thread: int) -> Track:
        number = self._threads.setdefault(thread, len(self._threads) + 1)
        return self.track(HOST, number, f"thread {number}")

    def slice(
        self, category: str, name: str, track: Track, start: int, end: int, **args: Any
    ) -> None:
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": track.process,
                "tid": track.number,
                "ts": self._microseconds(start),
                "dur": (end - start) / 1000,
                "args": args,
            }
        )

    def arrow(self, category: str, number: int, source: Point, target: Point) -> None:
        def end_at(point: Point) -> dict[str, Any]:
            return {
                "id": number,
                "pid": point.track.process,
                "tid": point.track.number,
                "ts": self._microseconds(point.time),
                "cat": category,
                "name": category,
            }

        self.events.append({"ph": "s", **end_at(source)})
        self.events.append({"ph": "f", **end_at(target), "bp": "e"})
