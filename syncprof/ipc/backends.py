"""The ways of recording a GPU: what each can do, and which takes over when it cannot."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Records(Enum):
    """How a backend's records reach the collector."""

    RING = auto()  # rows, written by a thread of the C extension
    WINDOWS = auto()  # the same rows, in one message for each window
    MARKERS = auto()  # CUDA events


class Backend(NamedTuple):
    name: str
    mode: str  # the profile's `gpu_mode`
    records: Records
    uses_cupti: bool  # it sees each kernel, and cannot run beside another CUPTI user
    fallback: str | None


CUPTI = Backend("cupti", "kernels", Records.RING, uses_cupti=True, fallback="kineto")
KINETO = Backend(
    "kineto", "kernels", Records.WINDOWS, uses_cupti=True, fallback="events"
)
EVENTS = Backend("events", "events", Records.MARKERS, uses_cupti=False, fallback=None)
SYNC = Backend("sync", "sync", Records.MARKERS, uses_cupti=False, fallback=None)
BACKENDS = {backend.name: backend for backend in (CUPTI, KINETO, EVENTS, SYNC)}


def with_fallbacks(backend: Backend) -> list[Backend]:
    """Return the backend and those that take over from it, in order."""
    if backend.fallback is None:
        return [backend]
    return [backend, *with_fallbacks(BACKENDS[backend.fallback])]
