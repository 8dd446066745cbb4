"""The moments before the scheduler lets go of a worker or of a client's keys. A plugin hears only later."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Protocol

from dask.typing import Key
from distributed.scheduler import Scheduler, TaskState, WorkerState

from dask_ccam._compat.patches import Patches

PRIVATE_NAMES = (
    "distributed.scheduler:Scheduler._client_releases_keys(keys, cs, recommendations)",
    "distributed.scheduler:Scheduler.remove_worker(address, stimulus_id=, expected=, ...)",
    "distributed.scheduler:TaskState.suspicious",
)


class DepartureHooks(Protocol):
    """They never raise."""

    async def before_retirement(self, ws: WorkerState) -> None: ...

    def worker_leaving(self, ws: WorkerState, expected: bool) -> Iterable[TaskState]:
        """Returns those of its tasks that its end is not held against."""

    def last_client_leaves(self, tasks: list[TaskState], client: str) -> None: ...


@contextlib.contextmanager
def innocent(tasks: Iterable[TaskState]) -> Iterator[None]:
    """A death of their worker in this block is not held against these tasks."""
    before = {ts: ts.suspicious for ts in tasks}
    for ts in before:
        ts.suspicious = -1
    try:
        yield
    finally:
        for ts, deaths in before.items():
            ts.suspicious = deaths


def hook_departures(s: Scheduler, patches: Patches, hooks: DepartureHooks) -> None:
    remove_worker, release_keys = s.remove_worker, s._client_releases_keys

    @functools.wraps(remove_worker)
    async def remove_announced(address: str, *, expected: bool = False, **options: Any) -> Any:
        if expected and address in s.workers:
            await hooks.before_retirement(s.workers[address])
        with innocent(hooks.worker_leaving(s.workers[address], expected) if address in s.workers else ()):
            return await remove_worker(address, expected=expected, **options)

    def release_announced(keys: Collection[Key], cs: Any, recommendations: Any) -> None:
        if last := [ts for key in keys if (ts := s.tasks.get(key)) and ts.who_wants == {cs}]:
            hooks.last_client_leaves(last, cs.client_key)
        release_keys(keys=keys, cs=cs, recommendations=recommendations)

    patches.set(s, "remove_worker", remove_announced)
    if "unregister" in s.handlers:
        patches.put(s.handlers, "unregister", remove_announced)
    patches.set(s, "_client_releases_keys", release_announced)
