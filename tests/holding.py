"""Ways to hold up and break particular tasks on the workers of an in-process cluster."""

import asyncio
import contextlib

import dask.array as da
import numpy as np
from cluster_tools import until
from distributed.worker_state_machine import RescheduleEvent

from dask_ccam._protocol.marks import find_marked


def operands(rows=3, columns=2, inner=1, size=8, seed=0):
    """Two Dask arrays whose product has `rows` x `columns` blocks, and that product."""
    rng = np.random.default_rng(seed)
    a, b = rng.random((rows * size, inner * size)), rng.random((inner * size, columns * size))
    load = lambda x: da.from_array(x, chunks=size).map_blocks(np.copy)  # noqa: E731
    return load(a), load(b), a @ b


def mark_on(worker, key):
    spec = worker.state.tasks[key].run_spec
    task = find_marked(getattr(spec, "spec", spec))  # the agent wraps a task while it runs
    return task.mark if task else None


def plain_block(*blocks):
    """Match the tasks of these output blocks, and second copies of them."""
    return lambda key, mark: bool(mark) and mark.role == "panel" and mark.block in blocks


def role(*roles):
    return lambda key, mark: bool(mark) and mark.role in roles


def _executing(worker):
    """The innermost owner of `execute`, so that the agent sees a held task as running."""
    return worker.plugins["ccam"]._adapter if "ccam" in worker.plugins else worker


class Hold:
    """Stop matching tasks as they start, on any of the workers, until the block ends."""

    def __init__(self, workers, matches):
        self.held = []
        self.free = asyncio.Event()
        self._workers = workers
        self._matches = matches

    def __enter__(self):
        for worker in self._workers:
            host = _executing(worker)
            host.execute = self._holding(worker, host.execute)
        return self

    def __exit__(self, *error):
        self.free.set()

    def _holding(self, worker, execute):
        async def held(key, *, stimulus_id):
            if not self.free.is_set() and self._matches(key, mark_on(worker, key)):
                self.held.append((worker, key))
                await self.free.wait()
                # A task that had really started would have read its inputs before they could be dropped.
                if any(dep.state != "memory" for dep in worker.state.tasks[key].dependencies):
                    return RescheduleEvent(key=key, stimulus_id=stimulus_id)
            return await execute(key, stimulus_id=stimulus_id)

        return held


def sabotage(workers, matches, action):
    """Call `await action(worker, key)` before each matching task starts."""

    def wrap(worker, execute):
        async def sabotaged(key, *, stimulus_id):
            if matches(key, mark_on(worker, key)):
                await action(worker, key)
            return await execute(key, stimulus_id=stimulus_id)

        return sabotaged

    for worker in workers:
        worker.execute = wrap(worker, worker.execute)


async def die(worker, key):
    """Leave the way a killed process does, without a goodbye."""
    worker.batched_stream.comm.abort()
    await asyncio.Event().wait()


@contextlib.contextmanager
def frozen(worker):
    """Make a worker act as a stopped process: it says nothing, serves nothing and starts nothing."""
    thawed, unsent = asyncio.Event(), []
    send, get_data, heartbeat = (
        worker.batched_send,
        worker.handlers["get_data"],
        worker.periodic_callbacks["heartbeat"],
    )

    async def serve_later(comm, **kwargs):
        await thawed.wait()
        return await get_data(comm, **kwargs)

    worker.batched_send, worker.handlers["get_data"] = unsent.append, serve_later
    heartbeat.stop()
    try:
        with Hold([worker], lambda key, mark: True):
            yield
    finally:
        worker.batched_send, worker.handlers["get_data"] = send, get_data
        for message in unsent:
            send(message)
        heartbeat.start()
        thawed.set()


@contextlib.asynccontextmanager
async def frozen_with_last_copies(scheduler, hold):
    """Freeze the worker of the first held task, once only it has that task's inputs.

    Dask's memory manager may drop the originals of what a worker has fetched.
    """
    await until(lambda: hold.held)
    worker, key = hold.held[0]
    task, ws = scheduler.tasks[key], scheduler.workers[worker.address]
    await until(lambda: all(ws in dep.who_has for dep in task.dependencies))
    for dep in task.dependencies:
        for other in dep.who_has - {ws}:
            scheduler.request_remove_replicas(other.address, [dep.key], stimulus_id="test")
    with frozen(worker):
        await until(lambda: task.processing_on is not ws)
        hold.free.set()
        yield
