"""How every view writes names, counts and durations, and which states are bad news."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import zip_longest
from typing import Literal

from dask_ccam._protocol.snapshot import Snapshot, WorkerRow

Tone = Literal["", "good", "warning", "bad"]

TONES: dict[str, Tone] = {  # the most urgent first
    "lost": "bad",
    "unresponsive": "bad",
    "recomputing": "warning",
    "degraded": "warning",
    "repairing": "warning",
    "failing": "warning",
    "paused": "warning",
    "slow": "warning",
    "healthy": "good",
}
OUTCOME_TONES: dict[str, Tone] = {"finished": "good", "failed": "bad", "cancelled": "warning"}
_URGENCY = {state: rank for rank, state in enumerate(TONES)}
_CONTEXT = 6  # characters shown before the place where two long names first differ


def urgency(state: str) -> int:
    """A sort key that puts the worst state first."""
    return _URGENCY.get(state, _URGENCY["healthy"])


def by_urgency(snapshot: Snapshot) -> list[tuple[str, WorkerRow]]:
    """Unresponsive workers, then slow ones, then the rest, each in the order of their names."""
    return sorted(
        snapshot["workers"].items(),
        key=lambda item: (urgency(item[1]["state"]), natural_order(item[1]["name"])),
    )


def natural_order(name: object) -> list[str]:
    """A sort key under which worker-2 comes before worker-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(name))]


def full_names(snapshot: Snapshot) -> dict[str, str]:
    """By address, for every worker that the snapshot mentions. No two present workers share one."""
    names = {address: str(row["name"]) for address, row in snapshot["workers"].items()}
    uses = Counter(names.values())  # to Dask, 1 and "1" are two names
    names = {address: name if uses[name] == 1 else f"{name} ({address})" for address, name in names.items()}
    mentioned = {row["worker"] for rows in (snapshot["events"], snapshot["timeline"]) for row in rows}
    mentioned |= {row["worker"] for row in snapshot["waiting"]}
    return {address: str(snapshot["departed"].get(address, address)) for address in mentioned} | names


def short_names(snapshot: Snapshot, most: int = 24) -> dict[str, str]:
    """`full_names`, cut to `most` characters in a way that keeps different names different."""
    names = {
        address: name.rpartition("://")[2] if name == address else name
        for address, name in full_names(snapshot).items()
    }
    short = _shorten(set(names.values()), most)
    uses = Counter(short.values())
    return {address: short[name] if uses[short[name]] == 1 else name for address, name in names.items()}


def _shorten(names: Collection[str], most: int) -> dict[str, str]:
    """Cut the middle out of all names at one place, the one that confuses the fewest."""
    best: dict[str, list[str]] = {}
    for head in sorted(range(most - 3), key=lambda head: abs(head - most // 3)):
        alike = defaultdict(list)
        for name in names:
            alike[_elide(name, head, most)].append(name)
        best = max(best, alike, key=len)
        if len(best) == len(names):
            break
    short = {}
    for label, group in best.items():
        differences = (at for at, chars in enumerate(zip_longest(*group)) if len(set(chars)) > 1)
        start = max(0, next(differences, 0) - _CONTEXT)
        for name in group:
            short[name] = label if len(group) == 1 else f"...{name[start : start + most - 6]}..."
    return short


def _elide(text: str, head: int, most: int) -> str:
    return text if len(text) <= most else f"{text[:head]}...{text[head + 3 - most :]}"


def short_key(key: str) -> str:
    return _elide(short_tokens(key), head=18, most=36)


def short_tokens(text: str) -> str:
    return re.sub(r"([0-9a-f]{6})[0-9a-f]{6,}", r"\1", text)


def seconds(amount: float | None) -> str:
    if amount is None:
        return "-"
    if 0 < amount < 0.9995:
        return f"{amount * 1000:.{1 if amount < 0.01 else 0}f} ms"
    return f"{amount:,.{1 if 0 < amount < 100 else 0}f} s"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
