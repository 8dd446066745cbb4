"""The steps that `matmul` and the rewrite both take between a product and its layer."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from dask_ccam._graph.plan import Plan, Settings, plan, require_room, smallest_task
from dask_ccam._graph.product import Product

if TYPE_CHECKING:
    from distributed import Client

# Any worker has room for this much, so smaller tasks need no question to the scheduler.
_ALWAYS_FITS = 128 * 2**20


class TooManyLosses(ValueError):
    """`lose_blocks` withholds more blocks of a group than its redundancy."""


def plan_or_warn(product: Product, settings: Settings) -> Plan:
    planned = plan(product, settings)
    if not settings.enabled or settings.redundancy == "auto" or not product.flops:
        return planned
    if settings.redundancy and planned.reason:
        warn(
            f"redundancy={settings.redundancy} cannot be honoured, so this product has no parity: {planned.reason}"
        )
        return planned
    k = planned.group_shape[0] * planned.group_shape[1]
    lost = [index for index in settings.lost if index < k + settings.redundancy]
    if len(lost) > settings.redundancy:
        raise TooManyLosses(
            f"lose_blocks loses {len(lost)} blocks of a group ({lost}), but the redundancy is {settings.redundancy}"
        )
    return planned


def require_room_on_workers(product: Product) -> None:
    """Refuse a product whose smallest task would kill every worker that it is tried on."""
    if smallest_task(product) > _ALWAYS_FITS and (client := current_client()) is not None:
        limits = [worker["memory_limit"] for worker in client.scheduler_info(-1).get("workers", {}).values()]
        if limits and all(limits):
            require_room(product, max(limits), "the largest worker's memory limit")


def install_now_and_on_use() -> Callable[[], None]:
    """Install the plugin. The result does so again, should the array meet a client that came later."""
    seen = None

    def install_on_new_client() -> None:
        nonlocal seen
        client = current_client()
        if client is not None and client.id != seen:
            seen = client.id
            from dask_ccam._api.install import ensure_installed

            ensure_installed(client)

    install_on_new_client()
    return install_on_new_client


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
    inside = tuple(
        os.path.dirname(str(sys.modules[name].__file__)) + os.sep for name in ("dask", "dask_ccam")
    )
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(inside):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
