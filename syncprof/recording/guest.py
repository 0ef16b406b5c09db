"""What a process tells the collector of its job, beside its records. Words of the header outlast a kill."""

from __future__ import annotations

from time import monotonic_ns

from syncprof.stream import layout


class Guest:
    def __init__(self, header: memoryview) -> None:
        self._header = header
        self._batch: tuple[int, int] | None = None  # since when it is being loaded, and its size

    @property
    def is_analysed(self) -> bool:
        return bool(self._header[layout.NEEDS_ANALYSIS])

    @property
    def is_loader_worker(self) -> bool:
        return bool(self._header[layout.IS_LOADER_WORKER])

    def ask_for_analysis(self) -> None:
        self._header[layout.NEEDS_ANALYSIS] = 1

    def is_dismissed(self, now: int) -> bool:
        """Asking also shows that the process is alive, and that it has heard."""
        header = self._header
        header[layout.TICKED_AT] = now
        if header[layout.DISMISSED]:
            header[layout.DISMISSED] = layout.IS_FINISHING
        return bool(header[layout.DISMISSED])

    def note_stop(self) -> None:
        self._header[layout.HAS_STOPPED] = 1

    def count_steps(self, count: int) -> None:
        self._header[layout.STEPS_SEEN] = count

    def begin_batch(self, size: int) -> None:
        self._header[layout.IS_LOADER_WORKER] = 1
        self._batch = monotonic_ns(), size

    def end_batch(self) -> None:
        if self._batch:
            self._header[layout.LOADING_NS] += monotonic_ns() - self._batch[0]
            self._header[layout.SAMPLES] += self._batch[1]
        self._batch = None
