"""Show a plugin's snapshots on the scheduler's HTTP server: a page, JSON and Prometheus metrics."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from tornado.web import RequestHandler

from dask_ccam._compat import http
from dask_ccam._protocol.snapshot import Snapshot, to_json_types

if TYPE_CHECKING:
    from distributed import Scheduler

logger = logging.getLogger(__name__)

Stop = Callable[[], None]


def attach(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Stop:
    """Start serving, and return the function that stops it. Neither raises: a view is never worth a job."""
    undo: list[Stop] = []
    for part, serve in {"JSON": _serve_json, "metrics": _serve_metrics, "page": _serve_page}.items():
        try:
            if stop := serve(scheduler, snapshot):
                undo.append(stop)
        except Exception:
            logger.warning("dask_ccam goes on without this part of its dashboard: %s", part, exc_info=True)

    def detach() -> None:
        while undo:
            try:
                undo.pop()()
            except Exception:
                logger.warning("dask_ccam could not remove a part of its dashboard", exc_info=True)

    return detach


def _serve_json(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Stop:
    class ReportHandler(RequestHandler):
        """Answers with the snapshot as JSON."""

        def get(self) -> None:
            self.set_header("Cache-Control", "no-store")
            self.write(to_json_types(snapshot()))

    return http.add_route(scheduler, "/ccam/report.json", ReportHandler)


def _serve_metrics(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Stop | None:
    try:
        import prometheus_client  # noqa: F401
    except ImportError:
        return None
    from dask_ccam._views.dashboard import metrics

    def scrape() -> bytes:
        try:
            return b"\n" + metrics.exposition(snapshot())
        except Exception:
            logger.exception("dask_ccam's metrics are left out of this scrape")
            return b""

    return http.append_to_route(scheduler, "/metrics", scrape)


def _serve_page(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Stop | None:
    if http.dask_bokeh_app(scheduler) is None:  # then Bokeh may not even be installed
        return None
    from dask_ccam._views.dashboard import page

    return page.serve(scheduler, snapshot)
