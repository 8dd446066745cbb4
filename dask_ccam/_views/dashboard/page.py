"""The `/ccam` page, and its parts on their own for JupyterLab."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from bokeh.core.properties import without_property_validation
from bokeh.document import Document
from bokeh.layouts import column, row
from bokeh.models.widgets.markups import Div

from dask_ccam._compat import bokeh_app
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._views import as_html
from dask_ccam._views.dashboard.columns import PlotData, plot_data
from dask_ccam._views.dashboard.plots import (
    LatencyPlot,
    NamePlot,
    SpeedPlot,
    TimelinePlot,
    WorkerRowsPlot,
    legend,
)
from dask_ccam._views.headline import headline, totals
from dask_ccam._views.tables import tables

if TYPE_CHECKING:
    from distributed import Scheduler

_UPDATE_MILLISECONDS = 500
_NAMES_WIDTH = 300  # pixels that names with their states may need
_WIDE: dict[str, Any] = {"sizing_mode": "stretch_width"}


def serve(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Callable[[], None]:
    def view(*kinds: Any, words: bool) -> bokeh_app.Fill:
        return partial(_fill, snapshot=snapshot, kinds=kinds, words=words)

    return bokeh_app.mount(
        scheduler,
        pages={"ccam": view(SpeedPlot, LatencyPlot, TimelinePlot, words=True)},
        plots={
            "individual-ccam-summary": ("CCAM Summary", view(words=True)),
            "individual-ccam-timeline": ("CCAM Timeline", view(TimelinePlot, words=False)),
            "individual-ccam-workers": ("CCAM Workers", view(SpeedPlot, LatencyPlot, words=False)),
        },
    )


def _fill(document: Document, snapshot: Callable[[], Snapshot], kinds: Sequence[Any], words: bool) -> None:
    """Lay out plots of these `kinds`, with the headline above and the tables beside them if `words`."""
    banner, details = _panel(), _panel()
    chart, plots = _chart(kinds, plot_data(snapshot())) if kinds else (None, [])
    if words and chart:
        # The tables go below the plots when the window is too narrow for both.
        chart.styles, details.styles = {"flex": "100 1 860px", "min-width": "0"}, {"flex": "1 1 480px"}
        root = column(banner, row(chart, details, styles={"flex-wrap": "wrap"}, **_WIDE), **_WIDE)
    else:
        root = chart or column(banner, details, **_WIDE)

    @without_property_validation
    def update() -> None:
        now = snapshot()
        if words:
            banner.text = as_html.banner(headline(now), totals(now))
            details.text = as_html.tables(tables(now, healthy_workers=False))
        if plots:
            data = plot_data(now)
            for plot in plots:
                plot.update(data)

    update()
    document.add_root(root)
    document.add_periodic_callback(update, _UPDATE_MILLISECONDS)


def _chart(kinds: Sequence[Any], first: PlotData) -> tuple[Any, list[WorkerRowsPlot]]:
    """Side by side after one column of names. In a narrow window, stacked, each with names of its own."""
    limit = _NAMES_WIDTH + sum(kind.least_width for kind in kinds)

    def when(comparison: str, style: str) -> list[Any]:
        return [f"@media (width {comparison} {limit}px) {{ :host {{ {style} !important; }} }}"]

    names = NamePlot(first)
    names.root.stylesheets = when("<", "display: none")
    plots: list[WorkerRowsPlot] = [names]
    cells = [names.root]
    for kind in kinds:
        own_names, plot = NamePlot(first, compact=True), kind(first)
        own_names.root.stylesheets = when(">=", "display: none")
        growth = 1000 if kind is TimelinePlot else 1
        styles = {"flex": f"{growth} 1 {kind.least_width}px", "min-width": "0"}
        stacked = when("<", "flex-basis: 100%") + (when("<", "order: -1") if kind is TimelinePlot else [])
        cells.append(row(own_names.root, plot.root, styles=styles, stylesheets=stacked, **_WIDE))
        plots += [own_names, plot]
    key = [_panel(text=legend(), margin=(8, 34, 0, 0))] if TimelinePlot in kinds else []
    return column(*key, row(*cells, stylesheets=when("<", "flex-wrap: wrap"), **_WIDE), **_WIDE), plots


def _panel(**options: Any) -> Div:
    # With math on, a name between dollar signs would be typeset.
    return Div(disable_math=True, stylesheets=[".bk-clearfix { width: 100%; }"], **_WIDE, **options)
