"""Turn a snapshot into the columns that the plots draw. No Bokeh here."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dask_ccam._views import wording
from dask_ccam._views.as_html import INK, PAPER

if TYPE_CHECKING:
    from dask_ccam._protocol.snapshot import Snapshot, Span

Columns = dict[str, list[Any]]

MOST_ROWS = 60
MOST_SPANS = 1500
MOST_SPEED = 1.6
GROUPS_ROW = -1  # workers have rows 0, 1, ... below it
_WINDOWS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 20, 30)  # in steps, so that the axis seldom moves
_MOST_LINES = 12  # more would hide the tasks behind them


@dataclass
class PlotData:
    """One moment of the plots. Times are seconds before `idle` seconds ago, so they are negative."""

    workers: Columns
    latencies: Columns
    spans: dict[str, Columns]  # by kind
    silences: Columns
    groups: Columns
    rows: int
    hidden_workers: int
    peer_latency: float | None
    window: float
    idle: float


def plot_data(snapshot: Snapshot) -> PlotData:
    now = snapshot["time"]
    # The picture stands still when the cluster does, so that the last job can be studied.
    end = max((now if span["running"] else span["stop"] for span in snapshot["timeline"]), default=now)
    recent = [span for span in snapshot["timeline"] if span["running"] or span["stop"] > end - _WINDOWS[-1]]
    addresses, hidden = _choose_rows(snapshot, {span["worker"] for span in recent})
    row_of = {address: row for row, address in enumerate(addresses)}
    shown = [span for span in recent if span["worker"] in row_of]
    shown = sorted(shown, key=lambda span: (span["running"], span["stop"]))[-MOST_SPANS:]
    reach = end - min((span["start"] for span in shown), default=end - 10)
    window = next((window for window in _WINDOWS if window >= reach), _WINDOWS[-1])
    medians = [row["latency"]["median"] for row in snapshot["workers"].values() if row["latency"]["median"]]
    return PlotData(
        workers=_workers(snapshot, addresses),
        latencies=_latencies(snapshot, row_of),
        spans=_spans(shown, row_of, end, window),
        silences=_silences(snapshot, row_of, end),
        groups=_groups(snapshot, end, window, len(addresses)),
        rows=len(addresses),
        hidden_workers=hidden,
        peer_latency=statistics.median(medians) if medians else None,
        window=window,
        idle=max(0.0, now - end),
    )


def _choose_rows(snapshot: Snapshot, active: set[str]) -> tuple[list[str], int]:
    """Stragglers always get a row. Rows go by name, so that they stay put when a state changes."""
    workers = snapshot["workers"]
    present = [address for address, _ in wording.by_urgency(snapshot)][:MOST_ROWS]
    present.sort(key=lambda address: wording.natural_order(workers[address]["name"]))
    names = wording.full_names(snapshot)
    gone = sorted(
        active - workers.keys(), key=lambda address: (wording.natural_order(names[address]), address)
    )
    return present + gone[: MOST_ROWS - len(present)], len(workers) - len(present)


def _workers(snapshot: Snapshot, addresses: Sequence[str]) -> Columns:
    records, names, short = [], wording.full_names(snapshot), wording.short_names(snapshot, most=18)
    for row, address in enumerate(addresses):
        worker = snapshot["workers"].get(address)
        state = worker["state"] if worker else "gone"
        tone = wording.TONES.get(state, "")
        name = short[address]
        speed = worker["speed"] if worker else 0.0
        records.append(
            {
                "row": row,
                "label": name if state == "healthy" else f"{name} {state}",
                "short": name,
                "name": names[address],
                "state": state,
                "reason": worker["reason"] if worker else "it has left the cluster",
                "bar": round(min(speed, MOST_SPEED), 2),
                "speed": f"{speed:.2f}x",
                "style": "normal" if state == "healthy" else "bold",
                "ink": "#333333" if state == "healthy" else INK[tone],
                "fill": "#9bbfa5" if state == "healthy" else INK[tone],
                "band": PAPER[tone] if state != "healthy" else "#f1f1f1" if row % 2 else "#ffffff",
            }
        )
    return _columns("row label short name state reason bar speed style ink fill band", records)


def _latencies(snapshot: Snapshot, row_of: dict[str, int]) -> Columns:
    records = (
        {
            "row": row_of[address],
            "median": latency["median"],
            "p95": latency["p95"] or latency["median"],
            "text": f"median {wording.seconds(latency['median'])}, p95 {wording.seconds(latency['p95'])}, "
            f"longest {wording.seconds(latency['max'])}, of {latency['count']} tasks",
            "ink": INK[wording.TONES[worker["state"]]],
        }
        for address, worker in snapshot["workers"].items()
        if address in row_of and (latency := worker["latency"])["median"]
    )
    return _columns("row median p95 text ink", records)


def _spans(spans: Sequence[Span], row_of: dict[str, int], end: float, window: float) -> dict[str, Columns]:
    """Tasks that overlap on one worker share its row, a lane each."""
    free_at: dict[str, list[float]] = defaultdict(list)
    placed = []
    for span in sorted(spans, key=lambda span: span["start"]):
        stop, lanes = end if span["running"] else span["stop"], free_at[span["worker"]]
        # Clocks are estimates, so tasks that follow each other can seem to overlap a little.
        slack = window / 100
        lane = next((i for i, free in enumerate(lanes) if free <= span["start"] + slack), len(lanes))
        lanes[lane : lane + 1] = [stop]
        placed.append((span, stop, lane))

    by_kind = defaultdict(list)
    for span, stop, lane in placed:
        height = 0.8 / len(free_at[span["worker"]])
        top = row_of[span["worker"]] - 0.4 + lane * height
        by_kind[span["kind"]].append(
            {
                "left": span["start"] - end,
                "right": stop - end,
                "top": top,
                "bottom": top + height,
                "seconds": stop - span["start"],
                "task": span["task"] + (" (running)" if span["running"] else ""),
            }
        )
    return {kind: span_columns(records) for kind, records in by_kind.items()}


def span_columns(records: Iterable[dict[str, Any]] = ()) -> Columns:
    return _columns("left right top bottom seconds task", records)


def _silences(snapshot: Snapshot, row_of: dict[str, int], end: float) -> Columns:
    records = (
        {"row": row_of[address], "left": round(min(0, snapshot["time"] - worker["silence"] - end), 2)}
        for address, worker in snapshot["workers"].items()
        if address in row_of and worker["state"] == "unresponsive"
    )
    return _columns("row left", records)


def _groups(snapshot: Snapshot, end: float, window: float, rows: int) -> Columns:
    reached = [
        (group, at) for group in snapshot["groups"] if (at := group["reached_k"]) and at > end - window
    ]
    records = (
        {
            "at": min(0.0, at - end),
            "line_end": rows - 0.5 if len(reached) <= _MOST_LINES else GROUPS_ROW,
            "text": f"{wording.short_key(group['name'])}: {group['k']} of {group['n']} blocks after "
            f"{wording.seconds(at - group['started'])}, {group['decoded']} decoded",
        }
        for group, at in reached
    )
    return _columns("at line_end text", records)


def _columns(names: str, records: Iterable[dict[str, Any]]) -> Columns:
    rows = list(records)
    return {name: [row[name] for row in rows] for name in names.split()}
