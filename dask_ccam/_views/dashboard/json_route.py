"""`/ccam/report.json`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tornado.web import RequestHandler

from dask_ccam._compat.http import add_route
from dask_ccam._protocol.snapshot import to_json_types

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_ccam._protocol.snapshot import Snapshot


def serve(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Callable[[], None]:
    class ReportHandler(RequestHandler):
        def get(self) -> None:
            self.set_header("Cache-Control", "no-store")
            self.write(to_json_types(snapshot()))

    return add_route(scheduler, "/ccam/report.json", ReportHandler)
