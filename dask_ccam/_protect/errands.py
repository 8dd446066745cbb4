"""The side tasks that show a fence or a shuffle's restart to be harmless, before it happens."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._scheduler.effects.hazards import sends_shards
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part


@dataclass(eq=False)
class Errands(Part, Extension):
    """Each lasts for as long as reviews keep asking for it."""

    def __post_init__(self) -> None:
        self._trials: dict[TaskState, tuple[Key, float]] = {}
        self._kept: dict[TaskState, tuple[Key, float]] = {}

    def prove(self, ts: TaskState) -> bool:
        """Whether the task's unknown code is pure. If that is open, it is tried, up to the task's write."""
        if not self.hazards.is_unproven(ts):
            return True
        if ts in self._trials:
            self._trials[ts] = self._trials[ts][0], monotonic()
        elif ts.run_spec is not None and not self.tasks.record(ts).spoiled:
            key = f"ccam-trial-{self.side.new_name()}"
            self._trials[ts] = key, monotonic()
            self.side.submit(
                {key: ts.run_spec},
                [key],
                on_done=lambda _, ok: self._tried(ts, ok),
                like=ts.key,
                repeats=ts.key,
                prepare=lambda trial: setattr(self.tasks.record(trial), "avoid", self.tasks.record(ts).avoid),
            )
        return False

    def trial_of(self, ts: TaskState) -> Key | None:
        return self._trials[ts][0] if ts in self._trials else None

    def _tried(self, ts: TaskState, ok: bool) -> None:
        if not ok:
            self.hazards.spoil(ts, "its trials failed", final=False)
        if trial := self._trials.pop(ts, None):
            self.side.release([trial[0]])

    def keep(self, ts: TaskState, lost: bool = False) -> None:
        """Have a result in memory. Unless it was `lost` with a worker, it is computed under confinement."""
        pin = (
            self._kept[ts][0] if ts in self._kept else self.side.pin(ts.key, lost, reads=not sends_shards(ts))
        )
        self._kept[ts] = pin, monotonic()

    def let_go(self, tasks: Iterable[TaskState]) -> None:
        self.side.release([self._kept.pop(ts)[0] for ts in tasks if ts in self._kept])

    def is_kept(self, ts: TaskState) -> bool:
        return ts in self._kept

    def review(self) -> None:
        for errands in (self._trials, self._kept):
            lapsed = [ts for ts, (_, asked) in errands.items() if monotonic() > asked + tuning.LAPSE]
            self.side.release([errands.pop(ts)[0] for ts in lapsed])

    def stand_down(self) -> None:
        for errands in (self._trials, self._kept):
            self.side.release([key for key, _ in errands.values()])
            errands.clear()

    def leftovers(self) -> list[object]:
        return [*self._trials, *self._kept]
