"""What a snapshot says, in words. The terminal, the notebook and the dashboard all show this."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from dask.utils import format_bytes

if TYPE_CHECKING:
    from dask_ccam._protocol.snapshot import GroupRow, Snapshot, WorkerRow

Tone = Literal["", "good", "warning", "bad"]

TONES: dict[str, Tone] = {
    "healthy": "good",
    "slow": "warning",
    "repairing": "warning",
    "degraded": "warning",
    "unresponsive": "bad",
    "lost": "bad",
}
_URGENCY = {"bad": 0, "warning": 1}
_MOST_WORKERS = 64
_MOST_ROWS = 5
_MOST_NAMED = 24  # characters, to keep the headline on one line


class Headline(NamedTuple):
    problem: str
    response: str
    tone: Tone


@dataclass(frozen=True)
class State:
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Progress:
    arrived: int
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.arrived} of {self.n}, needs {self.k}"


Cell = str | State | Progress


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    omitted: int = 0


def headline(snapshot: Snapshot) -> Headline:
    """Which worker is the problem, and what was done about it."""
    workers, late = snapshot["workers"], stragglers(snapshot)
    tone: Tone = TONES[late[0]["state"]] if late else "good" if workers else ""
    if len(late) == 1:
        problem = f"Worker {short_name(late[0]['name'])} is {late[0]['state']}"
        problem += f": {late[0]['reason']}" if late[0]["reason"] else ""
    elif late:
        problem = "; ".join(filter(None, (_who_is(state, late) for state in ("unresponsive", "slow"))))
        problem = problem[0].upper() + problem[1:]
    elif len(workers) > 1:
        problem = f"All {len(workers)} workers are healthy"
    else:
        problem = "The only worker is healthy" if workers else "There are no workers"
    if lost := sum(resident["state"] == "lost" for resident in snapshot["residents"]):
        problem, tone = f"{_count(lost, 'resident array')} lost. {problem}", "bad"
    return Headline(problem, _response(snapshot), tone)


def _who_is(state: str, late: Sequence[WorkerRow]) -> str:
    names = [short_name(row["name"]) for row in late if row["state"] == state]
    if len(names) > 1 and len(", ".join(names)) > _MOST_NAMED:
        return f"{len(names)} workers are {state}"
    if len(names) > 1:
        return f"workers {', '.join(names[:-1])} and {names[-1]} are {state}"
    return f"worker {names[0]} is {state}" if names else ""


def _response(snapshot: Snapshot) -> str:
    deeds = [
        f"{_count(amount, noun)} {deed}"
        for amount, noun, deed in (
            (snapshot["decoded_blocks"], "block", "decoded from parity"),
            (snapshot["rescued_tasks"], "task", "rescued by another worker"),
            (snapshot["recomputed_blocks"], "block", "recomputed by the accuracy guard"),
        )
        if amount
    ]
    if not deeds:
        return "Nothing has been decoded or rescued."
    return f"So far: {', '.join(deeds)}."


def totals(snapshot: Snapshot) -> dict[str, str]:
    redundant = snapshot["redundant_seconds"]
    spent = snapshot["useful_seconds"] + redundant
    return {
        "blocks decoded": f"{snapshot['decoded_blocks']:,}",
        "tasks rescued": f"{snapshot['rescued_tasks']:,}",
        "parity blocks": f"{snapshot['parity_blocks']:,}",
        f"redundant work ({seconds(redundant)})": f"{redundant / spent if spent else 0:.0%}",
    }


def by_urgency(snapshot: Snapshot) -> list[tuple[str, WorkerRow]]:
    """Unresponsive workers, then slow ones, then the rest, each in the order of their names."""
    return sorted(
        snapshot["workers"].items(),
        key=lambda item: (_urgency(item[1]["state"]), natural_order(item[1]["name"])),
    )


def stragglers(snapshot: Snapshot) -> list[WorkerRow]:
    return [row for _, row in by_urgency(snapshot) if row["state"] != "healthy"]


def tables(snapshot: Snapshot, *, healthy_workers: bool = True) -> list[Table]:
    """The tables that have something in them."""
    workers = _workers if healthy_workers else _stragglers
    made = (make(snapshot) for make in (workers, _groups, _residents, _products, _events))
    return [table for table in made if table.rows]


def _table(title: str, columns: Sequence[str], rows: Sequence[Sequence[Cell]], most: int) -> Table:
    return Table(title, columns, rows[:most], max(0, len(rows) - most))


def _workers(snapshot: Snapshot) -> Table:
    rows: list[list[Cell]] = [
        [
            short_name(row["name"]),
            State(row["state"]),
            "-" if row["speed"] is None else f"{row['speed']:.2f}x",
            seconds(row["latency"]["median"]),
            seconds(row["latency"]["p95"]),
            str(row["rescued_tasks"]),
            row["reason"],
        ]
        for _, row in by_urgency(snapshot)
    ]
    columns = ("worker", "state", "speed", "median task", "p95", "rescued", "why")
    return _table("Workers", columns, rows, _MOST_WORKERS)


def _stragglers(snapshot: Snapshot) -> Table:
    rows: list[list[Cell]] = [
        [short_name(row["name"]), State(row["state"]), row["reason"], str(row["rescued_tasks"])]
        for row in stragglers(snapshot)
    ]
    return _table("Stragglers", ("worker", "state", "why", "rescued"), rows, 2 * _MOST_ROWS)


def _groups(snapshot: Snapshot) -> Table:
    # Running groups first, the oldest on top because it is the one held up; then the newest finished.
    running = [group for group in snapshot["groups"] if group["running"]]
    finished = [group for group in reversed(snapshot["groups"]) if not group["running"]]
    rows: list[list[Cell]] = [
        [
            short_key(group["name"]),
            Progress(group["arrived"], group["k"], group["n"]),
            str(group["decoded"]),
            _group_status(group, snapshot["time"]),
        ]
        for group in running + finished
    ]
    return _table("Groups", ("group", "blocks", "decoded", "status"), rows, _MOST_ROWS)


def _group_status(group: GroupRow, now: float) -> str:
    if group["reached_k"] is not None:
        return f"took {seconds(group['reached_k'] - group['started'])}"
    return f"running {seconds(now - group['started'])}" if group["running"] else "ended"


def _residents(snapshot: Snapshot) -> Table:
    rows: list[list[Cell]] = [
        [
            short_key(row["name"]),
            State(row["state"]),
            f"{' x '.join(map(str, row['shape']))}, {row['kind']} {row['k']} of {row['n']}, "
            + format_bytes(row["nbytes"]),
            _count(row["spare"], "worker"),
        ]
        for row in sorted(reversed(snapshot["residents"]), key=lambda row: _urgency(row["state"]))
    ]
    return _table("Resident arrays", ("array", "state", "layout", "can lose"), rows, _MOST_ROWS)


def _products(snapshot: Snapshot) -> Table:
    rows: list[list[Cell]] = [
        [
            short_key(row["name"]),
            row["code"],
            str(row["redundancy"])
            + ("" if row["requested"] == row["redundancy"] else f" (asked: {row['requested']})"),
            row["reason"],
        ]
        for row in reversed(snapshot["products"])
    ]
    return _table("Redundancy", ("product", "code", "chosen", "why"), rows, _MOST_ROWS)


def _events(snapshot: Snapshot) -> Table:
    rows: list[list[Cell]] = [
        [
            f"{max(0, snapshot['time'] - event['time']):,.0f} s ago",
            worker_name(snapshot, event["worker"]),
            _short_tokens(event["message"]),
        ]
        for event in reversed(snapshot["events"])
    ]
    return _table("Latest events", ("when", "worker", "what"), rows, _MOST_ROWS)


def worker_name(snapshot: Snapshot, address: str) -> str:
    row = snapshot["workers"].get(address)
    return short_name(row["name"] if row else address)


def short_name(name: object, most: int = 24) -> str:
    """A worker without a name goes by its address; generated names differ at the end."""
    text = re.sub(r"^\w+://", "", str(name))
    return text if len(text) <= most else f"{text[:6]}...{text[9 - most :]}"


def short_key(name: str) -> str:
    return short_name(_short_tokens(name), most=28)


def _short_tokens(text: str) -> str:
    return re.sub(r"([0-9a-f]{6})[0-9a-f]{6,}", r"\1", text)


def natural_order(name: object) -> list[str]:
    """A sort key under which worker-2 comes before worker-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(name))]


def seconds(amount: float | None) -> str:
    if amount is None:
        return "-"
    if 0 < amount < 0.9995:
        return f"{amount * 1000:.{1 if amount < 0.01 else 0}f} ms"
    return f"{amount:,.{1 if 0 < amount < 100 else 0}f} s"


def _urgency(state: str) -> int:
    return _URGENCY.get(TONES.get(state, ""), len(_URGENCY))


def _count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
