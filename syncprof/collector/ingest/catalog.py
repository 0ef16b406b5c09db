"""What the numbers in the records stand for: code, its text, modules, sites, and the
recorder's nodes.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from syncprof.collector.ingest.inductor_map import Chain, InductorMap, NodeOrigin
from syncprof.collector.ingest.owner_filter import OwnerTree
from syncprof.collector.ingest.source_texts import SourceTexts
from syncprof.collector.ingest.sync_sites import describe_site
from syncprof.ipc import layout, messages
from syncprof.model.ownership import RUNTIME, USER, owner_of
from syncprof.model.source import statement_at
from syncprof.model.stacks import Level, Location, Scope, Stacks
from syncprof.model.timeline import NONE, Ints, Site


class Catalog:
    def __init__(self) -> None:
        self.stacks = Stacks()
        self.texts = SourceTexts()
        self.inductor = InductorMap()
        self.owners = OwnerTree()

        # By code id.
        self.scopes: dict[int, Scope] = {}
        self.inlines: dict[int, dict[int, int]] = {}  # the lines that count as others
        self.wrappers: dict[int, str] = {}  # the file of Inductor's
        self.picked: set[int] = set()

        self.wanted: set[Scope] = set()
        self.selected_whole: set[Scope] = set()  # as opposed to a block in it
        self.reached_from: dict[Scope, tuple[str, int]] = {}
        self.modules: dict[int, messages.ModuleName] = {}
        self.range_names: dict[int, str] = {}
        self.step_names: dict[int, str] = {}
        self.sites: list[Site] = []
        self.node_owners = np.zeros(1, np.int64)
        self.has_unknown_wrapper = False

        self._site_rows: dict[int, int] = {}
        self._module_numbers: dict[tuple[str, str], int] = {}
        self._stacks_of_nodes = np.zeros(1, np.int64)
        self._compiled_scopes: set[Scope] = set()
        # Compiled source lines have one stack for each layer that runs them.
        self._forward_stacks: dict[tuple[Location, ...], list[int]] = defaultdict(list)
        self._kernel_numbers: dict[object, int] = {}

    # Messages

    def add_code(self, code: messages.CodeSeen) -> None:
        file = self.texts.name_for(code.scope.file, code.check)
        scope = code.scope._replace(file=file)
        self.scopes[code.code_id] = scope
        if code.reached_from:
            self.reached_from[scope] = code.reached_from

    def add_inline_code(self, code: messages.InlineCode) -> None:
        self.scopes[code.code_id] = self.scopes[code.enclosing_id]
        self.inlines[code.code_id] = code.moved_lines

    def add_generated_code(self, code: messages.GeneratedCode) -> None:
        self.wrappers[code.code_id] = code.file

    def select_code(self, selected: messages.CodeSelected) -> None:
        scope = self.scopes[selected.code_id]
        self.wanted.add(scope)
        if selected.is_whole:
            self.selected_whole.add(scope)
        if selected.is_picked:
            self.picked.add(selected.code_id)

    def name_module(self, module: messages.ModuleName) -> None:
        self.modules[module.number] = module
        self._module_numbers[module.root, module.name] = module.number

    def name_range(self, message: messages.RangeName) -> None:
        self.range_names[message.number] = message.name

    def name_step(self, message: messages.StepName) -> None:
        self.step_names[message.key] = message.name

    def add_site(self, site: messages.SyncSite) -> None:
        file = self.texts.name_for(site.callers[0][0], site.check)
        self._site_rows[site.number] = len(self.sites)
        self.sites.append(describe_site(site, file, self.texts.lines.get(file, [])))

    # Questions

    def site_row(self, number: int) -> int:
        return self._site_rows.get(number, NONE)

    def unwanted(self) -> set[Scope]:
        """Return what was recorded only because nothing had been selected yet, or only
        for a gate.
        """
        return {*self.scopes.values(), *self._compiled_scopes} - self.wanted

    def location(self, code_id: int, line: int) -> Location:
        scope = self.scopes[code_id]
        if scope.kind == "compiled":
            return Location(scope, scope.first_line)
        return Location(scope, self.inlines.get(code_id, {}).get(line, line))

    def stacks_of(self, nodes: Ints) -> Ints:
        known = self._stacks_of_nodes
        return known[np.where(nodes < len(known), nodes, 0)]

    def stack_of(self, node: int) -> int:
        known = self._stacks_of_nodes
        return int(known[node]) if node < len(known) else 0

    def is_startup_import(self, location: Location) -> bool:
        lines = self.texts.lines.get(location.scope.file, [])
        text = "".join(lines[location.line - 1 : location.line])
        return text.lstrip().startswith(("import ", "from "))

    def statement_of(self, stack: int) -> str:
        leaf = self.stacks.leaves[stack]
        if not leaf:
            return ""
        return statement_at(self.texts.lines.get(leaf.scope.file, []), leaf.line)

    # Nodes

    def add_nodes(self, nodes: Ints) -> None:
        """Give each new node in the recorder's table its stack."""
        if len(nodes) <= len(self._stacks_of_nodes):
            return
        self.node_owners = nodes[:, layout.OWNER].copy()
        stacks = self._stacks_of_nodes.tolist()
        for parent, code_id, line in nodes[len(stacks) :, : layout.OWNER].tolist():
            is_module = code_id == layout.MODULE_CODE
            if not (is_module or code_id in self.scopes or code_id in self.wrappers):
                break  # its message is still to come
            stacks.append(self._new_stack(stacks[max(parent, 0)], code_id, line))
        self._stacks_of_nodes = np.array(stacks, np.int64)

    def _new_stack(self, parent: int, code_id: int, line: int) -> int:
        if line == layout.CALLS:
            return 0
        if code_id in self.wrappers:
            return self._generated_stack(parent, self.wrappers[code_id], line)
        if code_id == layout.MODULE_CODE:
            return self.stacks.child(parent, line)
        return self.stacks.child(parent, self.location(code_id, line))

    # Compiled code

    def _source_lines(self, chain: Chain, *, is_wanted: bool) -> tuple[Location, ...]:
        locations = []
        for path, line, name in chain:
            owner = owner_of(path)
            if owner == RUNTIME:
                continue
            file = self.texts.name_for(path)
            function = self.texts.function_at(file, line, name)
            if not function:
                continue
            scope = Scope(file, *function, is_followed=owner != USER)
            locations.append(Location(scope, line))
            self._compiled_scopes.add(scope)
            if is_wanted or scope._replace(is_followed=False) in self.wanted:
                self.wanted.add(scope)
        return tuple(locations)

    def _innermost_module(self, stack: int) -> int:
        for level in reversed(self.stacks.levels(stack)):
            if isinstance(level, int) and level in self.modules:
                return level
        return 0

    def _modules_of(self, origin: NodeOrigin, parent: int) -> list[int]:
        """Return the modules around a node, in the layer that is being called.

        Layers that are compiled one by one share their code, which names the first
        one's.
        """
        called = self._innermost_module(parent)
        if not called or origin.caller in (0, called):
            return list(origin.modules)
        compiled_layer = self.modules[origin.caller]
        layer = self.modules[called]
        numbers = []
        for number in origin.modules:
            inner = (
                self.modules[number].name.removeprefix(compiled_layer.name).lstrip(".")
            )
            name = ".".join(filter(None, (layer.name, inner)))
            numbers.append(self._module_numbers.get((layer.root, name)))
        return list(filter(None, numbers))

    def _levels_behind(
        self, parent: int, file: str, line: int
    ) -> dict[tuple[Location, ...], list[Level]]:
        """Map each chain of source lines behind a launch to the same with its modules."""
        caller = self.stacks.leaves[parent]
        is_wanted = bool(
            caller and caller.scope.kind == "compiled" and caller.scope in self.wanted
        )
        levels: dict[tuple[Location, ...], list[Level]] = {}
        for origin in self.inductor.origins.get(file, {}).get(line, ()):
            lines = self._source_lines(origin.chain, is_wanted=is_wanted)
            if lines:
                levels[lines] = [*self._modules_of(origin, parent), *lines]
        return levels

    def _kernel_number(self, key: object) -> int:
        return self._kernel_numbers.setdefault(key, -1 - len(self._kernel_numbers))

    def _generated_stack(self, parent: int, file: str, line: int) -> int:
        """Return the stack that a line of Inductor's wrapper stands for, under its
        caller.
        """
        stacks = self.stacks
        if file not in self.inductor.origins:
            self.has_unknown_wrapper = True
        levels = self._levels_behind(parent, file, line)
        if not levels:
            return parent
        key = tuple(map(tuple, levels.values()))

        if file in self.inductor.backward_files:
            number = self._kernel_number(("backward", key))
            stacks.backward_of[number] = [
                self._forward_stacks.get(lines) or [stacks.under(0, lines)]
                for lines in levels
            ]
            return stacks.child(parent, number)

        for lines, with_modules in levels.items():
            stack = stacks.under(parent, with_modules)
            if stack not in self._forward_stacks[lines]:
                self._forward_stacks[lines].append(stack)
        if len(levels) == 1:
            return stack
        number = self._kernel_number(("fused", key))
        stacks.fused[number] = list(levels.values())
        return stacks.child(parent, number)
