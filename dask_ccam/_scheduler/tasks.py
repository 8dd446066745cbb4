"""Which tasks the plugin looks after, and the one record that it keeps of each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._effects.identity import Identity
from dask_ccam._protocol.blocks import Blocks
from dask_ccam._protocol.marks import Mark, find_marked
from dask_ccam._protocol.messages import Findings
from dask_ccam._scheduler.accounts import JobAccount

T = TypeVar("T")
OnDone = Callable[[Key, bool], None]

AttemptState = Literal[
    "asking",  # it has yet to get its permit, so it has surely not started
    "preparing",  # it has that for the user's code, and has yet to get one for the write that follows
    "free",  # it has its permit or needs none, so it may have started
    "repeating",  # it runs a task again for the plugin's sake alone
    "confined",  # it does that in a fork, where it can have no effect
    "withdrawn",  # the plugin has taken its task away, but it may still be running and having effects
    "cancelled",  # the user or Dask has
]


class Note(Generic[T]):
    """The name under which one part or feature keeps a `T` in the record of a task."""


class Notes(Protocol):
    """A dict in which each `Note` has a value of its own type."""

    def __contains__(self, note: Note[Any], /) -> bool: ...
    def __getitem__(self, note: Note[T], /) -> T: ...
    def __setitem__(self, note: Note[T], value: T, /) -> None: ...
    def get(self, note: Note[T], /) -> T | None: ...
    def setdefault(self, note: Note[T], value: T, /) -> T: ...
    def pop(self, note: Note[T], default: None, /) -> T | None: ...


@dataclass(eq=False, slots=True)
class Submission:
    """One graph that a client sent."""

    whole: bool = False  # every task in it is protected, and not only what marked ones lead to
    fence_after: float | None = None  # the silence after which a worker may be ended for its sake
    unfinished: int = 0  # of its tracked tasks
    client: str = ""
    blocks: Blocks = ()
    job: JobAccount | None = None


@dataclass(slots=True)
class SideTask:
    """What the plugin wants of a task of its own."""

    home: str | None = None
    wanted: bool = False
    on_done: OnDone | None = None
    adopt_as: Key | None = None  # then it is done only once adopted
    parts: Sequence[Key] = ()  # its value is a list, with an item for each of these to adopt
    identical: bool = False  # its value is the target's, bit for bit, so other holders may keep theirs
    pin: bool = False
    reads: bool = True  # false of a pin to which a result that only a straggler has is as good as any
    for_user: bool = False  # it restores lost data, so what it needs runs again as it would for Dask
    repeats: Key | None = None  # the task whose code it runs
    findings: Findings | None = None  # while it awaits adoption
    job: JobAccount | None = None  # that it works for
    nbytes: int = 0  # that its job is charged for, while it is in memory


@dataclass(slots=True)
class Version:
    """What a result came out as, and who has read it so."""

    digest: int | None = None  # from before anything read it
    readers: dict[Submission, set[Key]] = field(default_factory=dict)  # if it has, or may get, several
    escaped: bool = False  # to a client, a job that is over, or a task that the plugin does not look after
    untouched: bool = False  # it was made again, and no unknown code has been given it since
    watched: bool = False  # it must not change, so any reader takes its digest first
    differed: bool = False  # it has been computed again, and was not shown to be the same


@dataclass(slots=True)
class TaskAttempt:
    """One sending of a task to a worker."""

    worker: str
    id: int
    sent: float
    watched: bool  # by an agent, which carries out its orders
    state: AttemptState = "free"
    announces: bool = False  # its write
    checks: bool = False  # inputs that are lent


@dataclass(eq=False, slots=True)
class TaskRecord:
    """All that the plugin knows of one task. It is dropped when the scheduler forgets the task."""

    mark: Mark | None
    submission: Submission
    protected: bool = False  # whenever it is needed, and not only for the sake of a descendant
    rescue: bool = True
    followed: bool = False  # by a feature, which then has a say in its placing and hears of its transitions
    side: SideTask | None = None
    attempt: TaskAttempt | None = None  # the one that the scheduler is waiting for
    notes: Notes = field(default_factory=dict[Any, Any])
    # Placement
    queues: bool = False  # it waits on the scheduler for a free thread
    urgent: bool = False  # a second copy waits for it, so it skips the queue
    destination: WorkerState | None = None  # for when it is next placed
    avoid: frozenset[str] = frozenset()  # workers on which it has failed, or has been overtaken
    # Effects
    identity: Identity | None = None
    has_started: bool = False  # some attempt that was not confined may have
    shown_pure: bool = False  # its unknown code, by a confined run
    spoiled: str = ""  # why it gets no further copy
    failed_copies: int = 0
    instead: bytes | None = None  # the outcome of an attempt that a shuffle's restart took from it
    follows_effects: bool = False  # it or an ancestor may have some
    # Its job's progress
    counted_in: JobAccount | None = None
    owed: Literal["", "step", "result"] = ""  # as what it is still pending there
    # Timing
    hit: bool = False  # it has met a straggler
    progress: float | None = None  # the share of it that was done by then
    # Its result
    receipt: bytes | None = None  # its pickled result, if that is small: a write need not run again
    keeps_receipt: bool = False  # beyond its result, whatever its size
    old_receipt: bytes | None = None  # of a result that has been released
    version: Version | None = None
    seen_made: bool = False  # so each of its readers is known

    @property
    def adopt_as(self) -> Key | None:
        return self.side.adopt_as if self.side else None

    @property
    def lasting_receipt(self) -> bytes | None:
        """The receipt, if it is worth keeping for as long as the task is known."""
        if self.receipt is None or len(self.receipt) <= tuning.SMALLEST_RECEIPT or self.keeps_receipt:
            return self.receipt
        return self.receipt if self.has_effects else None

    @property
    def has_effects(self) -> bool:
        """As far as is known."""
        return bool(self.spoiled or (self.identity and self.identity.verdict == "effects"))

    @property
    def awaits_permit(self) -> bool:
        return self.attempt is not None and self.attempt.state == "asking"

    @property
    def is_preparing(self) -> bool:
        return self.attempt is not None and self.attempt.state == "preparing"

    @property
    def is_repeating(self) -> bool:
        return self.attempt is not None and self.attempt.state in ("repeating", "confined")

    @property
    def heavy(self) -> bool:
        return self.mark is not None and (self.mark.primary or self.mark.role == "parity")


def mark_of(ts: TaskState) -> Mark | None:
    task = find_marked(ts.run_spec)
    return task.mark if task else None


class TrackedTasks:
    """Marked tasks, what follows from them, and what those wait for."""

    def __init__(self) -> None:
        self.records: dict[TaskState, TaskRecord] = {}
        self.active: dict[TaskState, TaskRecord] = {}  # those that are unfinished and in the plugin's care
        self.heavy = 0  # of the active ones
        self.on_forget: set[Callable[[], None]] = set()  # called for each task of the user's
        self._blank = TaskRecord(None, Submission())

    def record(self, ts: TaskState) -> TaskRecord:
        """The task's record, which is made if there is none."""
        if (record := self.records.get(ts)) is None:
            record = self._new_record(ts, mark_of(ts))
        return record

    def _new_record(self, ts: TaskState, mark: Mark | None) -> TaskRecord:
        record = TaskRecord(mark, self._blank.submission, followed=mark is not None)
        if ts.state != "forgotten":  # deferred work may outlive its task
            self.records[ts] = record
        return record

    def follow(self, ts: TaskState) -> TaskRecord:
        """The features hear of a marked task and of a side task. Any other they have to ask for."""
        record = self.record(ts)
        record.followed = True
        return record

    def peek(self, ts: TaskState | None) -> TaskRecord:
        """The task's record, or a blank one if there is none. It is only to be read."""
        return self.records.get(ts, self._blank) if ts else self._blank

    def side(self, ts: TaskState | None) -> SideTask | None:
        return self.peek(ts).side

    def job_of(self, ts: TaskState | None) -> JobAccount | None:
        record = self.peek(ts)
        return record.side.job if record.side else record.submission.job

    def job_awaiting(self, ts: TaskState | None) -> JobAccount | None:
        """Its own while that runs. A result may be older than the job that is about to read it."""
        own = self.job_of(ts)
        if ts is None or (own and own.progress.pending):
            return own
        readers = (waiter for waiter in ts.waiters or () if not self.side(waiter))
        return next(filter(None, map(self.job_of, readers)), own)

    def admit(self, submitted: Iterable[TaskState], submission: Submission) -> list[tuple[TaskState, Mark]]:
        """Take in a new graph. Returns its marked tasks that were not known yet."""
        found, seeds = [], []
        for ts in submitted:
            record = self.records.get(ts, self._blank)
            if record.protected:
                seeds.append(ts)
            elif (mark := mark_of(ts)) and not record.side:
                found.append((ts, mark))
                seeds.append(ts)
                self.protect(ts, submission, mark.terms.rescue)
            elif submission.whole and record is self._blank and ts.state == "released":
                record = self._new_record(ts, None)
                record.protected, record.submission = True, submission
            elif submission.whole and not record.side:
                self.protect(ts, submission, record.rescue or ts not in self.active)
        while seeds:
            ts = seeds.pop()
            rescue = self.records[ts].rescue
            self.protect(ts, submission, rescue)
            for dependent in ts.dependents:
                heir = self.peek(dependent)
                known = heir.protected and (rescue or not heir.rescue or heir.mark)
                if not (known or dependent in self.active or heir.side):
                    self.protect(dependent, submission, rescue)
                    seeds.append(dependent)
        return found

    def protect(self, ts: TaskState, submission: Submission, rescue: bool) -> None:
        """Look after `ts` and its ancestors whenever it is needed."""
        record = self.record(ts)
        record.protected, record.rescue = True, rescue
        if ts not in self.active:
            record.submission = submission
            if ts.state in UNFINISHED:
                self.activate(ts, submission, rescue)

    def waiting(self, ts: TaskState, record: TaskRecord | None) -> None:
        """`ts` is needed, for the first time or again."""
        # Not `ts.waiters`, which just after a worker's death lacks those that are about to wait again.
        heirs, urgent = [], False
        for dependent in ts.dependents:
            if heir := self.active.get(dependent):
                heirs.append(heir)
                urgent |= heir.urgent
        if record and record.protected:
            self.activate(ts, record.submission, record.rescue, urgent)
        elif heirs:
            self.activate(ts, heirs[0].submission, all(heir.rescue for heir in heirs), urgent)

    def activate(self, ts: TaskState, submission: Submission, rescue: bool, urgent: bool = False) -> None:
        """Look after `ts` and its running ancestors. The others come through `waiting`."""
        pending = [ts]
        while pending:
            if (record := self.active.get(ts := pending.pop())) is None:
                record = self.active[ts] = self.record(ts)
                if not record.protected:
                    record.submission, record.rescue = submission, rescue
                record.submission.unfinished += 1
                self.heavy += record.heavy
            elif record.urgent or not urgent:
                continue
            record.urgent = urgent
            for dep in ts.dependencies:
                if dep.state in UNFINISHED:
                    pending.append(dep)

    def deactivate(self, ts: TaskState) -> None:
        if record := self.active.pop(ts, None):
            record.submission.unfinished -= 1
            record.urgent, record.hit, record.progress = False, False, None
            self.heavy -= record.heavy

    def forget(self, ts: TaskState) -> None:
        if (record := self.records.pop(ts, None)) and self.on_forget and not record.side:
            for callback in self.on_forget:
                callback()

    def stand_down(self) -> None:
        """Stop looking after the user's tasks. Side tasks still need their orders."""
        for ts, record in self.records.items():
            record.protected = record.rescue = record.queues = False
            record.destination = record.version = record.receipt = record.old_receipt = None
            if not record.side:
                self.deactivate(ts)

    def clear(self) -> None:
        self.records.clear()
        self.active.clear()
        self.heavy = 0
