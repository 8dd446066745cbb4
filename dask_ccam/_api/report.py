"""`report()`: what the scheduler plugin saw and did."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from dask_ccam._protocol import blocks
from dask_ccam._protocol.snapshot import Snapshot, empty, to_json_types
from dask_ccam._views import as_html, as_text
from dask_ccam._views.headline import Headline, headline, totals
from dask_ccam._views.tables import tables

if TYPE_CHECKING:
    from distributed import Client, Scheduler

_NOT_INSTALLED = Headline(
    "The dask_ccam plugin is not installed on this scheduler",
    "The first product installs it, as do dask_ccam.protect() and dask_ccam.install().",
    tone="",
)


class Report:
    """The cluster at one moment. Print it, show it in a notebook, or call `to_dict()`."""

    def __init__(self, snapshot: Snapshot, *, installed: bool = True) -> None:
        self._snapshot: Snapshot = to_json_types(snapshot)
        self._installed = installed

    def to_dict(self) -> dict[str, Any]:
        """Everything, in a new dict of JSON types. Times are Unix seconds."""
        return to_json_types(self._snapshot)

    def __repr__(self) -> str:
        return as_text.render(self._headline(), totals(self._snapshot), tables(self._snapshot))

    def _repr_html_(self) -> str:
        banner = as_html.banner(self._headline(), totals(self._snapshot))
        return banner + as_html.tables(tables(self._snapshot))

    def _headline(self) -> Headline:
        return headline(self._snapshot) if self._installed else _NOT_INSTALLED


class ProtectedJob:
    """The work of one `with protect():` block."""

    def __init__(self, block: str, client: Client | None) -> None:
        self._block, self._client = block, client

    def end(self, client: Client | None) -> None:
        blocks.leave(self._block)
        self._client = self._client or client

    def report(self, client: Client | None = None) -> Any:
        """Like :func:`report`, for this block's work alone. By default it asks the client of the block."""
        from dask_ccam._api.clients import require_client

        client = require_client(client or self._client, "job.report()")
        return client.sync(_fetch, client, self._block)

    def __repr__(self) -> str:
        return "<dask_ccam job; report() tells what was done for it>"


def report(client: Client | None = None) -> Any:
    """Report which workers straggle, what has been done about them, and what is being waited for.

    It asks only the scheduler, so it never waits for a worker. It does not install the plugin: without
    one, every total is zero.

    Parameters
    ----------
    client : distributed.Client, optional
        By default the current one.

    Returns
    -------
    Report
        Has a text and an HTML form, and ``to_dict()``. Await it on an asynchronous client.
    """
    from dask_ccam._api.clients import require_client

    client = require_client(client, "dask_ccam.report()")
    return client.sync(_fetch, client)


async def _fetch(client: Client, block: str = "") -> Report:
    from dask_ccam._api.install import scheduler_mismatch
    from dask_ccam._resident.steps.links import tell_of_steps

    # Ask first: calling a handler that is not there puts a traceback in the scheduler's log.
    try:
        if problem := await scheduler_mismatch(client):
            raise RuntimeError(problem)
        installed = await client.run_on_scheduler(_has_plugin)
    except ImportError:  # not even the package
        installed = False
    except ValueError:  # `blocked-handlers` forbids running functions
        installed = True
    await tell_of_steps(client)
    snapshot = await client.scheduler.ccam_report(block=block) if installed else None
    return Report(snapshot or empty(), installed=snapshot is not None)


def _has_plugin(dask_scheduler: Scheduler) -> bool:
    return "ccam_report" in dask_scheduler.handlers
