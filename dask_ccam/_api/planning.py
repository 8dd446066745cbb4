"""The steps that `matmul` and the rewrite both take between a product and its layer."""

from __future__ import annotations

import math
import sys
import warnings
from typing import TYPE_CHECKING

from dask_ccam._api.options import LossError, note_group
from dask_ccam._products.client.plan import Plan, Settings, require_room, smallest_task
from dask_ccam._products.client.product import Product

if TYPE_CHECKING:
    from distributed import Client

# Any worker has room for this much, so smaller tasks need no question to the scheduler.
_ALWAYS_FITS = 128 * 2**20
_PASSED_OVER = ("dask", "dask_ccam", "contextlib")

_warned: set[str] = set()


def check_promises(plan: Plan) -> None:
    """Warn of an explicit redundancy that is not honoured; raise if more than that is to be lost."""
    settings = plan.settings
    if not settings.enabled or settings.redundancy == "auto" or not plan.product.flops:
        return
    if settings.redundancy and plan.reason:
        warn(f"redundancy={settings.redundancy} cannot be honoured for this product: {plan.reason}")
        return
    # Without parity the product has no groups, and any of its blocks is one too many to lose.
    k = math.prod(plan.group_shape if plan.redundancy else plan.product.grid[-2:])
    check_losses(
        settings, k * (1 + settings.parities) if settings.code == "replication" else k + settings.parities
    )


def check_losses(settings: Settings, n: int) -> None:
    """Raise if `lose_blocks` takes more from a group of n coded blocks than the redundancy covers."""
    if not settings.lost:
        return
    note_group(n)
    lost = [index for index in settings.lost if index < n]
    if len(lost) > settings.parities:
        raise LossError(
            f"lose_blocks loses the blocks {lost} of a group, but the redundancy is {settings.redundancy}"
        )


def require_room_on_workers(product: Product) -> None:
    """Refuse a product whose smallest task would kill every worker that it is tried on.

    An async client cannot ask while an array is being built, and knows of no workers.
    """
    if smallest_task(product) > _ALWAYS_FITS and (client := current_client()) is not None:
        limits = [worker["memory_limit"] for worker in client.scheduler_info(-1).get("workers", {}).values()]
        if limits and all(limits):
            require_room(product, max(limits), "the largest worker's memory limit")


def install_if_on_cluster(required: bool = True) -> bool:
    """A cluster of another version raises, or gives False where plain Dask will do."""
    if (client := current_client()) is None:
        return True
    from dask_ccam._api.install import ensure_installed

    return ensure_installed(client, required)


def current_client() -> Client | None:
    if "distributed" not in sys.modules:
        return None
    from distributed import Client

    try:
        return Client.current()
    except ValueError:
        return None


def warn(message: str) -> None:
    """Warn, pointing at the first frame that is neither this package's nor Dask's."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _PASSED_OVER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warn(message)
