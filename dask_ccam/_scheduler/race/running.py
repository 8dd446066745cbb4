"""One running race: watch its blocks arrive, and decode what is missing as soon as any k are in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import time
from dask_ccam._compat.scheduler import UNFINISHED, Failure, SchedulerAdapter, failure_of
from dask_ccam._protocol.race import Race
from dask_ccam._protocol.snapshot import GroupRow
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.health.agents import Agents
from dask_ccam._scheduler.race.policy import parity_covers
from dask_ccam._scheduler.side import SideTasks
from dask_ccam._scheduler.tasks import mark_of


def still_owed(side: SideTasks, targets: Iterable[Key]) -> list[Key]:
    return [key for key in targets if (ts := side.scheduler.tasks.get(key)) and side.wanted_by_user(ts)]


@dataclass(eq=False)
class RunningRace:
    """The state of one `Race` on the cluster."""

    adapter: SchedulerAdapter
    side: SideTasks
    agents: Agents
    job: JobAccount
    race: Race
    label: str
    _changed: Callable[[], None]
    _on_refused: Callable[[], None]
    _prepare: Callable[[TaskState], None]

    def __post_init__(self) -> None:
        race = self.race
        self.targets = list(race.targets)
        self.blocks: list[Key] = []  # those of the race's that have been started
        self.originals: dict[Key, int] = {}
        self.coded: list[Key] = []  # the blocks that are no targets
        self.members: dict[TaskState, Key] = {}  # every task behind a block or target, and that key
        self.seats: dict[Key, set[WorkerState]] = {}  # where each block's tasks have been sent
        self.inputs: set[Key] = set()
        # Targets whose own tasks are held back for as long as decoding may yet give them.
        self.benched = {key for key in self.targets if key not in race.blocks}
        self.exhausted = self.stopped = False
        self.failure: Failure | None = None
        self.row = GroupRow(
            name=self.label, k=race.k, n=len(race.blocks), arrived=0, decoded=0,
            started=time(), reached_k=None, running=True, job=self.job.id,
        )  # fmt: skip
        self._lost: set[Key] = set()
        self._decoded: set[Key] = set()
        self._rejected: set[Key] = set()
        self._pins: dict[Key, Key] = {}
        self._gatherer, self._gathered = "", set[TaskState]()
        self._attempts: dict[Key, Key] = {}
        self._failed_with: dict[Key, list[frozenset[Key]]] = {}

    def start_blocks(self) -> None:
        """Start the race's blocks or, later, those that it has added since, each of which is one task."""
        added = self.race.blocks[len(self.blocks) :]
        self.originals |= {key: self.race.original(i) for i, key in enumerate(added, len(self.blocks))}
        tasks = {key: spec for key, spec in self.race.tasks().items() if key not in self.blocks}
        blocks = [key for key in added if key not in self.targets]
        self.blocks += added
        self.coded += blocks
        self.row.update({"k": self.race.k, "n": len(self.blocks)})
        self.inputs |= {dep for spec in tasks.values() for dep in spec.dependencies if dep not in tasks}
        owners = {}
        for block in blocks:
            pending = [block]
            while pending:
                if (key := pending.pop()) in tasks and key not in owners:
                    owners[key] = block
                    pending.extend(tasks[key].dependencies)

        def enrol(ts: TaskState) -> None:
            if ts.key in owners:
                self.members[ts] = owners[ts.key]
                self._prepare(ts)

        self.side.submit(
            tasks,
            blocks,
            on_done=self._block_done,
            like=self.targets[0],
            homes={key: home for key, home in self.race.homes.items() if key in tasks},
            prepare=enrol,
        )

    def stop(self) -> None:
        self.stopped, self.row["running"] = True, False
        self.side.release([*self._attempts.values(), *self._pins.values(), *self.coded])

    def placed(self, ts: TaskState, ws: WorkerState) -> None:
        self.seats.setdefault(self.members[ts], set()).add(ws)

    def whereabouts(self, block: Key) -> set[str]:
        """The workers that hold a block with a home, or else that home. None do if the block is gone."""
        if (ts := self.adapter.scheduler.tasks.get(block)) is None:
            return set()
        return {ws.address for ws in ts.who_has or ()} or {self.race.homes[block]}

    def _note_failure(self, key: Key) -> None:
        if ts := self.adapter.scheduler.tasks.get(key):
            self.failure = failure_of(ts) or self.failure

    def _block_done(self, key: Key, ok: bool) -> None:
        if ok:
            self.job.count("parity_blocks", int(self.blocks.index(key) >= self.race.k))
        else:
            self._note_failure(key)
            self._lost.add(key)
            self.side.release([key])
        self._changed()

    def _live_blocks(self) -> list[TaskState]:
        # A decoded block is no evidence: it was made from the others.
        keys = (key for key in self.blocks if key not in self._lost and key not in self._decoded)
        return [ts for key in keys if (ts := self.adapter.scheduler.tasks.get(key))]

    def _troubled(self) -> set[Key]:
        """The blocks with a task or a finished part on a straggler, or with a task held back for one."""
        sidelined = self.adapter.sidelined
        return {
            block
            for ts, block in self.members.items()
            if ts.processing_on in sidelined
            or (ts.state == "no-worker" and ts.key in self.race.homes)
            or (ts.key != block and ts.waiters and self.adapter.stranded(ts))
        }

    def covers(self, task: TaskState, is_in_time: Callable[[TaskState], bool]) -> bool:
        """Whether k blocks are in, or on their way in time, without the one that the task works for."""
        if self.exhausted or self._failed_with:
            return False
        available, doubtful = self.adapter.available, self._troubled() | self.benched | {self.members[task]}
        for ts, block in self.members.items():
            if ts.key in self.agents.running(ts):
                in_doubt = not is_in_time(ts)
            else:
                in_doubt = (
                    ts.state in UNFINISHED
                    and (block in self.coded or any(map(self.adapter.stranded, ts.dependencies)))
                    and not any(dep in self.members for dep in ts.dependencies)
                )
            if in_doubt:
                doubtful.add(block)
        dependable = {
            self.originals[ts.key]
            for ts in self._live_blocks()
            if available(ts) or (ts.state in UNFINISHED and ts.key not in doubtful)
        }
        return parity_covers(self.race.k, len(dependable))

    def gather(self) -> None:
        """Bring the large blocks that are in to one idle worker, so that a decode fetches only the last."""
        if self.race.homes or self._attempts:
            return
        blocks = [ts for ts in self._live_blocks() if self.adapter.available(ts) and ts not in self._gathered]
        blocks = [ts for ts in blocks if ts.get_nbytes() >= tuning.LINK_BYTES]
        idle = [ws for ts in blocks for ws in ts.who_has or () if not ws.processing]
        idle = [ws for ws in idle if ws not in self.adapter.sidelined]
        self._gatherer = self._gatherer or min((ws.address for ws in idle), default="")
        if ws := self.adapter.scheduler.workers.get(self._gatherer):
            self._gathered.update(blocks)
            if missing := [ts for ts in blocks if ws not in (ts.who_has or ())]:
                self.adapter.copy_to(ws, *missing)

    def give_way(self, most: int) -> None:
        """Free the thread of the youngest unfinished parity, unless so many have been given up already."""
        started = {
            block: self.agents.running(ts).get(ts.key, math.inf)
            for ts, block in self.members.items()
            if block in self.coded and ts.processing_on and ts.processing_on not in self.adapter.sidelined
        }
        if started and len(self._lost) < most:
            self._block_done(max(started, key=started.__getitem__), ok=False)

    def decoding(self, ts: TaskState) -> bool:
        """Whether the block that `ts` works on is being decoded."""
        return bool(self._attempts) if self.race.joint else self.members[ts] in self._attempts

    def review(self) -> bool:
        """Bring the race up to date. Returns whether it still owes a target."""
        self._pin_finished_targets()
        owed = still_owed(self.side, self.targets)
        if self.race.joint and owed:
            owed = self.targets[:1]  # which stands for all
        for key in self._rejected.difference(owed, self._decoded):
            self._rejected.discard(key)
            self.job.count("recomputed_blocks")
        live = self._live_blocks()
        arrived = [ts.key for ts in live if self.adapter.available(ts)]
        stranded = [ts.key for ts in live if ts.who_has and ts.key not in arrived and ts.key not in owed]
        pending = {ts.key for ts in live if ts.state in UNFINISHED} - self.benched
        self.row["arrived"] = max(self.row["arrived"], len(arrived) + len(stranded))
        if self.row["arrived"] >= self.race.k and self.row["reached_k"] is None:
            self.row["reached_k"] = time()
        if not owed:
            return False
        if stranded and len(arrived) + len(pending - self._troubled()) < self.race.k:
            arrived, stranded = arrived + stranded, []
        for target, attempt in list(self._attempts.items()):
            ts = self.adapter.scheduler.tasks.get(attempt)
            stuck = ts and (
                self.adapter.stranded(ts) or any(dep.key not in arrived for dep in ts.dependencies)
            )
            if stuck or target not in owed:
                self.side.release([self._attempts.pop(target)])
        if len(arrived) >= self.race.k:
            for target in owed:
                self._decode(target, arrived)
        hope = len(pending) + len(stranded)
        self.exhausted = not self._attempts and (not hope or len(arrived) + hope < self.race.k)
        return True

    def _pin_finished_targets(self) -> None:
        """Their own dependents may be done with them long before the group is."""
        for key in self.targets:
            ts = self.adapter.scheduler.tasks.get(key)
            useful = (
                ts is not None and ts.state == "memory" and key in self.blocks and key not in self._decoded
            )
            if useful and key not in self._pins:
                self._pins[key] = self.side.pin(key)
            elif not useful and key in self._pins:
                self.side.release([self._pins.pop(key)])

    def _decode(self, target: Key, arrived: list[Key]) -> None:
        basis, failures = frozenset(arrived), self._failed_with.get(target, [])
        most = 1 if target in self._rejected else tuning.MAX_MISHAPS  # the guard would refuse it again
        if target in self._attempts or failures.count(basis) >= most:
            return
        key = f"ccam-decode-{self.side.new_name()}"
        task = self.race.decode(
            key, self.targets.index(target), [self.blocks.index(block) for block in arrived]
        )
        if task is not None:
            self._attempts[target] = key
            self.side.submit(
                {key: task}, [key], on_done=partial(self._decode_done, target, basis),
                like=target, adopt_as=target, parts=self.targets if self.race.joint else (),
            )  # fmt: skip

    def credit(self, source: TaskState, target: Key) -> bool:
        """Count an adoption, if it was of one of this race's decodes."""
        if self._attempts.get(self.targets[0] if self.race.joint else target) != source.key:
            return False
        self._decoded.add(target)
        mark = mark_of(source)
        if mark is None or mark.solves:
            self.row["decoded"] += 1
            self.job.count("decoded_blocks")
        return True

    def _decode_done(self, target: Key, basis: frozenset[Key], key: Key, ok: bool) -> None:
        if not ok:
            self._failed_with.setdefault(target, []).append(basis)
            self._note_failure(key)
            if self.side.was_refused(key):
                self.job.count("refused_decodes")
                self._rejected.add(target)
                self._on_refused()
        self._attempts.pop(target, None)
        self.side.release([key])
        self._changed()
