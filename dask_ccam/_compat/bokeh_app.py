"""Put Bokeh documents into Dask's running dashboard, which Dask has no API for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from bokeh.document import Document
from distributed.dashboard.components.scheduler import BOKEH_THEME, env
from distributed.dashboard.core import BokehApplication
from distributed.dashboard.scheduler import template_variables

from dask_ccam._compat.http import dask_bokeh_app

if TYPE_CHECKING:
    from distributed import Scheduler

PRIVATE_NAMES = (
    "bokeh.server.connection:ServerConnection._socket",
    "bokeh.server.tornado:BokehTornado._applications",
    "bokeh.server.tornado:BokehTornado._clients",
    "distributed.dashboard.components.scheduler:BOKEH_THEME",
    "distributed.dashboard.components.scheduler:env",
    "distributed.dashboard.core:BokehApplication",
    "distributed.dashboard.scheduler:template_variables",
)

Fill = Callable[[Document], None]


def mount(
    scheduler: Scheduler, pages: Mapping[str, Fill], plots: Mapping[str, tuple[str, Fill]]
) -> Callable[[], None]:
    """Add `pages` to the nav bar, and the titled `plots` to its menu and JupyterLab's list, by path."""
    dask_app, nav = dask_bokeh_app(scheduler), template_variables(scheduler)
    documents = {f"/{path}": _document(fill, framed=True) for path, fill in pages.items()}
    documents |= {f"/{path}": _document(fill, framed=False) for path, (_, fill) in plots.items()}
    app = BokehApplication(documents, scheduler, prefix=dask_app.prefix, template_variables=nav)

    with ExitStack() as undo:  # if a step fails, nothing stays half mounted
        app.initialize(dask_app.io_loop)
        app.start()
        undo.callback(_stop, app)
        _insert(undo, scheduler.http_application.applications, app, at=None)
        for path in pages:
            _insert(undo, nav["pages"], path, at=-1)
        for path, (title, _) in plots.items():
            place = sum(plot["name"].lower() < title.lower() for plot in nav["plots"])
            _insert(undo, nav["plots"], {"url": path, "name": title}, at=place)

        # JupyterLab lists the paths of Dask's own application only. That application may be in the middle
        # of iterating over them, so its dict is replaced, not changed.
        def unlist() -> None:
            dask_app._applications = {p: c for p, c in dask_app._applications.items() if p not in documents}

        dask_app._applications = {**dask_app._applications, **app.applications}
        undo.callback(unlist)
        return undo.pop_all().close


def _document(fill: Fill, *, framed: bool) -> Callable[[Scheduler, dict[str, Any], Document], None]:
    def make(scheduler: Scheduler, extra: dict[str, Any], document: Document) -> None:
        fill(document)
        document.title = "Dask: CCAM"
        document.theme = BOKEH_THEME
        if framed:
            document.template = env.get_template("simple.html")
            document.template_variables.update(extra)

    return make


def _insert(undo: ExitStack, items: list[Any], item: Any, at: int | None) -> None:
    items.insert(len(items) if at is None else at, item)
    undo.callback(items.remove, item)


def _stop(app: Any) -> None:
    """`stop` alone leaves open pages updating for ever."""
    for connection in list(app._clients):
        connection._socket.close()
    for context in app.applications.values():
        for session in list(context.sessions):
            for callback in list(session.document.session_callbacks):
                session.document.remove_periodic_callback(callback)
    app.stop()
