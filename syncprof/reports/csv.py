"""A profile as flat tables: for pandas, and as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from typing import Any

from syncprof.errors import SyncprofError
from syncprof.model.text import clean
from syncprof.profile import Line, Module, Profile, SpanKernel, Sync

_TYPES: dict[str, Any] = {
    "lines": Line,
    "modules": Module,
    "kernels": SpanKernel,
    "syncs": Sync,
}
_NESTED = {
    "kernels",
    "operators",
    "ranks",
    "rate",
    "lines",
    "site",
    "waited_on",
    "loop_waited_on",
    "moves_to",
}
_BESIDE = {
    "lines": ["file", "function", "source"],
    "syncs": ["site_file", "site_line", "expression"],
}


def _records(profile: Profile, name: str) -> Iterator[tuple[object, list[Any]]]:
    """Yield each record of a table, with the values that stand beside its own."""
    if name == "lines":
        for function in profile.functions:
            texts = dict(enumerate(function.source.split("\n"), function.first_line))
            for line in function.lines:
                yield (
                    line,
                    [function.file, function.name, texts.get(line.line, "").strip()],
                )
    elif name == "syncs":
        for sync in profile.syncs:
            site = sync.site
            yield (
                sync,
                [site.file, site.line, site.expression] if site else [None, None, None],
            )
    else:
        for record in getattr(profile, name):
            yield record, []


def _table(profile: Profile, name: str) -> tuple[list[str], list[list[Any]]]:
    if name not in _TYPES:
        raise SyncprofError(
            f"there is no table {name!r}; there are {', '.join(_TYPES)}"
        )
    fields = [field for field in _TYPES[name].__struct_fields__ if field not in _NESTED]
    rows = [
        beside + [getattr(record, field) for field in fields]
        for record, beside in _records(profile, name)
    ]
    return [*_BESIDE.get(name, ()), *fields], rows


def dataframe(profile: Profile, name: str) -> Any:
    columns, rows = _table(profile, name)
    try:
        import pandas
    except ImportError:
        raise SyncprofError(
            "to_dataframe needs pandas; install it, or save a .csv file"
        ) from None
    return pandas.DataFrame(rows, columns=columns)


def _inert(value: Any) -> Any:
    """Escape text, so that it is neither a terminal's escape code nor a spreadsheet's
    formula.
    """
    if not isinstance(value, str):
        return value
    text = clean(value)
    return f"'{text}" if value.lstrip().startswith(tuple("=+-@＝＋－＠")) else text


def csv_text(profile: Profile) -> str:
    columns, rows = _table(profile, "lines")
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [columns, *([_inert(value) for value in row] for row in rows)]
    )
    return text.getvalue()
