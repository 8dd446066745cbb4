"""Code a group's blocks when the first is about to run, among those that the job needs by then."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._protocol.marks import Mark
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.race.races import RACE, Races
from dask_ccam._scheduler.tasks import Note, TaskRecord

_DECIDED = Note[bool]()  # so that a block which is only moved is not coded again


@dataclass(eq=False)
class CodedGroups(Part, Extension, ABC):
    """Collects the needed blocks of each of a feature's groups, and starts the group's races once."""

    races: Races

    def __post_init__(self) -> None:
        self.undecided: defaultdict[Hashable, dict[TaskState, None]] = defaultdict(dict)
        self._starting: dict[Hashable, list[TaskState]] = {}  # with the ready tasks that asked for that

    @abstractmethod
    def group_of(self, ts: TaskState, mark: Mark | None) -> Hashable | None:
        """None unless the task gives a block that may be coded."""

    @abstractmethod
    def start(self, blocks: list[TaskState]) -> None:
        """Start the races of these blocks of one group, if they are to have any."""

    def admit(self, submitted: Sequence[TaskState], marked: Sequence[tuple[TaskState, Mark]]) -> None:
        for ts, _ in marked:
            if ts.state in UNFINISHED:
                self.transition(ts, self.tasks.record(ts), ts.state, "waiting")

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if record.side or (group := self.group_of(ts, record.mark)) is None:
            return
        if finish == "waiting":
            if record.protected and RACE not in record.notes and _DECIDED not in record.notes:
                self.undecided[group][ts] = None
        elif finish not in UNFINISHED:
            if finish != "released" or not (ts.waiters or ts.who_wants):
                record.notes.pop(_DECIDED, None)
            self._leave(ts, group)

    def exempt(self, ts: TaskState) -> None:
        """Another feature stands in for this block, so it is not coded."""
        record = self.tasks.record(ts)
        record.notes[_DECIDED] = True
        self._leave(ts, self.group_of(ts, record.mark))

    def _leave(self, ts: TaskState, group: Hashable) -> None:
        if blocks := self.undecided.get(group):
            blocks.pop(ts, None)
            if not blocks:
                del self.undecided[group]

    def begin(self, block: TaskState, ready: TaskState) -> bool:
        """A task of the block is ready. True if its group is about to start, after which it is retried."""
        group = self.group_of(block, self.tasks.record(block).mark)
        if block not in self.undecided.get(group, ()):
            return False
        if group not in self._starting:
            self.defer(partial(self._start, group))
        self._starting.setdefault(group, []).append(ready)
        return True

    def _start(self, group: Hashable) -> None:
        held, blocks = self._starting.pop(group, []), list(self.undecided.pop(group, ()))
        for ts in blocks:
            self.tasks.record(ts).notes[_DECIDED] = True
        if blocks:
            self.start(blocks)
        self.adapter.retry_held(held)

    def stand_down(self) -> None:
        self.undecided.clear()
        self._starting.clear()

    def leftovers(self) -> list[object]:
        return [*self.undecided]
