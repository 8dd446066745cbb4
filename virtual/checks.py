"""What must hold after every step of a run, and once its jobs are gone."""

from __future__ import annotations

import asyncio
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Scheduler, Worker
from distributed.shuffle._exceptions import P2PConsistencyError

from dask_ccam._protocol.messages import NAME

_BROKEN_WORKER = ("invalid-worker-transition", "invalid-worker-task-state", "worker-fail-hard")


def is_unexplained(error: BaseException) -> bool:
    """By a fault."""
    return not isinstance(error, OSError | asyncio.CancelledError | P2PConsistencyError)


class SchedulerCheck:
    """Dask's invariants after each step that has moved a task, and the plugin's after every one."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._transitions = scheduler, 0

    def __call__(self) -> None:
        scheduler = self._scheduler
        joining = scheduler.workers.keys() != scheduler.stream_comms.keys()  # which Dask's check would refuse
        if self._transitions != scheduler.transition_counter and not joining:
            self._transitions = scheduler.transition_counter
            scheduler.validate_state()
        plugin: Any = scheduler.plugins.get(NAME)
        if plugin and not plugin.boundary.errors:  # one leaves it half way, and is raised at the end
            plugin.validate_state()


class WorkerCheck:
    """Dask's invariants after each step that has moved one of a worker's tasks."""

    def __init__(self, worker: Worker) -> None:
        self._state, self._transitions = worker.state, 0

    def __call__(self) -> None:
        if self._transitions != self._state.transition_counter:
            self._transitions = self._state.transition_counter
            self._state.validate_state()


class LoggedErrors(logging.Handler):
    """Collects the exceptions that Dask logs and carries on from, except those that a fault explains."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1] and is_unexplained(record.exc_info[1]):
            self.errors.append(record.exc_info[1])


@contextmanager
def quiet() -> Iterator[None]:
    """Faults make Dask log a lot. What matters of that, the cluster collects."""
    loggers = [
        logging.getLogger(name) for name in ("distributed", "distributed.client", "dask_ccam", "tornado")
    ]
    before = [(logger.handlers, logger.propagate, logger.level) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [logging.NullHandler()], False
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, (logger.handlers, logger.propagate, level) in zip(loggers, before):
            logger.setLevel(level)


def leftovers(scheduler: Scheduler, workers: list[Worker]) -> list[object]:
    plugin: Any = scheduler.plugins.get(NAME)
    on_workers = [key for worker in workers if worker.address in scheduler.workers for key in worker.data]
    return [*scheduler.tasks, *on_workers, *(plugin.leftovers() if plugin else ())]


def raise_errors(scheduler: Scheduler) -> None:
    """Those that the plugin or a worker has survived."""
    plugin: Any = scheduler.plugins.get(NAME)
    if plugin and plugin.boundary.errors:
        raise plugin.boundary.errors[0]
    for topic in _BROKEN_WORKER:
        assert not scheduler.get_events(topic), scheduler.get_events(topic)
    transitions: Any = scheduler.get_events("transitions")
    assert not [event for _, event in transitions if event["action"] == "scheduler-transition-failed"]
