"""Numbers the nn.Modules that are called, by their names in the outermost one.

It adds no hook to any.
"""

from __future__ import annotations

import itertools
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
        """Name an outermost module.

        A loss that is made anew in each step is one root. A teacher and its student are
        two.
        """
        name = type(root).__name__
        for count in itertools.count(2):
            holder = self._roots[name]() if name in self._roots else None
            if holder is None or holder is root:
                break
            name = f"{type(root).__name__}#{count}"
        self._roots[name] = weakref.ref(root)
        return name

    def _number_for(self, full_name: tuple[str, str, str], known: int | None) -> int:
        """Return 0 once there are too many."""
        if full_name in self._by_name:
            return self._by_name[full_name]
        if known:
            # One that was called by itself at first keeps its number, and gets its
            # place in the tree.
            number = int(known)
            self._by_name.pop(self._names[number], None)
            self._names[number] = full_name
        elif len(self._names) < MAX_MODULES:
            number = len(self._names)
            self._names.append(full_name)
        else:
            return 0
        self._by_name[full_name] = number
        self._send(ModuleName(number, *full_name))
        return number

    def _add(self, module: Any, root: str, name: str) -> None:
        full_name = (root, name, type(module).__name__)
        entry = _Number(self._number_for(full_name, self.numbers.get(id(module))))
        self.numbers[id(module)] = entry
        entry.reference = weakref.ref(module, partial(self.numbers.pop, id(module)))

    def number_at(self, address: int, kind: object, callers: list[Any]) -> int:
        """Return the number of the module at an address.

        Dynamo names a module by its id. A model that only compiled code calls is looked
        for on the heap, once.
        """
        if address not in self.numbers:
            module = next(
                (found for found in instances_of(kind) if id(found) == address),
                None,
            )
            if module is not None:
                self.add(module, callers)
        return int(self.numbers.get(address, 0))

    def add(self, module: Any, callers: list[Any]) -> list[Any]:
        """Number a module and its members, and return them.

        `callers` are the modules whose calls are under way, innermost first.
        """
        for caller in callers:
            if id(caller) not in self.numbers:
                self.add(caller, [])
        if id(module) in self.numbers:
            return [module]
        if callers:  # it is in no tree, or joined one late
            root, outer, _ = self._names[self.numbers[id(callers[0])]]
            children = callers[0].named_modules()
            own = next((name for name, child in children if child is module), "")
            own = own or f"<{type(module).__name__}>"
            prefix = f"{outer}.{own}" if outer else own
        else:
            root = self._root_name(module)
            prefix = ""
        named = list(module.named_modules(prefix=prefix))
        for name, member in named:
            self._add(member, root, name)
        return [member for _, member in named]
