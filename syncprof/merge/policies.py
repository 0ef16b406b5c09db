"""Combines one record of several ranks, field by field."""

from __future__ import annotations

from typing import Any

import msgspec

_NOT_AVERAGED = {
    "line",
    "index",
    "version",
    "rank",
    "world_size",
    "first_line",
    "peak_bytes",
}
# These are left out of a line that has none.
_ABSENT_IS_ZERO = {
    "beside_s",
    "communication_s",
    "self_communication_s",
    "exposed_s",
    "collective_wait_s",
}
_TRUE_OF_ALL = {"allowed", "warm_up"}
_ADDED_BY_NAME = {"kernels", "operators"}


class Mean:
    """Of the numeric fields of like structs. One that did not measure a field has no say in it.

    Each of the other fields comes from the first that has it.
    """

    def __init__(self, first: Any) -> None:
        self.first = first
        self.count = 0
        self._sums: dict[str, float] = {}
        self._unmeasured: dict[str, int] = {}
        self._others: dict[str, Any] = {}

    def add(self, item: Any) -> None:
        self.count += 1
        for name, value in zip(item.__struct_fields__, msgspec.structs.astuple(item)):
            if type(value) in (int, float) and name not in _NOT_AVERAGED:
                self._sums[name] = self._sums.get(name, 0) + value
            elif value is None and name not in _ABSENT_IS_ZERO:
                self._unmeasured[name] = self._unmeasured.get(name, 0) + 1
            elif name == "peak_bytes":
                self._others[name] = max(value or 0, self._others.get(name, 0))
            elif name in _TRUE_OF_ALL:
                self._others[name] = value and self._others.get(name, True)
            elif name in _ADDED_BY_NAME and value:
                known = {
                    entry.name: entry for entry in (*value, *self._others.get(name, ()))
                }
                self._others[name] = list(known.values())
            elif value and name not in _NOT_AVERAGED:
                self._others.setdefault(name, value)

    def result(self, over: int | None = None) -> Any:
        """`over` may include ranks that never ran it, for which it is zero."""
        means = dict(self._others)
        for name, total in self._sums.items():
            mean = total / max(
                max(over or 0, self.count) - self._unmeasured.get(name, 0), 1
            )
            means[name] = (
                max(round(mean), int(total > 0)) if isinstance(total, int) else mean
            )
        return msgspec.structs.replace(self.first, **means)
