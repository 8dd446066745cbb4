"""`/ccam/report.json`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tornado.web import RequestHandler

from dask_ccam._api.report import to_json_types
from dask_ccam._dashboard.server import add_route

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_ccam._clou.snapshot import Snapshot


def serve(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Callable[[], None]:
    class ReportHandler(RequestHandler):
        def get(self) -> None:
            self.set_header("Cache-Control", "no-store")
            self.write(to_json_types(snapshot()))

    return add_route(scheduler, "/ccam/report.json", ReportHandler)
