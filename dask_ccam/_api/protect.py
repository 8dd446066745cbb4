"""`protect`."""

from __future__ import annotations

from typing import Any

import dask.base
import dask.config
from distributed import Client

from dask_ccam._api.install import ensure_installed, start_installing, take_digests, versions_agree
from dask_ccam._api.planning import current_client, warn_once
from dask_ccam._api.report import ProtectedJob
from dask_ccam._api.rewrite import enable
from dask_ccam._api.scopes import Scope
from dask_ccam._compat.client import labelled_graphs, watched_schedulers
from dask_ccam._compat.patches import CLIENTS
from dask_ccam._config import read_seconds
from dask_ccam._protect import client
from dask_ccam._protocol import blocks


def _bypassed(get: Any) -> None:
    if client.graph_label():
        owner = type(get.__self__) if hasattr(get, "__self__") else get
        where = getattr(owner, "__module__", "another scheduler")
        warn_once(
            f"This work runs on {where}, not on a distributed.Client's scheduler, "
            "so dask_ccam.protect() does nothing for it"
        )


class protect(enable):
    """Keep every job that this process submits from waiting for a straggler, until :func:`disable`.

    It is :func:`enable`, and rescue for all other tasks too. A task that has not started moves. One that has
    gets a second copy, which is confined unless it is known to be pure. A write that can start over does so
    once its worker, silent for ``ccam.fence-after``, is known to be dead; any other effect is waited for. A
    peer-to-peer shuffle goes on without the straggler. Dear results get backups, so a worker that dies loses
    little progress, and a worker takes ``SIGTERM`` as notice.

    As a context manager, it puts things back as they were on leaving. Jobs that were submitted meanwhile
    stay protected. Blocks of several threads may overlap: it is on until the last has ended. The object
    after ``as`` has a ``report()`` of that block's work alone.

    See Also
    --------
    once, repeatable, restartable

    Examples
    --------
    >>> with protect() as job:  # doctest: +SKIP
    ...     dataset.to_zarr("anomalies.zarr")
    >>> job.report()  # doctest: +SKIP
    """

    _protects = True

    def __init__(self) -> None:
        read_seconds("fence-after")  # a bad setting is reported here, not at some later job
        self._jobs: dict[Scope, ProtectedJob] = {}
        super().__init__()

    def __enter__(self) -> ProtectedJob:
        job = self._jobs[self._enter()] = ProtectedJob(blocks.enter(), current_client())
        return job

    def __exit__(self, *exc_info: object) -> None:
        self._jobs.pop(self._leave()).end(current_client())

    def _prepare(self) -> None:
        labelled_graphs.acquire(CLIENTS, client.graph_label, start_installing, versions_agree)
        watched_schedulers.acquire(CLIENTS, _bypassed)
        super()._prepare()
        if client.graph_label():
            if not isinstance(dask.config.get("scheduler", ""), str | Client | None):
                dask.base.get_scheduler()  # another scheduler's client also has a `submit` of its own
            ensure_installed()
            take_digests()

    def _warn_of_expression_arrays(self) -> None:
        """They are rescued like any other graph."""

    def __repr__(self) -> str:
        return "<dask_ccam: jobs are protected until disable()>"
