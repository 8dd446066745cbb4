"""Where resident blocks belong. These functions only decide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Workers:
    """Each set lies within the one before it."""

    present: frozenset[str]  # not about to retire
    responsive: frozenset[str]  # able to run a task, if slowly
    healthy: frozenset[str]

    def rank(self, address: str) -> tuple[bool, bool, bool, str]:
        """A sort key that puts the best worker first."""
        return (
            address not in self.healthy,
            address not in self.responsive,
            address not in self.present,
            address,
        )


@dataclass(frozen=True)
class Change:
    """Blocks to write. If `width` is not the stripe's present one, they replace all that it has."""

    width: int
    homes: dict[int, str]


def distinct_homes(holders: Mapping[int, Collection[str]], workers: Workers) -> dict[int, str]:
    """The blocks that can stay where they are, with no two on one worker."""
    homes: dict[int, str] = {}
    for index in sorted(holders, key=lambda index: len(holders[index])):
        if free := workers.present.intersection(holders[index]).difference(homes.values()):
            homes[index] = min(free, key=workers.rank)
    return homes


def spare_workers(holders: Mapping[int, Collection[str]], k: int, workers: Workers) -> int:
    """How many more workers can fail, whichever they are, with k blocks left. Negative if too late."""
    usable = (workers.responsive.intersection(addresses) for addresses in holders.values())
    counts = sorted(Counter(min(addresses) for addresses in usable if addresses).values())
    spare = -1
    while sum(counts) >= k:
        counts.pop()
        spare += 1
    return spare


def plan_stripe(
    holders: Mapping[int, Collection[str]],
    width: int,
    full_width: int,
    workers: Workers,
    loads: Mapping[str, int],
    may_recode: bool,
) -> Change | None:
    """The next step towards `full_width` blocks on as many workers. A stripe not yet coded has width 0."""
    homes = distinct_homes(holders, workers)
    by_load = sorted(workers.responsive, key=lambda w: (w not in workers.healthy, loads.get(w, 0), w))
    missing = [index for index in range(width) if index not in homes]
    free = [worker for worker in by_load if worker not in homes.values()]
    possible = min(full_width, len(by_load))
    too_wide, too_narrow = len(missing) > len(free), possible > width
    if may_recode and possible and (too_wide or too_narrow):
        return Change(possible, dict(enumerate(by_load[:possible])))
    return Change(width, dict(zip(missing, free))) if missing and free else None


def form_teams(teams: Sequence[Sequence[str]], width: int, workers: Workers) -> list[list[str]]:
    """Disjoint teams of `width` workers in all, as near to the present ones and as even as can be."""
    formed = [[member for member in team if member in workers.present] for team in teams]

    def active(team: list[str]) -> list[str]:
        return [member for member in team if member in workers.responsive]

    newcomers = sorted(workers.responsive.difference(*formed), key=workers.rank)
    for newcomer in newcomers[: max(0, width - sum(map(len, formed)))]:
        min(formed, key=len).append(newcomer)
    while True:
        small, large = min(formed, key=len), max(formed, key=lambda team: len(active(team)))
        if len(active(large)) < len(small) + 2:
            return formed
        small.append(active(large)[-1])
        large.remove(small[-1])


def share_out(
    team: Sequence[str], holders: Sequence[Collection[str]], sizes: Sequence[int], workers: Workers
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
