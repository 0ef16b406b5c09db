"""Numbers the nn.Modules that are called, by their names in the outermost one. It adds no hook to any."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from syncprof.ipc.messages import ModuleName, Send
from syncprof.runtime.heap import instances_of

MAX_MODULES = 50_000


class _Number(int):
    """Its entry goes when its module does."""

    reference: object


class Modules:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.numbers: dict[int, int] = {}  # by id(); the recorder looks here first
        self._by_name: dict[tuple[str, str, str], int] = {}
        self._names: list[tuple[str, str, str]] = [("", "", "")]  # root, name, type
        self._roots: dict[str, weakref.ref[Any]] = {}

    def _root_name(self, root: Any) -> str:
        """A loss that is made anew in each step is one root. A teacher and its student are two."""
        name = type(root).__name__
        count = 1
        while (
            holder := self._roots.get(name, lambda: None)()
        ) is not None and holder is not root:
            count += 1
            name = f"{type(root).__name__}#{count}"
        self._roots[name] = weakref.ref(root)
        return name

    def _add(self, module: Any, root: str, name: str) -> None:
        full_name = (root, name, type(module).__name__)
        known = self.numbers.get(id(module))
        number = self._by_name.get(full_name) or known or len(self._names) % MAX_MODULES
        if number and full_name not in self._by_name:
            # One that was called by itself at first keeps its number, and gets its place in the tree.
            self._by_name.pop(self._names[number] if known else full_name, None)
            self._by_name[full_name] = int(number)
            self._names[number : number + 1] = [full_name]
            self._send(ModuleName(int(number), *full_name))
        entry = _Number(number)
        self.numbers[id(module)] = entry
        entry.reference = weakref.ref(module, partial(self.numbers.pop, id(module)))

    def number_at(self, address: int, kind: object, callers: list[Any]) -> int:
        """Dynamo names a module by its id. A model that only compiled code calls is looked for on the heap, once."""
        if address not in self.numbers:
            module = next(
                (found for found in instances_of(kind) if id(found) == address),
                None,
            )
            if module is not None:
                self.add(module, callers)
        return int(self.numbers.get(address, 0))

    def add(self, module: Any, callers: list[Any]) -> list[Any]:
        """`callers` are the modules whose calls are under way, innermost first. Returns those that were added."""
        for caller in callers:
            if id(caller) not in self.numbers:
                self.add(caller, [])
        if id(module) in self.numbers:
            return [module]
        if callers:  # it is in no tree, or joined one late
            root, outer, _ = self._names[self.numbers[id(callers[0])]]
            own = next(
                (name for name, child in callers[0].named_modules() if child is module),
                None,
            )
            prefix = ".".join(
                filter(None, (outer, own or f"<{type(module).__name__}>"))
            )
        else:
            root = self._root_name(module)
            prefix = ""
        named = list(module.named_modules(prefix=prefix))
        for name, member in named:
            self._add(member, root, name)
        return [member for _, member in named]
