"""A report for a notebook or the dashboard. All text is escaped here, and nowhere else is HTML made.

Styles are inline, because notebooks strip style sheets and Bokeh isolates its panels from them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape

from dask_ccam._views.content import TONES, Cell, Headline, Progress, State, Table

INK = {"good": "#1b7837", "warning": "#9a5b00", "bad": "#c1121f", "": "#555555"}
PAPER = {"good": "#e6f4ea", "warning": "#fff0cc", "bad": "#fde3e3", "": "#eeeeee"}
_CELL = "padding:2px 10px 2px 0;text-align:left;vertical-align:top;"
_SHORT = 20  # characters; longer cells may wrap


def banner(headline: Headline, totals: Mapping[str, str]) -> str:
    ink, paper = INK[headline.tone], PAPER[headline.tone]
    words = _tag("div", f"font-size:20px;font-weight:bold;color:{ink}", escape(headline.problem))
    words += _tag("div", "font-size:14px;margin-top:3px", escape(headline.response))
    figures = "".join(
        _tag(
            "div",
            "text-align:center;white-space:nowrap;font-size:12px",
            _tag("div", "font-size:22px;font-weight:bold", escape(figure)) + escape(label),
        )
        for label, figure in totals.items()
    )
    return _tag(
        "div",
        "display:flex;flex-wrap:wrap;align-items:center;gap:6px 24px;padding:10px 16px;color:#222;"
        f"background:{paper};border-left:6px solid {ink}",
        _tag("div", "flex:1 1 360px;overflow-wrap:anywhere", words) + figures,
    )


def tables(parts: Sequence[Table]) -> str:
    return "".join(map(_table, parts))


def _table(table: Table) -> str:
    header = "".join(
        _tag("th", _CELL + "font-weight:normal;opacity:0.7;white-space:nowrap", escape(column))
        for column in table.columns
    )
    rows = [_tag("tr", "", header)]
    rows += [_tag("tr", "border-top:1px solid #8883", "".join(map(_cell, row))) for row in table.rows]
    more = _tag("span", "font-weight:normal;opacity:0.7", f" ({table.omitted:,} more not shown)")
    title = escape(table.title) + (more if table.omitted else "")
    return _tag("div", "font-size:13px;font-weight:bold;margin:12px 0 2px", title) + _tag(
        "table", "border-collapse:collapse;table-layout:auto;width:100%;font-size:12px", "".join(rows)
    )


def _cell(cell: Cell) -> str:
    text = escape(str(cell))
    if isinstance(cell, State):
        tone = TONES.get(cell.name, "")
        style = f"padding:0 5px;border-radius:3px;color:{INK[tone]};background:{PAPER[tone]};font-weight:bold"
        text = _tag("span", style, text)
    elif isinstance(cell, Progress):
        text = _bar(cell) + text
    wraps = isinstance(cell, str) and len(cell) > _SHORT
    return _tag("td", _CELL + ("overflow-wrap:anywhere" if wraps else "white-space:nowrap"), text)


def _bar(progress: Progress) -> str:
    """Filled by the blocks that are in, with a notch at k."""
    filled, notch = (min(100, 100 * part // max(1, progress.n)) for part in (progress.arrived, progress.k))
    colour = INK["good"] if progress.arrived >= progress.k else "#4c78a8"
    return _tag(
        "span",
        "display:inline-block;position:relative;width:56px;height:9px;margin-right:8px;"
        f"background:linear-gradient(to right,{colour} {filled}%,#ccc {filled}%)",
        _tag("span", f"position:absolute;left:{notch}%;top:-2px;height:13px;border-left:2px solid", ""),
    )


def _tag(name: str, style: str, html: str) -> str:
    return f'<{name} style="{style}">{html}</{name}>'
