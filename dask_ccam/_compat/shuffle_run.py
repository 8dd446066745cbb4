"""A worker's run of one of Dask's peer-to-peer shuffles, as far as keeping its shards needs it."""

from __future__ import annotations

import asyncio
import errno
import itertools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from dask.context import thread_state
from dask.typing import Key
from distributed import Worker
from distributed.shuffle._exceptions import P2POutOfDiskError, ShuffleClosedError
from distributed.utils import sync

from dask_ccam._compat.direct import raise_if_error

_IN_RUN = (
    "add_partition(data, partition_id)",
    "barrier(run_ids)",
    "get_output_partition(partition_id, key, ...)",
    "inputs_done()",
    "receive(data)",
    "send(address, shards)",
    "_comm_buffer",
    "_get_assigned_worker(i)",
    "_get_output_partition(partition_id, key, ...)",
    "_receive(data)",
    "_shard_partition(data, partition_id)",
    "_write_to_comm(data)",
)
PRIVATE_NAMES = (
    *(f"distributed.shuffle._core:ShuffleRun.{name}" for name in _IN_RUN),
    "distributed.shuffle._core:ShuffleSpec.create_run_on_worker(run_id, span_id, worker_for, plugin)",
    "distributed.shuffle._exceptions:ShuffleClosedError",
    "distributed.shuffle._worker_plugin:_ShuffleRunManager.get_with_run_id(shuffle_id, run_id)",
)

_HOOKS = "ccam_hooks"  # an attribute of the run
_serial = itertools.count()


class RunHooks(Protocol):
    """What stands around a run."""

    def add_partition(self, key: Key, shards: dict[str, Any]) -> None: ...
    async def send(self, share: str, send: Callable[[], Awaitable[None]]) -> None: ...
    async def inputs_done(self) -> None: ...
    async def barrier(self) -> bool: ...
    def receiving(self) -> AbstractContextManager[None]: ...
    async def source(self, share: str, key: Key) -> RunAdapter | None: ...
    async def close(self) -> None: ...


def is_undeliverable(error: BaseException) -> bool:
    """Whether the receiver is closing or out of reach."""
    return isinstance(error, OSError | ShuffleClosedError) and not isinstance(error, P2POutOfDiskError)


async def hooks_of(worker: Worker, shuffle_id: str, run_id: int) -> Any:
    plugin: Any = worker.plugins["shuffle"]
    return getattr(await plugin.shuffle_runs.get_with_run_id(shuffle_id, run_id), _HOOKS)


@dataclass(frozen=True)
class HookedSpec:
    """Goes to a worker in place of a shuffle's spec."""

    spec: Any
    hooks: Callable[[RunAdapter], RunHooks]

    def create_run_on_worker(self, run_id: int, **options: Any) -> Any:
        make = partial(self.spec.create_run_on_worker, **options)
        adapter = RunAdapter(make(run_id=run_id), make, options["plugin"].worker)
        adapter.hook(self.hooks(adapter))
        return adapter.run


class RunAdapter:
    """The steps of a run, one by one."""

    def __init__(self, run: Any, make: Callable[..., Any], worker: Worker) -> None:
        self.run, self.worker, self._make = run, worker, make
        self.id, self.run_id = run.id, run.run_id
        self.offload, self.close, self.raise_if_closed = run.offload, run.close, run.raise_if_closed
        self._send = run.send

    def hook(self, hooks: RunHooks) -> None:
        run, self._hooks = self.run, hooks
        barrier, inputs_done, receive, get_output = (
            run.barrier, run.inputs_done, run.receive, run.get_output_partition
        )  # fmt: skip

        def add_partition(data: Any, partition_id: Any) -> int:
            run.raise_if_closed()
            run.validate_data(data)
            try:
                hooks.add_partition(thread_state.key, run._shard_partition(data, partition_id))
            except OSError as error:
                raise P2POutOfDiskError if error.errno == errno.ENOSPC else error  # noqa: B904
            return run.run_id

        async def hooked_barrier(run_ids: list[int]) -> int:
            run.raise_if_closed()
            ours = all(run_id == run.run_id for run_id in run_ids) and await hooks.barrier()
            return run.run_id if ours else await barrier(run_ids)

        async def hooked_inputs_done() -> None:
            await hooks.inputs_done()
            await inputs_done()

        async def hooked_receive(data: Any) -> Any:
            with hooks.receiving():
                return await receive(data)

        def get_output_partition(partition_id: Any, key: Key, **options: Any) -> Any:
            run.raise_if_closed()
            source = self.in_loop(hooks.source, run._get_assigned_worker(partition_id), key)
            if source is None or source is self:
                return get_output(partition_id, key, **options)
            self.in_loop(source.run.flush_receive)
            return source.run._get_output_partition(partition_id, key, **options)

        async def close() -> None:
            await self.close()
            await hooks.close()
            # These refer to the run, which would then wait for the garbage collector.
            for name in replacements:
                vars(run).pop(name, None)

        replacements = {
            "add_partition": add_partition, "barrier": hooked_barrier, "inputs_done": hooked_inputs_done,
            "receive": hooked_receive, "get_output_partition": get_output_partition, "close": close,
            _HOOKS: hooks,
        }  # fmt: skip
        vars(run).update(replacements)
        run._comm_buffer.send = self._send_hooked

    async def _send_hooked(self, address: str, shards: list[Any]) -> dict[str, str]:
        async def send() -> None:
            raise_if_error(await self._send(address, shards))

        await self._hooks.send(address, send)
        return {"status": "OK"}

    @property
    def is_sent(self) -> bool:
        return self.run.transferred

    def in_loop(self, func: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """From a task's thread."""
        return sync(self.worker.loop, func, *args)

    async def push(self, shards: Mapping[str, Any]) -> None:
        """Dask's buffer takes nothing more once a barrier has been tried."""
        if self.run.transferred:
            await asyncio.gather(*(self._send_hooked(address, [shard]) for address, shard in shards.items()))
        else:
            await self.run._write_to_comm(shards)

    def for_another_share(self) -> RunAdapter:
        """A run that only receives. Its id names its folder."""
        return RunAdapter(self._make(run_id=f"{self.run_id}-{next(_serial)}"), self._make, self.worker)

    async def absorb(self, shards: list[Any]) -> None:
        await self.run._receive(shards)
