"""Transfer bandwidth, and which worker is to blame for slow transfers."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from dask_ccam import _tuning as tuning

Pair = tuple[str, str]  # sender, receiver


@dataclass(frozen=True, slots=True)
class Transfer:
    """One transfer between two workers, as its receiver saw it."""

    time: float
    bandwidth: float  # only an upper bound if it has not finished
    waited: float  # seconds that the receiver had nothing else to do
    finished: bool
    dead: bool = False  # it has failed, or was small and has not come

    @property
    def likely_bandwidth(self) -> float:
        """One that has not finished will probably go on for as long again."""
        return self.bandwidth if self.finished else self.bandwidth / 2

    def is_slow(self, typical: float) -> bool:
        share = tuning.SLOW_LINK if self.finished else tuning.SLOW_UNFINISHED_LINK
        return self.dead or self.bandwidth < typical * share


def idle_seconds(before: float, wall: float, load: float) -> float:
    """How long a receiver has had time to spare, after `wall` more seconds at `load` times a peer's CPU use.

    Reading a trickle takes some CPU time too, so only a load near a working peer's starts the count again.
    """
    spare = 1 - load / tuning.LIKE_PEERS_ABOVE
    return 0.0 if spare < 0 else before + wall * min(1.0, 2 * spare)


def typical_bandwidth(transfers: Collection[Transfer]) -> float | None:
    finished = [t.bandwidth for t in transfers if t.finished]
    return statistics.median_high(finished) if finished else None


def blame(transfers: dict[Pair, Transfer], typical: float) -> dict[str, Transfer]:
    """The fewest workers that explain the slow transfers, each with its latest one."""
    slow = {pair: t for pair, t in transfers.items() if t.waited >= tuning.LINK_WAIT and t.is_slow(typical)}
    if not slow:
        return {}
    since = min(t.time - t.waited for t in slow.values())
    alibis = Counter(
        end
        for pair, t in transfers.items()
        if t.finished and t.time >= since and t.bandwidth >= 2 * tuning.SLOW_LINK * typical
        for end in enumerate(pair)
    )
    blamed = {}
    while slow:
        charges = Counter(end for pair in slow for end in enumerate(pair))
        side, worker = end = max(charges, key=lambda end: (charges[end] - alibis[end], -end[0]))
        if charges[end] <= alibis[end]:
            break
        blamed[worker] = max((t for pair, t in slow.items() if pair[side] == worker), key=lambda t: t.time)
        slow = {pair: t for pair, t in slow.items() if worker not in pair}
    return blamed


class Links:
    """The latest transfer between each pair of workers."""

    def __init__(self) -> None:
        self.typical: float | None = None
        self._bytes = self._seconds = 0.0
        self.slow: dict[str, Transfer] = {}
        self._transfers: dict[Pair, Transfer] = {}
        self._changed = False

    def record(
        self, now: float, pair: Pair, nbytes: float, seconds: float, waited: float, finished: bool
    ) -> None:
        if nbytes < tuning.LINK_BYTES or seconds <= 0:
            if not finished and min(seconds, waited) > tuning.HICCUP:
                self.record_failure(now, pair)
            elif finished and pair in self._transfers and self._transfers[pair].dead:
                del self._transfers[pair]
                self._changed = True
            return
        transfer = Transfer(now, nbytes / seconds, min(seconds, waited), finished)
        slow = transfer.is_slow(self.typical or 0)
        complaint = slow and transfer.waited >= tuning.LINK_WAIT
        if finished and not complaint:
            self._bytes = tuning.LINK_FADE * self._bytes + nbytes
            self._seconds = tuning.LINK_FADE * self._seconds + seconds
        # A transfer that was slow for another reason must not clear a link of an earlier complaint.
        if not complaint and (not finished or (slow and pair in self._transfers)):
            return
        self._keep(pair, transfer)

    def record_failure(self, now: float, pair: Pair) -> None:
        self._keep(pair, Transfer(now, 1.0, tuning.LINK_WAIT, finished=False, dead=True))

    def _keep(self, pair: Pair, transfer: Transfer) -> None:
        self._transfers.pop(pair, None)
        self._transfers[pair] = transfer
        if len(self._transfers) > tuning.LONG_HISTORY:
            del self._transfers[next(iter(self._transfers))]
        self._changed = True

    @property
    def achieved(self) -> float | None:
        """What sound links have lately delivered, the receivers' own delays included."""
        return self._bytes / self._seconds if self._seconds else None

    def forget(self, worker: str) -> None:
        """Drop a worker's transfers, because it left or because its CPU explains them."""
        self._transfers = {pair: t for pair, t in self._transfers.items() if worker not in pair}
        self.slow.pop(worker, None)

    def review(self, now: float) -> None:
        # A link that is still dead is soon reported again. Left here, it would make fetches look hopeless.
        if any(t.dead and now - t.time > tuning.LINK_SUSPICION for t in self.slow.values()):
            fresh = now - tuning.LINK_SUSPICION
            self._transfers = {pair: t for pair, t in self._transfers.items() if not t.dead or t.time > fresh}
            self._changed = True
        while self._transfers and now - next(iter(self._transfers.values())).time > tuning.MEMORY:
            del self._transfers[next(iter(self._transfers))]
            self._changed = True
        if self._changed:
            self._changed = False
            self.typical = typical_bandwidth(self._transfers.values()) or self.typical
            self.slow = blame(self._transfers, self.typical or 0.0)

    def bandwidths(self) -> dict[str, float]:
        """What each worker has been seen to send or receive."""
        seen: dict[str, list[float]] = {}
        for pair, transfer in self._transfers.items():
            for worker in pair if transfer.finished else ():
                seen.setdefault(worker, []).append(transfer.bandwidth)
        medians = {worker: statistics.median_high(rates) for worker, rates in seen.items()}
        return medians | {worker: t.bandwidth for worker, t in self.slow.items()}
