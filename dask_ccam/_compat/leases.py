"""Whose the leases of Dask's locks and semaphores are, which Dask does not record."""

from __future__ import annotations

import uuid
from types import SimpleNamespace

import distributed.semaphore
from distributed import Scheduler

from dask_ccam._compat.patches import Patches, ProcessPatches

PRIVATE_NAMES = (
    "distributed.semaphore:uuid",
    "distributed.semaphore:SemaphoreExtension.release(name, lease_id, ...)",
)


@ProcessPatches
def signed_leases(patches: Patches, signature: str) -> None:
    """Start the id of each lease that this process takes with `signature`."""
    signed = SimpleNamespace(uuid4=lambda: SimpleNamespace(hex=signature + uuid.uuid4().hex))
    patches.set(distributed.semaphore, "uuid", signed)


def leases_of(scheduler: Scheduler, signatures: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each with the name of its lock or semaphore."""
    semaphores = scheduler.extensions.get("semaphores")
    held = semaphores.leases.items() if semaphores else ()
    return [(name, lease) for name, leases in held for lease in leases if lease.startswith(signatures)]


def free_leases(scheduler: Scheduler, signatures: tuple[str, ...]) -> None:
    for name, lease in leases_of(scheduler, signatures):
        scheduler.extensions["semaphores"].release(name, lease)


def has_leases(scheduler: Scheduler) -> bool:
    semaphores = scheduler.extensions.get("semaphores")
    return bool(semaphores and any(semaphores.leases.values()))
