"""How far some work has got, and what has been done for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from dask_ccam._clock import time
from dask_ccam._protocol.snapshot import Outcome


class TaskCount:
    """The progress of some tasks. Not all may be needed, and only an essential one can cancel them."""

    def __init__(self) -> None:
        self.done = self.pending = self._unfinished = 0
        self.started = time()
        self.finished: float | None = self.started
        self._outcome: Outcome = "finished"

    @property
    def state(self) -> Outcome:
        return "running" if self.pending else self._outcome

    @property
    def total(self) -> int:
        return self.done + self.pending + self._unfinished * (self._outcome != "finished")

    def add(self) -> None:
        self.pending += 1
        self.finished = None

    def settle(self, state: str, essential: bool) -> None:
        """One task has ended in this state of Dask's."""
        if not self.pending:
            return
        self.pending -= 1
        if state == "memory":
            self.done += 1
        else:
            self._unfinished += 1
            if state == "erred":
                self._outcome = "failed"
            elif essential and self._outcome == "finished":
                self._outcome = "cancelled"
        if not self.pending:
            self.finished = time()

    def cut_off(self) -> None:
        while self.pending:
            self.settle("forgotten", essential=True)


class Account:
    """The totals of the cluster, of a block or of a job. They are also entered in the accounts `above`."""

    def __init__(self, above: Iterable[Account] = ()) -> None:
        self.totals: defaultdict[str, float] = defaultdict(int)
        self._all = (self, *above)
        self._held = 0

    def count(self, name: str, amount: float = 1) -> None:
        for account in self._all:
            account.totals[name] += amount

    def hold(self, nbytes: int) -> None:
        """Redundancy takes so many more bytes of memory, or fewer."""
        for account in self._all:
            account._held += nbytes
            account.totals["redundant_bytes"] = max(account.totals["redundant_bytes"], account._held)

    @classmethod
    def joint(cls, accounts: Iterable[Account]) -> Account:
        """For one deed that serves them all, and counts once in each."""
        return cls(dict.fromkeys(each for account in accounts for each in account._all))


class JobAccount(Account):
    """One row of the report. The work that belongs to no job has the id 0."""

    def __init__(self, above: Iterable[Account], id: int = 0, name: str = "", client: str = "") -> None:
        super().__init__(above)
        self.id, self.name, self.client = id, name, client
        self.progress = TaskCount()
        self.blocks: tuple[str, ...] = ()
