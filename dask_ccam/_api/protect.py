"""`protect`."""

from __future__ import annotations

from dask_ccam._api.install import ensure_installed, start_installing, take_digests, versions_agree
from dask_ccam._api.rewrite import enable
from dask_ccam._compat.client import labelled_graphs
from dask_ccam._compat.patches import CLIENTS
from dask_ccam._config import read_seconds
from dask_ccam._protect import client


class protect(enable):
    """Keep every job that this process submits from waiting for a straggler, until :func:`disable`.

    It is :func:`enable`, and rescue for all other tasks too. A task that has not started moves. One that has
    gets a second copy, which is confined unless it is known to be pure. A write that can start over does so
    once its worker, silent for ``ccam.fence-after``, is known to be dead; any other effect is waited for. A
    peer-to-peer shuffle goes on without the straggler. Dear results get backups, so a worker that dies loses
    little progress, and a worker takes ``SIGTERM`` as notice.

    As a context manager, it puts things back as they were on leaving. Jobs that were submitted meanwhile
    stay protected. Blocks of several threads may overlap: it is on until the last has ended.

    See Also
    --------
    once, repeatable, restartable

    Examples
    --------
    >>> with protect():  # doctest: +SKIP
    ...     dataset.to_zarr("anomalies.zarr")
    """

    _protects = True

    def __init__(self) -> None:
        read_seconds("fence-after")  # a bad setting is reported here, not at some later job
        super().__init__()

    def _prepare(self) -> None:
        labelled_graphs.acquire(CLIENTS, client.graph_label, start_installing, versions_agree)
        super()._prepare()
        if client.graph_label():
            ensure_installed()
            take_digests()

    def _warn_of_expression_arrays(self) -> None:
        """They are rescued like any other graph."""

    def __repr__(self) -> str:
        return "<dask_ccam: jobs are protected until disable()>"
