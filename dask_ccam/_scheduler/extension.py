"""How a feature joins the core.

A feature's `extension(plugin)` function builds its `Extension`s, each from those parts of the plugin that it
needs: `tasks` to keep notes on a task and to have it looked after, `side` to run tasks of its own and
have a result adopted, `races` for any k of n, and so on.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._compat.scheduler import Placement
from dask_ccam._protocol.marks import Mark
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._scheduler.tasks import Submission, TaskRecord


class Extension:
    """A feature's part on the scheduler. An error in any method makes running jobs finish as plain Dask."""

    handlers: Mapping[str, Callable[..., Any]] = MappingProxyType({})  # requests that it answers
    # Those that the workers answer: "module:name" of a coroutine function, which also gets a `WorkerAdapter`.
    worker_handlers: Mapping[str, str] = MappingProxyType({})
    worker_modules: Sequence[str] = ()  # imported ahead; in a job the stall would look like a fault

    # These run inside the scheduler's transitions: record there, and change state through `defer`.

    def receive(self, submission: Submission, label: str) -> None:
        """A graph has arrived under this stimulus id. Say in `submission` how much of it is looked after."""

    def open_account(self, submission: Submission, submitted: Sequence[TaskState]) -> None:
        """Some of the graph's tasks are looked after, so it may need a `job`."""

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        """A graph has arrived, and none of its new tasks has started. `marked` are its new marked tasks."""

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        """A followed task is ready. HOLD keeps it back until `retry_held`; None leaves it to the core."""
        return None

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        """A followed task has changed state; see `TrackedTasks.follow`."""

    def made(self, ts: TaskState, record: TaskRecord, seconds: float) -> None:
        """A task of the user's has finished, and took so long."""

    def last_client_leaves(self, tasks: Sequence[TaskState], client: str) -> None:
        """The one client that wants these is about to release them."""

    def can_unpack(self, barrier: TaskState) -> bool:
        """Whether an output of this shuffle can be read again, from workers in good standing."""
        return False

    # These run outside them.

    def rescue(self, ts: TaskState) -> bool:
        """A straggler holds up this task or its result. True if the feature replaces it in its own way.

        It is asked at every review for as long as that lasts, also where the task cannot be run again.
        """
        return False

    def input_changed(self, ts: TaskState) -> Callable[[], None] | None:
        """A task has changed this result in place. If the feature has kept it, a call that gets rid of it."""
        return None

    def to_save(self, ws: WorkerState) -> Collection[TaskState]:
        """The results that are to be had elsewhere, though nothing waits for them yet."""
        return ()

    def must_keep(self, key: Key, worker: str) -> bool:
        """Whether this replica is to stay, though Dask's memory manager would drop it."""
        return False

    async def before_start(self, ts: TaskState, worker: str) -> None:
        """A write that can start over is about to get its permit."""

    def survives(self, ts: TaskState, workers: Collection[WorkerState]) -> bool | None:
        """Whether the feature's data outlives the loss of this result with these workers; None if not its."""
        return None

    def tick(self) -> None:
        """Called 25 times a second while a job runs, and otherwise five times."""

    def worker_added(self, address: str) -> None: ...

    async def before_retirement(self, ws: WorkerState) -> None:
        """Dask has moved a worker's results, and is about to remove it."""

    def worker_leaving(self, ws: WorkerState, expected: bool) -> Collection[TaskState]:
        """It is about to be removed, with all that it has. Returns the tasks that are not to blame."""
        return ()

    def worker_removed(self, address: str) -> None: ...

    def client_removed(self, client: str) -> None: ...

    def describe(self, snapshot: Snapshot) -> None:
        """Add the feature's rows to a report."""

    def stand_down(self) -> None:
        """The plugin has failed, or is leaving. Forget the running jobs, as far as Dask can finish them."""

    def clear(self) -> None:
        """The cluster restarts, or the plugin is leaving. Drop all data."""

    def close(self) -> None:
        """The plugin has left. Undo every patch."""

    def leftovers(self) -> list[object]:
        """State that belongs to a job, of which there is none once all jobs are gone."""
        return []
