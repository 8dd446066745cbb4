"""Whose the leases of Dask's locks and semaphores are, which Dask does not record."""

from __future__ import annotations

import uuid
from types import SimpleNamespace

import distributed.semaphore
from distributed import Scheduler

PRIVATE_NAMES = (
    "distributed.semaphore:uuid",
    "distributed.semaphore:SemaphoreExtension.release",
)


def sign_leases(signature: str) -> None:
    """Start the id of each lease that this process takes with `signature`."""
    signed = SimpleNamespace(uuid4=lambda: SimpleNamespace(hex=signature + uuid.uuid4().hex))
    distributed.semaphore.uuid = signed  # type: ignore[assignment]


def free_leases(scheduler: Scheduler, signatures: tuple[str, ...]) -> None:
    semaphores = scheduler.extensions.get("semaphores")
    for name, leases in list(semaphores.leases.items()) if semaphores else ():
        for lease in [lease for lease in leases if lease.startswith(signatures)]:
            semaphores.release(name, lease)  # type: ignore[union-attr]
