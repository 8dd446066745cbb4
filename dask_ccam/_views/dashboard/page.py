"""The `/ccam` page, and its parts on their own for JupyterLab."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from bokeh.core.properties import without_property_validation
from bokeh.document import Document
from bokeh.layouts import column, row
from bokeh.models.callbacks import CustomJS
from bokeh.models.widgets.markups import Div

from dask_ccam._clock import time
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
from dask_ccam._views.headline import Headline, headline, totals
from dask_ccam._views.tables import tables

if TYPE_CHECKING:
    from distributed import Scheduler

_UPDATE_MILLISECONDS = 500
_NAMES_WIDTH = 300  # pixels that names with their states may need
_WIDE: dict[str, Any] = {"sizing_mode": "stretch_width"}
_STALE = Headline(
    "This page is out of date",
    "The scheduler has sent nothing for 3 s. It is busy or gone, or dask_ccam was uninstalled.",
    tone="",
)
# It runs in the browser at each update, since a scheduler that has died cannot say so.
_WATCH = """
const watch = (root.ccam_watch ??= {}), quietly = {sync: false}
clearTimeout(watch.timer)
if (watch.stale && banner.text == notice) banner.setv({text: watch.text}, quietly)
if (watch.stale) root.setv({styles: {}}, quietly)
watch.stale = false
watch.timer = setTimeout(() => {
    Object.assign(watch, {stale: true, text: banner.text})
    banner.setv({text: notice}, quietly)
    root.setv({styles: {filter: "grayscale(1)", opacity: "0.7"}}, quietly)
}, 3000)
"""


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
        # The tables go above the plots when the window is too narrow for both: the plots may fill it.
        chart.styles, details.styles = {"flex": "100 1 860px", "min-width": "0"}, {"flex": "1 1 480px"}
        wrapping = {"flex-wrap": "wrap-reverse", "align-items": "flex-end"}
        root = column(banner, row(chart, details, styles=wrapping, **_WIDE), **_WIDE)
    else:
        root = column(banner, chart or details, **_WIDE)
    arguments = {"banner": banner, "root": root, "notice": as_html.banner(_STALE, {})}
    root.js_on_change("tags", CustomJS(args=arguments, code=_WATCH))

    @without_property_validation
    def update() -> None:
        now = snapshot()
        root.tags = [time()]
        if words:
            banner.text = as_html.banner(headline(now), totals(now))
            details.text = as_html.tables(tables(now, healthy_workers=False), live=True)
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
