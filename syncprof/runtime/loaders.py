"""Tells the collector which DataLoaders the program uses, and how long it waits for
each.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from syncprof.ipc.messages import LoaderUsed, Send
from syncprof.runtime import torch_internals
from syncprof.runtime.tracing.weak import ByIdentity
from syncprof.unpatched import get_ident, monotonic_ns

MAX_LOADERS = 1000
RESEND_GROWTH = 1.25  # of the wait since it was last sent
NO_PLACE = "", 0


@dataclass
class _Use:
    """The loaders that one line makes with the same settings."""

    loader: LoaderUsed
    waited_ns: int = 0
    sent_ns: int = 0
    epochs: int = 0


class Loaders:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._places: ByIdentity[tuple[str, int]] = ByIdentity()
        self._uses: dict[LoaderUsed, _Use] = {}
        self._iterators: ByIdentity[_Use] = ByIdentity()
        self._by_dataset: dict[tuple[int, int], _Use] = {}  # its id and the workers
        self._waits: dict[int, tuple[_Use, int]] = {}  # by thread, with their start

    def note_new(self, loader: Any, place: tuple[str, int]) -> None:
        self._places.set(loader, place)

    def _use_of(self, loader: LoaderUsed) -> _Use:
        if loader in self._uses:
            return self._uses[loader]
        use = _Use(loader)
        if len(self._uses) < MAX_LOADERS:
            self._uses[loader] = use
            self._send(loader)
        return use

    def begin_epoch(self, loader: Any) -> None:
        has_cuda = torch_internals.torch().backends.cuda.is_built()
        pin_memory = bool(loader.pin_memory) and has_cuda
        place = self._places.get(loader) or NO_PLACE
        use = self._use_of(LoaderUsed(int(loader.num_workers), pin_memory, *place))
        use.epochs += 1
        if len(self._by_dataset) > MAX_LOADERS:
            self._by_dataset.clear()
        self._by_dataset[
            id(getattr(loader, "dataset", None)), use.loader.num_workers
        ] = use
        self._waits[get_ident()] = use, monotonic_ns()

    def _use_of_new_iterator(self, iterator: Any) -> _Use:
        """An iterator does not know its loader, and may be older than the recording."""
        num_workers = int(getattr(iterator, "_num_workers", 0))
        dataset = getattr(iterator, "_dataset", None)
        known = self._by_dataset.get((id(dataset), num_workers))
        if known:
            return known
        pin_memory = bool(getattr(iterator, "_pin_memory", False))
        return self._use_of(LoaderUsed(num_workers, pin_memory, *NO_PLACE))

    def begin_batch(self, iterator: Any) -> None:
        use = self._iterators.get(iterator)
        if use is None:
            use = self._use_of_new_iterator(iterator)
            self._iterators.set(iterator, use)
        self._waits[get_ident()] = use, monotonic_ns()

    def end_wait(self) -> None:
        wait = self._waits.pop(get_ident(), None)
        if wait is None:
            return
        use, start = wait
        use.waited_ns += monotonic_ns() - start
        if use.waited_ns > RESEND_GROWTH * use.sent_ns and use.loader in self._uses:
            use.sent_ns = use.waited_ns
            self._send(use.loader._replace(waited_ns=use.waited_ns, epochs=use.epochs))
