"""A report for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from dask_ccam._views.headline import Headline
from dask_ccam._views.tables import Table, text_of


def render(headline: Headline, totals: Mapping[str, str], tables: Sequence[Table]) -> str:
    figures = "; ".join(f"{label}: {figure}" for label, figure in totals.items())
    lines = [
        _printable(line) for line in (headline.problem, headline.wait, headline.response, figures) if line
    ]
    for table in tables:
        lines += ["", table.title, *_lines(table)]
    return "\n".join(lines)


def _lines(table: Table) -> Iterator[str]:
    rows = [[_printable(text_of(row.cells[column])) for column in table.columns] for row in table.rows]
    widths = [max(map(len, column)) for column in zip(table.columns, *rows)]

    def aligned(cells: list[str]) -> str:
        return ("  " + "  ".join(map(str.ljust, cells, widths))).rstrip()

    yield aligned(table.columns)
    for cells, row in zip(rows, table.rows):
        yield aligned(cells)
        yield from (f"    {_printable(remark)}" for remark in row.remarks)
    if table.more:
        yield f"  and {len(table.more):,} more"


def _printable(text: str) -> str:
    """To a terminal, control characters in a name would be markup."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
