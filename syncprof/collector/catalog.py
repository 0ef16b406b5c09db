"""What the numbers in the records stand for: code, its text, modules, sites, and the recorder's nodes."""

from __future__ import annotations

import numpy as np

from syncprof.collector.generated import Chain, Generated, Origin
from syncprof.collector.owner_filter import OwnerTree
from syncprof.collector.sites import describe_site
from syncprof.collector.texts import Texts
from syncprof.ipc import layout
from syncprof.model.ownership import RUNTIME, USER, owner_of
from syncprof.model.source import statement_at
from syncprof.model.stacks import Location, Scope, Stacks
from syncprof.model.timeline import NONE, Ints, Site


class Catalog:
    """Each `on_` method takes the message of that name."""

    def __init__(self) -> None:
        self.stacks, self.texts = Stacks(), Texts()
        self.scopes: dict[int, Scope] = {}
        self.inlines: dict[
            int, dict[int, int]
        ] = {}  # code id: those of its lines that count as others
        self.reached_from: dict[Scope, tuple[str, int]] = {}
        self.modules: dict[int, tuple[str, str, str]] = {}
        self.range_names: dict[int, str] = {}
        self.step_names: dict[int, str] = {}
        self.picked: set[int] = set()
        self.sites: list[Site] = []
        self._site_rows: dict[int, int] = {}
        self.wanted: set[Scope] = set()
        self.selected_whole: set[Scope] = set()  # as opposed to a block in it
        self.owners = OwnerTree()
        self.node_owners = np.zeros(1, np.int64)
        self.has_unknown_wrapper = False
        self.generated = Generated()
        self.wrappers: dict[int, str] = {}  # code id: file
        self._compiled_scopes: set[Scope] = set()
        self._forward_stacks: dict[
            tuple[Location, ...], list[int]
        ] = {}  # one for each layer that runs the lines
        self._module_numbers: dict[tuple[str, str], int] = {}
        self._kernel_numbers: dict[object, int] = {}
        self._stacks_of_nodes = np.zeros(1, np.int64)

    def on_source(self, file: str, text: bytes | str) -> None:
        self.texts.add(file, text)

    def on_code(
        self,
        code_id: int,
        fields: tuple,
        to_check: bytes | None,
        reached_from: tuple[str, int] | None,
    ) -> None:
        scope = Scope(*fields)
        scope = self.scopes[code_id] = scope._replace(
            file=self.texts.name_for(scope.file, to_check)
        )
        if reached_from:
            self.reached_from[scope] = reached_from

    def on_inline(self, code_id: int, owner: int, moved: dict[int, int]) -> None:
        self.scopes[code_id], self.inlines[code_id] = self.scopes[owner], moved

    def on_graph(
        self, traces: dict[str, str], modules: dict[str, tuple[int, ...]], caller: int
    ) -> None:
        self.generated.add_graph(traces, modules, caller)

    def on_wrapper(self, file: str, source: str, graph: str, is_backward: bool) -> None:
        self.generated.add_wrapper(file, source, graph, is_backward)

    def on_generated(self, code_id: int, file: str) -> None:
        self.wrappers[code_id] = file

    def on_wanted(self, code_id: int, is_picked: bool, is_whole: bool) -> None:
        self.wanted.add(self.scopes[code_id])
        if is_whole:
            self.selected_whole.add(self.scopes[code_id])
        if is_picked:
            self.picked.add(code_id)

    def on_owner(self, number: int, outer: int, is_gate: bool) -> None:
        self.owners.add(number, outer, is_gate)

    def on_module(self, number: int, root: str, name: str, kind: str) -> None:
        self.modules[number], self._module_numbers[root, name] = (
            (root, name, kind),
            number,
        )

    def on_range(self, number: int, name: str) -> None:
        self.range_names[number] = name

    def on_step_name(self, key: int, name: str) -> None:
        self.step_names[key] = name

    def on_site(
        self,
        number: int,
        callers: list[tuple[str, str]],
        line: int,
        position: tuple | None,
        *rest: object,
    ) -> None:
        instruction, through, to_check = rest
        file = self.texts.name_for(callers[0][0], to_check)  # type: ignore[arg-type]
        self._site_rows[number] = len(self.sites)
        self.sites.append(
            describe_site(
                file,
                self.texts.lines.get(file, []),
                line,
                position,
                str(instruction),
                str(through),
                callers,
            )
        )

    def site_row(self, number: int) -> int:
        return self._site_rows.get(number, NONE)

    def unwanted(self) -> set[Scope]:
        """What was recorded only because nothing had been chosen yet, or only for a gate."""
        return {*self.scopes.values(), *self._compiled_scopes} - self.wanted

    def location(self, code_id: int, line: int) -> Location:
        scope = self.scopes[code_id]
        return Location(
            scope,
            scope.first_line
            if scope.kind == "compiled"
            else self.inlines.get(code_id, {}).get(line, line),
        )

    def add_nodes(self, nodes: Ints) -> None:
        """`nodes` is the recorder's whole table. Those whose code has not been described yet wait."""
        if len(nodes) <= len(self._stacks_of_nodes):
            return
        self.node_owners = nodes[:, layout.OWNER].copy()
        stacks = self._stacks_of_nodes.tolist()
        for parent, code_id, line in nodes[len(stacks) :, : layout.OWNER].tolist():
            if code_id in self.wrappers:
                stacks.append(
                    0
                    if line == layout.CALLS
                    else self._generated_stack(
                        stacks[max(parent, 0)], self.wrappers[code_id], line
                    )
                )
                continue
            if code_id != layout.MODULE_CODE and code_id not in self.scopes:
                break
            level = (
                line if code_id == layout.MODULE_CODE else self.location(code_id, line)
            )
            stacks.append(
                0
                if line == layout.CALLS
                else self.stacks.child(stacks[max(parent, 0)], level)
            )
        self._stacks_of_nodes = np.array(stacks, np.int64)

    def _source_lines(self, chain: Chain, is_wanted: bool) -> tuple[Location, ...]:
        lines = []
        for file, line, function in chain:
            if (owner := owner_of(file)) != RUNTIME and (
                found := self.texts.function_at(
                    name := self.texts.name_for(file, None), line, function
                )
            ):
                scope = Scope(name, *found, "lines", owner != USER)
                lines.append(Location(scope, line))
                self._compiled_scopes.add(scope)
                if is_wanted or scope._replace(is_followed=False) in self.wanted:
                    self.wanted.add(scope)
        return tuple(lines)

    def _modules_of(self, origin: Origin, parent: int) -> list[int]:
        """Layers that are compiled one by one share their code, which names the first one's modules."""
        called = next(
            (at for at in reversed(self.stacks.levels(parent)) if at in self.modules), 0
        )
        if origin.caller in (0, called) or not isinstance(called, int) or not called:
            return list(origin.modules)
        (_, then, _), (root, now, _) = self.modules[origin.caller], self.modules[called]
        inside = (
            self.modules[number][1].removeprefix(then).lstrip(".")
            for number in origin.modules
        )
        numbers = (
            self._module_numbers.get((root, ".".join(filter(None, (now, name)))))
            for name in inside
        )
        return list(filter(None, numbers))

    def _generated_stack(self, parent: int, file: str, line: int) -> int:
        """The modules and source lines that a wrapper's line stands for, under whatever called it."""
        stacks, caller = self.stacks, self.stacks.leaves[parent]
        self.has_unknown_wrapper |= file not in self.generated.lines
        is_wanted = bool(
            caller and caller.scope.kind == "compiled" and caller.scope in self.wanted
        )
        levels: dict[tuple[Location, ...], list[Location | int]] = {
            lines: [*self._modules_of(origin, parent), *lines]
            for origin in self.generated.lines.get(file, {}).get(line, ())
            if (lines := self._source_lines(origin.chain, is_wanted))
        }
        is_backward = file in self.generated.backward_files
        for lines, own in () if is_backward else levels.items():
            known = self._forward_stacks.setdefault(lines, [])
            known += {stacks.under(parent, own)} - set(known)
        if not levels or (len(levels) == 1 and not is_backward):
            return stacks.under(parent, next(iter(levels.values()), ()))
        key = is_backward, *map(tuple, levels.values())
        number = self._kernel_numbers.setdefault(key, -1 - len(self._kernel_numbers))
        if is_backward:
            stacks.backward_of[number] = [
                self._forward_stacks.get(at) or [stacks.under(0, at)] for at in levels
            ]
        else:
            stacks.fused[number] = list(levels.values())
        return stacks.child(parent, number)

    def stacks_of(self, nodes: Ints) -> Ints:
        known = self._stacks_of_nodes
        return known[np.where(nodes < len(known), nodes, 0)]

    def stack_of(self, node: int) -> int:
        return (
            int(self._stacks_of_nodes[node]) if node < len(self._stacks_of_nodes) else 0
        )

    def is_import(self, location: Location) -> bool:
        lines = self.texts.lines.get(location.scope.file, [])
        text = "".join(lines[location.line - 1 : location.line])
        return text.lstrip().startswith(("import ", "from "))

    def statement_of(self, stack: int) -> str:
        leaf = self.stacks.leaves[stack]
        return (
            statement_at(self.texts.lines.get(leaf.scope.file, []), leaf.line)
            if leaf
            else ""
        )
