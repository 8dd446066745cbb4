"""The tables under the headline. Empty tables and empty columns are left out."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from dask.utils import format_bytes

from dask_ccam._protocol.snapshot import Event, JobRow, ProductRow, ResidentRow, Snapshot
from dask_ccam._views.headline import DEEDS
from dask_ccam._views.wording import by_urgency, count, seconds, short_key, short_names, short_tokens, urgency

_MOST_WORKERS = 64
_MOST_CALLS = 3  # of a stack
_MOST_ROWS = 5
_LASTING_SECONDS = 600
_COSTS: tuple[tuple[str, Callable[[Any], str], str], ...] = (
    ("redundant_seconds", seconds, "of extra work"),
    ("redundant_bytes", format_bytes, "of extra memory"),
    ("avoided_seconds", seconds, "of waiting avoided (estimate)"),
)
Run = TypeVar("Run", JobRow, ProductRow)
_KEY = re.compile(r"\('.*\)|\S+-[0-9a-f]{12,}\S*")


class StateBadge(NamedTuple):
    """A cell that is coloured by the state that it names."""

    text: str


class ProgressBar(NamedTuple):
    """A cell with a bar that is `done` of `total` full, and complete at `needed`."""

    text: str
    done: int
    needed: int
    total: int


Cell = str | StateBadge | ProgressBar


class TableRow(NamedTuple):
    """Cells by column, and the sentences that go beneath them."""

    cells: dict[str, Cell]
    remarks: tuple[str, ...] = ()


class Table(NamedTuple):
    """The first rows of a table, and those that can be opened."""

    title: str
    columns: list[str]
    rows: list[TableRow]
    more: list[TableRow]


def text_of(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell.text


def tables(snapshot: Snapshot, *, healthy_workers: bool = True) -> list[Table]:
    names = short_names(snapshot)
    made = (
        _table("Waiting for", _waiting(snapshot, names), 2 * _MOST_ROWS),
        _table("Jobs", _jobs(snapshot)),
        _table("Workers", _workers(snapshot, names), _MOST_WORKERS)
        if healthy_workers
        else _table("Stragglers", _stragglers(snapshot, names), 2 * _MOST_ROWS),
        _table("Resident data", _residents(snapshot)),
        _table("Products", _products(snapshot)),
        _table("Groups", _groups(snapshot)),
        _table("Latest events", _events(snapshot, names)),
    )
    return [table for table in made if table.rows]


def _table(title: str, every_row: Iterable[TableRow], most: int = _MOST_ROWS) -> Table:
    rows = [TableRow(cells, tuple(filter(None, remarks))) for cells, remarks in every_row]
    columns = [name for name in rows[0].cells if any(row.cells[name] for row in rows)] if rows else []
    return Table(title, columns, rows[:most], rows[most:])


def _waiting(snapshot: Snapshot, names: dict[str, str]) -> Iterator[TableRow]:
    alike = defaultdict(list)  # so that many tasks with one reason do not hide another reason
    for row in sorted(snapshot["waiting"], key=lambda row: row["since"]):
        alike[row["worker"], row["reason"], row["remedy"]].append(row)
    for (address, reason, remedy), (first, *others) in alike.items():
        place = " < ".join(reversed(first.get("stack", [])[-_MOST_CALLS:]))
        yield TableRow(
            {
                "task": short_key(first["task"]) + (f" and {len(others):,} more" if others else ""),
                "worker": names[address],
                "for": seconds(max(0, snapshot["time"] - first["since"])),
            },
            (reason and f"Why: {reason}", place and f"At: {place}", remedy and f"Remedy: {remedy}"),
        )


def _workers(snapshot: Snapshot, names: dict[str, str]) -> Iterator[TableRow]:
    for address, row in by_urgency(snapshot):
        median, p95 = row["latency"]["median"], row["latency"]["p95"]
        yield TableRow(
            {
                "worker": names[address],
                "state": StateBadge(row["state"]),
                "speed": "" if row["speed"] is None else f"{row['speed']:.2f}x",
                "median task": "" if median is None else seconds(median),
                "p95": "" if p95 is None else seconds(p95),
                "rescued": str(row["rescued_tasks"] or ""),
                "why": row["reason"],
            }
        )


def _stragglers(snapshot: Snapshot, names: dict[str, str]) -> Iterator[TableRow]:
    for cells, _ in _workers(snapshot, names):
        if text_of(cells["state"]) != "healthy":
            yield TableRow({column: cells[column] for column in ("worker", "state", "why", "rescued")})


def _residents(snapshot: Snapshot) -> Iterator[TableRow]:
    for row in sorted(reversed(snapshot["residents"]), key=lambda row: urgency(row["state"])):
        shape = " x ".join("?" if length is None else str(length) for length in row["shape"])
        layout = [shape, f"{row['kind']} {row['k']} of {row['n']}"]
        layout += [format_bytes(row["nbytes"])] if row["nbytes"] else []
        yield TableRow(
            {
                "name": short_key(row["name"]),
                "state": StateBadge(row["state"]),
                "layout": ", ".join(filter(None, layout)),
                "can lose": _can_lose(row),
            },
            (_memory(row), row.get("note", "")),
        )


def _memory(row: ResidentRow) -> str:
    data, copies = row["data_bytes"], row["copied_bytes"]
    parts = {
        "of data": data,
        "of redundancy": row["nbytes"] - data - copies,
        "copied by Dask for readers": copies,
    }
    return ", ".join(f"{format_bytes(nbytes)} {what}" for what, nbytes in parts.items() if nbytes)


def _can_lose(row: ResidentRow) -> str:
    if row["state"] in ("lost", "recomputing"):
        return ""
    spares = (row["spare"], "worker"), (row.get("spare_hosts", 0), "host")
    return ", ".join(count(amount, noun) for amount, noun in spares if amount) or "nothing"


def _latest_first(rows: Sequence[Run]) -> list[Run]:
    return sorted(reversed(rows), key=lambda row: row["state"] != "running")


def _progress(snapshot: Snapshot, row: JobRow | ProductRow) -> dict[str, Cell]:
    done, total = row["done"], row["total"]
    return {
        "tasks": ProgressBar(f"{done:,} of {total:,}", done, total, total) if total else "",
        "time": _elapsed(snapshot, row["started"], row["finished"]) if total else "",
        "outcome": StateBadge(row["state"]) if row["state"] in ("failed", "cancelled") else "",
    }


def _jobs(snapshot: Snapshot) -> Iterator[TableRow]:
    for row in _latest_first(snapshot["jobs"]):
        totals = row["totals"]
        deeds = [
            f"{verb} {count(int(totals[name]), noun)}" for name, noun, verb, _ in DEEDS if name in totals
        ]
        costs = [f"{show(totals[name])} {what}" for name, show, what in _COSTS if name in totals]
        cells = {"job": short_key(row["name"]), **_progress(snapshot, row)}
        cells["outcome"] = "" if row["state"] == "running" else StateBadge(row["state"])
        yield TableRow(cells, ("; ".join(map(", ".join, filter(None, (deeds, costs)))),))


def _products(snapshot: Snapshot) -> Iterator[TableRow]:
    for row in _latest_first(snapshot["products"]):
        parities = row["redundancy"]
        asked = "" if row["requested"] == parities else f" (asked: {row['requested']})"
        yield TableRow(
            {
                "product": short_key(row["name"]),
                **_progress(snapshot, row),
                "parity": f"{parities or 'none'}{asked}",
                "code": row["code"] if parities else "",
            },
            (row["reason"] if asked else "",),
        )


def _groups(snapshot: Snapshot) -> Iterator[TableRow]:
    # Running groups first, the oldest on top because it is the one held up; then the newest finished.
    running = [row for row in snapshot["groups"] if row["running"]]
    for row in running + [row for row in reversed(snapshot["groups"]) if not row["running"]]:
        arrived, k, n = row["arrived"], row["k"], row["n"]
        abandoned = row["reached_k"] is None and not row["running"]
        yield TableRow(
            {
                "group": short_key(row["name"]),
                "blocks": ProgressBar(f"{arrived} of {n}, needs {k}", arrived, k, n),
                "decoded": str(row["decoded"] or ""),
                "time": "ended" if abandoned else _elapsed(snapshot, row["started"], row["reached_k"]),
            }
        )


def _elapsed(snapshot: Snapshot, started: float, finished: float | None) -> str:
    if finished is None:
        return f"running {seconds(snapshot['time'] - started)}"
    return f"took {seconds(finished - started)}"


def _events(snapshot: Snapshot, names: dict[str, str]) -> Iterator[TableRow]:
    # One straggler's many rescues would hide everything else, so they share a row.
    alike: dict[object, list[Event]] = defaultdict(list)
    for index, event in enumerate(reversed(snapshot["events"])):
        gist, keys = _KEY.subn("", event["message"])
        alike[(event["worker"], gist) if keys and event["worker"] else index].append(event)
    recent = snapshot["time"] - _LASTING_SECONDS
    lasting = [group for group in alike.values() if group[0]["lasting"] and group[0]["time"] > recent]
    pinned = lasting[: _MOST_ROWS - 2]
    others = [group for group in alike.values() if not any(group is each for each in pinned)]
    first = sorted(pinned + others[: _MOST_ROWS - len(pinned)], key=lambda group: -group[0]["time"])
    for event, *earlier in first + others[_MOST_ROWS - len(pinned) :]:
        yield TableRow(
            {
                "when": f"{max(0, snapshot['time'] - event['time']):,.0f} s ago",
                "worker": names[event["worker"]],
                "what": short_tokens(event["message"])
                + (f" (and {len(earlier):,} like it)" if earlier else ""),
            }
        )
