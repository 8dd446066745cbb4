"""The Bokeh figures. They have a row per worker, and line up when put side by side.

Names are drawn only by text glyphs and tooltips, which Bokeh never reads as HTML or TeX.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh.models import ColumnDataSource, CustomJSTickFormatter, HoverTool, NoOverlap
from bokeh.models.annotations.geometry import Span
from bokeh.plotting import figure

from dask_ccam._views.as_html import INK
from dask_ccam._views.dashboard.columns import GROUPS_ROW, MOST_SPEED, Columns, PlotData, span_columns

# From Okabe and Ito's palette, which colour-blind readers can tell apart. Later kinds are drawn on top.
COLOURS = {
    "other": "#d0d0d0",
    "plain": "#56b4e9",
    "parity": "#cc79a7",
    "cancelled": "#666666",
    "rescued": "#e69f00",
    "decode": "#009e73",
}
_ABOVE, _BELOW = 6, 50  # pixels around the rows
_FAR = 1e4  # seconds; to the left of anything in view


def legend() -> str:
    """In HTML, because Bokeh's own does not wrap when the plot is narrow."""
    kinds = ("plain", "parity", "decode", "rescued", "cancelled", "other")
    fills = {kind: COLOURS[kind] for kind in kinds}
    fills["silent"] = f"repeating-linear-gradient(-45deg,{INK['bad']} 0 1px,white 1px 4px)"
    keys = [
        f'<span style="padding-left:14px;margin-right:4px;background:{fill}"></span>{label}'
        for label, fill in fills.items()
    ]
    spans = "".join(f"<span>{key}</span>" for key in [*keys, "&#9660; a group reached k blocks"])
    return f'<div style="display:flex;flex-wrap:wrap;justify-content:end;gap:2px 14px">{spans}</div>'


class _ColumnSource:
    """Sends its columns to the browser only when they change, and floats in binary."""

    def __init__(self, columns: Columns) -> None:
        self.model = ColumnDataSource()
        self._columns: Columns = {}
        self.show(columns)

    def show(self, columns: Columns) -> None:
        if columns != self._columns:
            self._columns = columns
            self.model.data = {
                name: np.array(values, dtype="f4") if values and isinstance(values[0], float) else values
                for name, values in columns.items()
            }


class WorkerRowsPlot:
    """A figure with a band for each worker, coloured by its state."""

    least_width = 0  # pixels

    def __init__(self, first: PlotData, left: float, right: float, **options: Any) -> None:
        options = {
            "toolbar_location": None,
            "tools": "",
            "y_axis_location": None,
            "y_range": (1, 0),
            "sizing_mode": "stretch_width",
            "min_width": self.least_width // 2,
        } | options
        self.root: Any = figure(min_border_top=_ABOVE, **options)
        self.root.min_border_bottom = _BELOW
        self.root.outline_line_color = self.root.grid.grid_line_color = None
        self.root.xaxis.axis_label_text_font_style = "normal"
        self.root.xaxis.minor_tick_line_color = None
        self.workers = _ColumnSource(first.workers)
        self.bands = self.root.hbar(
            y="row", left=left, right=right, height=1, color="band", source=self.workers.model
        )

    def update(self, data: PlotData) -> None:
        self.workers.show(data.workers)
        rows = data.rows + 1
        self.root.height = _ABOVE + _BELOW + rows * min(44, max(12, 540 // rows))
        top, bottom = GROUPS_ROW - 0.5, data.rows - 0.5
        self.root.y_range.update(start=bottom, end=top, reset_start=bottom, reset_end=top)

    def hover(self, renderers: list[Any], *tooltips: tuple[str, str]) -> None:
        self.root.add_tools(HoverTool(renderers=renderers, tooltips=list(tooltips)))

    def mark_peers(self, at: float) -> Span:
        line = Span(location=at, dimension="height", line_color="#555555", line_dash="dotted")
        self.root.add_layout(line)
        return line


class NamePlot(WorkerRowsPlot):
    """The workers' names and states; or, if `compact`, their names in small print."""

    def __init__(self, first: PlotData, compact: bool = False) -> None:
        super().__init__(
            first, 0, 1, x_range=(0, 1), x_axis_location=None, min_border_right=0, sizing_mode="fixed"
        )
        self._compact = compact
        self._labels = self.root.text(
            x=1,
            x_offset=-4,
            y="row",
            text="short" if compact else "label",
            text_color="ink",
            text_font_style="style",
            text_align="right",
            text_baseline="middle",
            source=self.workers.model,
        )
        self.hover([self.bands], ("worker", "@name"), ("state", "@state"), ("why", "@reason"))

    def update(self, data: PlotData) -> None:
        super().update(data)
        size = 14 if data.rows <= 24 and not self._compact else 11
        self._labels.glyph.text_font_size = f"{size}px"
        # With room for the longest state, so that the page does not jump when one changes.
        state = 0 if self._compact else len(" unresponsive")
        self.root.width = 20 + round(0.58 * size * (max(map(len, data.workers["short"]), default=0) + state))


class SpeedPlot(WorkerRowsPlot):
    """Each worker's speed against its peers."""

    least_width = 130

    def __init__(self, first: PlotData) -> None:
        super().__init__(first, 0, MOST_SPEED, x_range=(0, MOST_SPEED))
        self.root.hbar(y="row", right="bar", height=0.6, color="fill", source=self.workers.model)
        self.root.xaxis.ticker = [0, 0.5, 1, 1.5]
        self.root.xaxis.axis_label = "speed (peers: 1)"
        self.mark_peers(1)
        self.hover([self.bands], ("worker", "@name"), ("speed", "@speed"), ("why", "@reason"))


class LatencyPlot(WorkerRowsPlot):
    """How long each worker's recent tasks took."""

    least_width = 170

    def __init__(self, first: PlotData) -> None:
        super().__init__(first, 1e-7, _FAR, x_range=(0.01, 10), x_axis_type="log")
        self._latencies = _ColumnSource(first.latencies)
        shared = {"color": "ink", "source": self._latencies.model}
        self.root.segment(x0="median", x1="p95", y0="row", y1="row", line_width=2, **shared)
        self.hover([self.root.scatter(x="median", y="row", size=7, **shared)], ("tasks", "@text"))
        self.root.xaxis.axis_label = "task time, median to p95"
        self.root.xaxis.formatter = CustomJSTickFormatter(
            code="return tick < 1 ? `${+(1000 * tick).toPrecision(2)} ms` : `${tick} s`"
        )
        self.root.xaxis.ticker = [10.0**power for power in range(-6, 5)]
        self.root.xaxis.major_label_policy = NoOverlap()
        self._peers = self.mark_peers(1)

    def update(self, data: PlotData) -> None:
        super().update(data)
        self._latencies.show(data.latencies)
        self._peers.update(location=data.peer_latency or 1, visible=data.peer_latency is not None)
        low = np.floor(np.log10(min(data.latencies["median"], default=0.1)))
        high = np.ceil(np.log10(max(data.latencies["p95"], default=1)))
        self.root.x_range.update(start=10**low / 2, end=10**high * 2)


class TimelinePlot(WorkerRowsPlot):
    """Each worker's tasks and silences, and when each group had k blocks."""

    least_width = 260

    def __init__(self, first: PlotData) -> None:
        super().__init__(
            first,
            -_FAR,
            0,
            x_range=(-1, 0),
            tools="xpan,xwheel_zoom,reset",
            toolbar_location="right",
        )
        self._window = 0.0
        self._spans = {kind: _ColumnSource(span_columns()) for kind in COLOURS}
        self._silences, self._groups = _ColumnSource(first.silences), _ColumnSource(first.groups)
        tasks = {
            # The outline keeps a task of a millisecond visible.
            kind: self.root.quad(
                "left",
                "right",
                "top",
                "bottom",
                color=colour,
                fill_alpha=0.75,
                source=self._spans[kind].model,
            )
            for kind, colour in COLOURS.items()
        }
        tasks["decode"].glyph.line_width = 3
        self.root.hbar(
            y="row",
            left="left",
            right=0,
            height=1,
            color=None,
            hatch_pattern="/",
            hatch_color=INK["bad"],
            hatch_scale=8,
            source=self._silences.model,
        )
        marks = {"color": "#222222", "source": self._groups.model}
        self.root.segment(x0="at", x1="at", y0=GROUPS_ROW, y1="line_end", alpha=0.35, **marks)
        reached = self.root.scatter(x="at", y=GROUPS_ROW, marker="inverted_triangle", size=9, **marks)
        self.hover(list(tasks.values()), ("task", "@task"), ("seconds", "@seconds{0.000}"))
        self.hover([reached], ("group", "@text"))

    def update(self, data: PlotData) -> None:
        super().update(data)
        for kind, source in self._spans.items():
            source.show(data.spans.get(kind) or span_columns())
        self._silences.show(data.silences)
        self._groups.show(data.groups)
        if data.window != self._window:  # otherwise the reader's zoom stays
            self._window = data.window
            start, end = -data.window, data.window / 80
            self.root.x_range.update(start=start, end=end, reset_start=start, reset_end=end)
        label = "seconds" if data.idle < 2 else f"seconds; idle for {data.idle:,.0f} s"
        if data.hidden_workers:
            label += f"\n({data.hidden_workers:,} more workers not shown)"
        self.root.xaxis.axis_label = label
