"""A report for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from dask_ccam._views.content import Headline, Table


def render(headline: Headline, totals: Mapping[str, str], tables: Sequence[Table]) -> str:
    lines = [_printable(headline.problem), headline.response]
    lines.append("; ".join(f"{label}: {figure}" for label, figure in totals.items()))
    for table in tables:
        lines += ["", table.title, *_lines(table)]
    return "\n".join(lines)


def _lines(table: Table) -> Iterator[str]:
    rows = [[_printable(str(cell)) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield ("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths))).rstrip()
    if table.omitted:
        yield f"  and {table.omitted:,} more"


def _printable(text: str) -> str:
    """To a terminal, control characters in a name would be markup."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
