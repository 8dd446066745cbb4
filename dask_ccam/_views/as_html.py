"""A report for a notebook or the dashboard. All of a snapshot's text is escaped here.

Styles are inline, because notebooks strip style sheets and Bokeh isolates its panels from them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from dask_ccam._views.headline import Headline
from dask_ccam._views.tables import Cell, ProgressBar, StateBadge, Table, TableRow, text_of
from dask_ccam._views.wording import OUTCOME_TONES, TONES

INK = {"good": "#1b7837", "warning": "#9a5b00", "bad": "#c1121f", "": "#555555"}
PAPER = {"good": "#e6f4ea", "warning": "#fff0cc", "bad": "#fde3e3", "": "#eeeeee"}
_CELL = "padding:2px 8px 2px 0;text-align:left;vertical-align:top;"
_MOST_FOLDED = 50  # rows
_SHORT = 14  # characters; longer cells may wrap


def banner(headline: Headline, totals: Mapping[str, str]) -> str:
    ink, paper = INK[headline.tone], PAPER[headline.tone]
    words = _tag("div", f"font-size:20px;font-weight:bold;color:{ink}", escape(headline.problem))
    if headline.wait:
        words += _tag("div", "font-size:15px;font-weight:bold;margin-top:3px", escape(headline.wait))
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


def tables(parts: Sequence[Table], live: bool = False) -> str:
    """`live` ones are written anew twice a second."""
    return "".join(_table(table, live) for table in parts)


def facts_table(title: str, facts: Iterable[tuple[str, object]]) -> str:
    rows = (_tag("th", _CELL, escape(name)) + _tag("td", _CELL, escape(str(value))) for name, value in facts)
    return f"<strong>{escape(title)}</strong><table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _table(table: Table, live: bool) -> str:
    title = _tag("div", "font-size:13px;font-weight:bold;margin:12px 0 2px", escape(table.title))
    return title + _rows(table.columns, table.rows) + (_fold(table, live) if table.more else "")


def _rows(columns: Sequence[str], shown: Sequence[TableRow]) -> str:
    header = "".join(
        _tag("th", _CELL + "font-weight:normal;opacity:0.7", escape(column)) for column in columns
    )
    rows = [_tag("tr", "", header)]
    for cells, remarks in shown:
        rows.append(_tag("tr", "border-top:1px solid #8883", "".join(_cell(cells[c]) for c in columns)))
        start = f'<td colspan="{len(columns)}" style="{_CELL}padding-left:12px;overflow-wrap:anywhere">'
        rows += [_tag("tr", "", f"{start}{escape(remark)}</td>") for remark in remarks]
    style = "border-collapse:collapse;table-layout:auto;width:100%;font-size:12px"
    return _tag("div", "overflow-x:auto", _tag("table", style, "".join(rows)))


def _fold(table: Table, live: bool) -> str:
    label, rows = f"{len(table.more):,} more", _rows(table.columns, table.more[:_MOST_FOLDED])
    if (left := len(table.more) - _MOST_FOLDED) > 0:
        rows += _tag("div", "font-size:12px", f"and {left:,} more, in report().to_dict()")
    if not live:
        return f'<details><summary style="font-size:12px">{label}</summary>{rows}</details>'
    # A <details> would close at each update, so whether it is open is kept in a variable of the page's.
    shown = f"--ccam-{table.title.replace(' ', '-')}"
    flip = f"s=document.body.style;s.setProperty('{shown}',s.getPropertyValue('{shown}')?'':'block')"
    keys = "if(event.key=='Enter')this.onpointerdown()"
    style = "font-size:12px;cursor:pointer;text-decoration:underline"
    button = f'<a role="button" tabindex="0" style="{style}" onpointerdown="let {flip}" onkeydown="{keys}">'
    return f"{button}{label}</a>" + _tag("div", f"display:var({shown},none)", rows)


def _cell(cell: Cell) -> str:
    text = escape(text_of(cell))
    if isinstance(cell, StateBadge):
        tone = TONES.get(cell.text) or OUTCOME_TONES.get(cell.text, "")
        style = f"padding:0 5px;border-radius:3px;color:{INK[tone]};background:{PAPER[tone]};font-weight:bold"
        text = _tag("span", style, text)
    elif isinstance(cell, ProgressBar):
        return _tag("td", _CELL, _bar(cell) + _tag("span", "display:inline-block", text))
    wraps = len(text_of(cell)) > _SHORT
    return _tag("td", _CELL + ("overflow-wrap:anywhere" if wraps else "white-space:nowrap"), text)


def _bar(bar: ProgressBar) -> str:
    """With a notch at what is needed, if that is less than all."""
    filled, needed = (min(100, 100 * part // max(1, bar.total)) for part in (bar.done, bar.needed))
    colour = INK["good"] if bar.done >= bar.needed else "#4c78a8"
    notch = _tag("span", f"position:absolute;left:{needed}%;top:-2px;height:13px;border-left:2px solid", "")
    return _tag(
        "span",
        "display:inline-block;position:relative;width:56px;height:9px;margin-right:8px;"
        f"background:linear-gradient(to right,{colour} {filled}%,#ccc {filled}%)",
        notch if bar.needed < bar.total else "",
    )


def _tag(name: str, style: str, html: str) -> str:
    return f'<{name} style="{style}">{html}</{name}>'
