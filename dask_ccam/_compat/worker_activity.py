"""What a worker is doing this instant, which Dask's heartbeats tell only later."""

from __future__ import annotations

from distributed import Worker

PRIVATE_NAMES = (
    "distributed.worker_state_machine:WorkerState.executing",
    "distributed.worker_state_machine:WorkerState.transfer_incoming_count",
)


def activity(dask_worker: Worker) -> tuple[str, bool]:
    """The keys of the tasks that a worker runs, and whether it is fetching data."""
    state = dask_worker.state
    return "".join(str(task.key) for task in state.executing), state.transfer_incoming_count > 0
