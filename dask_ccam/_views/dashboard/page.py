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
from dask_ccam._views import as_html, content
from dask_ccam._views.dashboard import columns, plots

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_ccam._protocol.snapshot import Snapshot

_UPDATE_MILLISECONDS = 500
_WIDE: dict[str, Any] = {"sizing_mode": "stretch_width"}


def serve(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Callable[[], None]:
    def view(*figures: Any, words: bool) -> bokeh_app.Fill:
        return partial(fill, snapshot=snapshot, figures=figures, words=words)

    return bokeh_app.mount(
        scheduler,
        pages={"ccam": view(plots.Names, plots.Speeds, plots.Latencies, plots.Timeline, words=True)},
        plots={
            "individual-ccam-summary": ("CCAM Summary", view(words=True)),
            "individual-ccam-timeline": ("CCAM Timeline", view(plots.Names, plots.Timeline, words=False)),
            "individual-ccam-workers": (
                "CCAM Workers",
                view(plots.Names, plots.Speeds, plots.Latencies, words=False),
            ),
        },
    )


def fill(document: Document, snapshot: Callable[[], Snapshot], figures: Sequence[Any], words: bool) -> None:
    """Lay out `figures` side by side, with the headline above and the tables beside them if `words`."""
    first = columns.frame(snapshot())
    drawn = [figure(first) for figure in figures]
    banner, tables = _panel(), _panel()
    chart = column(row(*(figure.root for figure in drawn), **_WIDE), **_WIDE)
    if plots.Timeline in figures:
        chart.children = [_panel(text=plots.legend(), margin=(8, 34, 0, 0)), *chart.children]
    if words and drawn:
        # The tables go below the plots when the window is too narrow for both.
        chart.styles, tables.styles = {"flex": "100 1 860px"}, {"flex": "1 1 440px"}
        root = column(banner, row(chart, tables, styles={"flex-wrap": "wrap"}, **_WIDE), **_WIDE)
    else:
        root = column(banner, tables, **_WIDE) if words else chart

    @without_property_validation
    def update() -> None:
        now = snapshot()
        if words:
            banner.text = as_html.banner(content.headline(now), content.totals(now))
            tables.text = as_html.tables(content.tables(now, healthy_workers=False))
        if drawn:
            frame = columns.frame(now)
            for figure in drawn:
                figure.update(frame)

    update()
    document.add_root(root)
    document.add_periodic_callback(update, _UPDATE_MILLISECONDS)


def _panel(**options: Any) -> Div:
    # With math on, a name between dollar signs would be typeset.
    return Div(disable_math=True, stylesheets=[".bk-clearfix { width: 100%; }"], **_WIDE, **options)
