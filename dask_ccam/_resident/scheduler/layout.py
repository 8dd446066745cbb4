"""Where resident blocks belong. These functions only decide.

A *domain* is what fails as a whole: a host where there are enough of them, and otherwise a worker. No two
blocks of a stripe belong in one domain.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from dask_ccam import _tuning as tuning
from dask_ccam._resident.spec import MOST_CHUNKS, host_of, hosts_suffice

H = TypeVar("H", bound=Hashable)


@dataclass(frozen=True)
class WorkerSets:
    """The cluster's workers by their state. Each of the first three sets lies within the one before it."""

    present: frozenset[str]  # not about to retire, nor given up as silent
    responsive: frozenset[str]  # able to run a task, if slowly
    healthy: frozenset[str]
    silent: frozenset[str] = frozenset()  # not even able to send data
    by_host: bool = False  # the domains are hosts

    def rank(self, address: str) -> tuple[bool, bool, bool, str]:
        """A sort key that puts the best worker first."""
        return (
            address not in self.healthy,
            address not in self.responsive,
            address not in self.present,
            address,
        )

    def best_first(self, holders: Mapping[int, Collection[str]]) -> list[int]:
        """The blocks, by the state of the best worker that has each."""
        return sorted(holders, key=lambda i: (min(map(self.rank, holders[i]))[:2], i))

    def surviving(self, redundancy: int) -> WorkerSets:
        """The same workers, in the domains of which that many may fail."""
        return replace(self, by_host=hosts_suffice(self.present, redundancy))

    def domain(self, address: str) -> str:
        return host_of(address) if self.by_host else address

    def domains(self, addresses: Iterable[str]) -> frozenset[str]:
        return frozenset(map(self.domain, addresses))


@dataclass(frozen=True)
class StripeChange:
    """Blocks to write. If `width` is not the stripe's present one, they replace all that it has."""

    width: int
    homes: dict[int, str]


def distinct_homes(holders: Mapping[int, Collection[str]], workers: WorkerSets) -> dict[int, str]:
    """The most blocks that can stay where they are, with no two in one domain."""
    choices = {i: sorted(workers.present.intersection(held), key=workers.rank) for i, held in holders.items()}
    taken: dict[str, tuple[int, str]] = {}

    def settle(index: int, tried: set[str]) -> bool:
        for worker in sorted(choices[index], key=lambda w: workers.domain(w) in taken):
            if (domain := workers.domain(worker)) not in tried:
                tried.add(domain)
                if domain not in taken or settle(taken[domain][0], tried):
                    taken[domain] = index, worker
                    return True
        return False

    for index in sorted(choices, key=lambda index: (len(choices[index]), index)):
        settle(index, set())
    return dict(taken.values())


def spare_domains(holders: Mapping[int, Collection[str]], k: int, workers: WorkerSets) -> int:
    """How many more domains can fail, whichever they are, with k blocks left. Negative if too late."""
    usable = {i: found for i, held in holders.items() if (found := workers.responsive.intersection(held))}
    replicated = any(len(held) > 1 for held in usable.values())
    homes = distinct_homes(usable, workers) if replicated else {}
    counts = sorted(Counter(workers.domain(homes.get(i) or min(held)) for i, held in usable.items()).values())
    spare = -1
    while sum(counts) >= k:
        counts.pop()
        spare += 1
    return spare


def may_recode(
    holders: Mapping[int, Collection[str]], k: int, n: int, workers: WorkerSets, settled: bool
) -> bool:
    """A replacement worker is cheaper to fill than a new code, so wait for one while that is safe."""
    return settled or (len(distinct_homes(holders, workers)) < n and spare_domains(holders, k, workers) <= 0)


def plan_stripe(
    holders: Mapping[int, Collection[str]],
    width: int,
    full_width: int,
    workers: WorkerSets,
    loads: Mapping[str, int],
    recode: bool,
) -> StripeChange | None:
    """The next step towards `full_width` blocks in as many domains. A stripe not yet coded has width 0."""
    homes = distinct_homes(holders, workers)
    best: dict[str, str] = {}
    for worker in sorted(workers.responsive, key=lambda w: (w not in workers.healthy, loads.get(w, 0), w)):
        best.setdefault(workers.domain(worker), worker)
    missing = [index for index in range(width) if index not in homes]
    occupied = workers.domains(homes.values())
    free = [worker for domain, worker in best.items() if domain not in occupied]
    possible = min(full_width, len(best))
    too_wide, too_narrow = len(missing) > len(free), possible > width
    if recode and possible and (too_wide or too_narrow):
        return StripeChange(possible, dict(zip(range(possible), best.values())))
    return StripeChange(width, dict(zip(missing, free))) if missing and free else None


def stripe_shape(domains: int, redundancy: int) -> tuple[int, int]:
    """The most chunks in a stripe of persisted data, and its parities."""
    parities = max(0, min(redundancy, domains - 1))
    return min(MOST_CHUNKS, domains - parities) if parities else 1, parities


def group_chunks(chunks: Mapping[H, tuple[str, int]], k: int) -> list[list[H]]:
    """The fewest stripes of at most k chunks, given each chunk's domain and size.

    A parity is as long as the largest chunk of its stripe, so like sizes go together. Among those, a
    stripe takes chunks of different domains, so that few have to move.
    """
    queues: defaultdict[str, list[H]] = defaultdict(list)
    for chunk in sorted(reversed(list(chunks)), key=lambda chunk: chunks[chunk][1]):
        queues[chunks[chunk][0]].append(chunk)

    def head(domain: str) -> tuple[int, int]:
        return chunks[queues[domain][-1]][1], len(queues[domain])

    def take(domain: str) -> H:
        chunk = queues[domain].pop()
        if not queues[domain]:
            del queues[domain]
        return chunk

    stripes = []
    while queues:
        least = tuning.SIMILAR_SIZE * max(map(head, queues))[0]
        alike = sorted((d for d in queues if head(d)[0] >= least), key=lambda d: -len(queues[d]))
        stripe = [take(domain) for domain in alike[:k]]
        while queues and len(stripe) < k:
            stripe.append(take(max(queues, key=head)))
        stripes.append(stripe)
    return stripes


def runs_within(sizes: Sequence[int], budget: float) -> list[slice]:
    """The fewest runs whose sizes add up to no more than the budget, unless a run is one item."""
    starts: list[int] = []
    total = 0
    for i, size in enumerate(sizes):
        if not starts or total + size > budget:
            starts.append(i)
            total = 0
        total += size
    return [slice(*edges) for edges in pairwise([*starts, len(sizes)])]


def choose_builder(
    holders: Mapping[int, Collection[str]], workers: WorkerSets, loads: Mapping[str, int]
) -> str:
    """Where to rebuild a block: on a healthy worker whose domain has the fewest others of the stripe."""
    blocks = Counter(domain for held in holders.values() for domain in workers.domains(held))
    return min(
        workers.healthy or workers.responsive,
        key=lambda w: (blocks[workers.domain(w)], loads.get(w, 0), w),
    )


def form_teams(teams: Sequence[Sequence[str]], width: int, workers: WorkerSets) -> list[list[str]]:
    """Teams in `width` domains at most, no two in the same one, as near to the present ones as can be."""
    present, responsive = workers.domains(workers.present), workers.domains(workers.responsive)
    formed: list[list[str]] = []
    for team in teams:
        taken = set().union(*formed)
        formed.append([d for d in dict.fromkeys(map(workers.domain, team)) if d in present - taken])

    def active(team: list[str]) -> list[str]:
        return [domain for domain in team if domain in responsive]

    by_rank = dict.fromkeys(map(workers.domain, sorted(workers.responsive, key=workers.rank)))
    newcomers = [domain for domain in by_rank if not any(domain in team for team in formed)]
    for newcomer in newcomers[: max(0, width - sum(map(len, formed)))]:
        min(formed, key=len).append(newcomer)
    while True:
        small, large = min(formed, key=len), max(formed, key=lambda team: len(active(team)))
        if len(active(large)) < len(small) + 2:
            break
        small.append(active(large)[-1])
        large.remove(small[-1])
    members = defaultdict(list)
    for worker in sorted(workers.present):
        members[workers.domain(worker)].append(worker)
    return [[worker for domain in team for worker in members[domain]] for team in formed]


def share_out(
    team: Sequence[str], holders: Sequence[Collection[str]], sizes: Sequence[int], workers: WorkerSets
) -> list[str | None]:
    """A member for each partition, evenly by size and with few moves. None where no member can take it."""
    homes = [next((member for member in team if member in held), None) for held in holders]
    loads = {member: 0 for member in team if member in workers.responsive}
    if not loads:
        return homes
    for home, size in zip(homes, sizes):
        if home in loads:
            loads[home] += size
    homeless_first = sorted(range(len(homes)), key=lambda i: (homes[i] is not None, -sizes[i]))
    for i in homeless_first:
        home, lightest = homes[i], min(loads, key=loads.__getitem__)
        if home is None or (home in loads and loads[home] > loads[lightest] + sizes[i]):
            if home is not None:
                loads[home] -= sizes[i]
            homes[i] = lightest
            loads[lightest] += sizes[i]
    return homes
