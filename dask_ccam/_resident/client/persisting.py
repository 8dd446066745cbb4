"""Put a collection on the workers, and wait until its parity is beside it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakValueDictionary

import dask
from dask.typing import Key
from distributed import Client, Future, futures_of

from dask_ccam._clock import new_id
from dask_ccam._resident.client.placing import place
from dask_ccam._resident.memory import WorkerMemory, parity_bytes, require_capacity
from dask_ccam._resident.spec import DataLost, PersistedSpec

_with_parity: WeakValueDictionary[tuple[str, Key], Future] = WeakValueDictionary()


def has_parity(client: Client, key: Key) -> bool:
    """Whether `persist` has put parity beside this chunk."""
    known = _with_parity.get((client.id, key))
    return known is not None and not known.cancelled()  # a restart cancels it, and its key can come back


def _map_members(func: Callable[[Any], Any], x: Any) -> Any:
    """The same lists, tuples and dicts, around `func` of each collection and future."""
    if isinstance(x, Future) or dask.is_dask_collection(x):
        return func(x)
    if type(x) is dict:
        return {name: _map_members(func, item) for name, item in x.items()}
    if type(x) in (list, tuple):
        return type(x)(_map_members(func, item) for item in x)
    raise TypeError(
        f"persist takes Dask collections and futures, alone or in a list, tuple or dict, not "
        f"{type(x).__name__}. For data on the client, use client.scatter or dask.array.from_array first."
    )


def _members(x: Any) -> list[Any]:
    found: list[Any] = []
    _map_members(found.append, x)
    return found


def start(client: Client, x: Any) -> Any:
    """`x` with each collection persisted by Dask."""
    collections = [member for member in _members(x) if not isinstance(member, Future)]
    persisted = iter(client.persist(collections) if collections else ())
    return _map_members(lambda member: member if isinstance(member, Future) else next(persisted), x)


def futures_in(x: Any) -> list[Future]:
    return list({future.key: future for member in _members(x) for future in futures_of(member)}.values())


def _array_shape(x: Any) -> tuple[int, ...] | None:
    # Asked of the type: a dataframe's shape is lazy, and a delayed value has every attribute.
    is_array = hasattr(type(x), "chunks") and hasattr(type(x), "shape")
    return tuple(map(int, x.shape)) if is_array and all(size == size for size in x.shape) else None


async def _largest(client: Client, futures: list[Future]) -> int:
    try:
        sizes = await client.scheduler.nbytes(keys=[future.key for future in futures], summary=False)
    except KeyError:  # one has just been lost, which is reported once the client has heard of it
        return 0
    return max(sizes.values())


async def add_parity(
    client: Client, x: Any, redundancy: int, patience: float, rescue: bool, memory: Collection[WorkerMemory]
) -> None:
    """Wait for the chunks of `x`, and then for their parity."""
    if not (futures := futures_in(x)):
        return
    await require_finished(futures)
    if memory and redundancy:
        needed = parity_bytes(await _largest(client, futures), 1, redundancy)
        require_capacity(memory, needed, "The parity of the largest chunk", "Use smaller chunks")
    spec = PersistedSpec(
        [future.key for future in futures], _array_shape(x) or (len(futures),), redundancy, rescue
    )
    name = f"persisted-{new_id()[:16]}"
    await place(client, name, spec, patience, "Coding", lambda _: require_finished(futures))
    _with_parity.update({(client.id, future.key): future for future in futures if redundancy})


async def require_finished(futures: list[Future]) -> None:
    """Wait for the futures, and raise what one of them raised."""
    for future in futures:
        if not future.done():
            await future.exception()  # `distributed.wait` would go through the default client
        if future.cancelled():
            raise DataLost(f"the chunk {future.key!r} was cancelled or lost before it had parity")
        if future.status == "error":
            await future
