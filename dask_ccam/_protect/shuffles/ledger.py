"""Who has what in one run of a shuffle. It only decides."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Literal

from dask.typing import Key

Claim = Literal[
    "send",  # keep the shards, and send them
    "skip",  # an earlier attempt's stand, and these differ
    "restart",  # these differ from what some receivers have, and that is lost
]


class Ledger:
    """A share has the name of the worker that it was dealt to. A transfer is known by its key."""

    def __init__(self, run_id: int, shares: Iterable[str]) -> None:
        self.run_id = run_id
        self.shares = frozenset(shares)
        self.shed: set[str] = set()  # shares that nothing is sent to any more
        self.kept: dict[str, set[Key]] = {}  # by their keepers
        self.lost: set[Key] = set()  # with their keepers
        self.bound: set[str] = set()  # keepers whose shards cannot be made again
        self.bereaved = False  # a worker has left, for which Dask would have restarted it
        self.changes = 0  # that a barrier must not miss
        self.mishaps = 0
        self._sent: dict[Key, tuple[int | None, str]] = {}  # the digest, and the latest keeper

    @property
    def is_needed(self) -> bool:
        """Whether the run can no longer end as Dask's own."""
        return bool(self.shed or self.lost)

    @property
    def receivers(self) -> frozenset[str]:
        return self.shares - self.shed

    @property
    def parties(self) -> frozenset[str]:
        return self.receivers.union(self.kept)

    def claim(self, key: Key, worker: str, digest: int | None) -> Claim:
        """An attempt is about to send its shards."""
        if key in self._sent and (digest is None or digest != self._sent[key][0]):
            if key in self.lost:
                return "restart"
            self.bound.add(self._sent[key][1])
            return "skip"
        self._assign(key, worker, digest)
        return "send"

    def take_over(self, key: Key, worker: str) -> None:
        """A worker has fetched a transfer's shards from their keeper."""
        self._assign(key, worker, self._sent[key][0])

    def _assign(self, key: Key, worker: str, digest: int | None) -> None:
        if key in self._sent:
            self.changes += 1
            if (keys := self.kept.get(before := self._sent[key][1])) is not None:
                keys.discard(key)
                if not keys:
                    del self.kept[before]
        self.lost.discard(key)
        self._sent[key] = digest, worker
        self.kept.setdefault(worker, set()).add(key)

    def shed_share(self, worker: str) -> bool:
        """Whether it had one."""
        if had := worker in self.receivers:
            self.shed.add(worker)
            self.changes += 1
        return had

    def lose(self, worker: str) -> None:
        if worker in self.parties:
            self.bereaved = True
            self.changes += 1
        self.lost |= self.kept.pop(worker, set())

    def is_whole(self, silent: Collection[str]) -> bool:
        """Whether any share can be put together now."""
        return not self.lost and self.kept.keys().isdisjoint(silent)
