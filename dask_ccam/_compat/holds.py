"""Ready tasks that are kept from the workers on purpose.

Dask has no state for those. They rest in `no-worker`, where it would report and time out a lack of workers.
"""

from __future__ import annotations

from enum import Enum

from distributed.scheduler import TaskState

PRIVATE_NAMES = ("distributed.scheduler:TaskGroup.states", "distributed.scheduler:TaskPrefix.states")


class Hold(Enum):
    """Why a ready task is kept back."""

    FEATURE = "a feature will deliver it, or let it start"
    PIN = "it only keeps its input in memory"
    DECODE = "a race may yet give its result"
    DEADLY = "it is a side task whose worker died, and is about to be failed"
    BARRED = "it would repeat an effect, so the side tasks that need it are failed"
    HOME = "the one worker that may run it is silent"
    COPY = "its second copy's result is being filed"
    EARLIER = "an earlier attempt may still be running"
    INPUT = "it is not yet known where a stranded input turns up"
    AGENT = "no worker that may run it has an agent yet"


# No event ends these, so each review tries their tasks again.
POLLED = frozenset({Hold.BARRED, Hold.HOME, Hold.COPY, Hold.EARLIER, Hold.INPUT, Hold.AGENT})


def _count_as_waiting(ts: TaskState, count: int) -> None:
    for counts in (ts.group.states, ts.prefix.states):
        counts["waiting"] += count
        counts["no-worker"] -= count


class Holds:
    """The reason for each hold. For as long as it lasts, the dashboard counts the task as waiting."""

    def __init__(self) -> None:
        self.reasons: dict[TaskState, Hold] = {}

    def add(self, ts: TaskState, reason: Hold) -> None:
        if ts not in self.reasons:
            _count_as_waiting(ts, 1)
        self.reasons[ts] = reason

    def discard(self, ts: TaskState) -> None:
        if self.reasons.pop(ts, None):
            _count_as_waiting(ts, -1)

    def polled(self) -> list[TaskState]:
        return [ts for ts, reason in self.reasons.items() if reason in POLLED]

    def clear(self) -> None:
        for ts in list(self.reasons):
            self.discard(ts)
