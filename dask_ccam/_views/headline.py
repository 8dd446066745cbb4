"""The top of every report: what is wrong, what has been done, and what is still waited for."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from dask.utils import format_bytes

from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._views.wording import TONES, Tone, by_urgency, count, seconds, short_key, short_names, urgency

_MOST_NAMED = 24  # characters, to keep the headline on one line
DEEDS = (  # the total, what it counts, what was done to that, and how
    ("decoded_blocks", "block", "decoded", " from parity"),
    ("rescued_tasks", "task", "rescued", " by another worker ({})"),
    ("rebuilt_chunks", "chunk", "rebuilt", ""),
    ("restored_results", "result", "restored", " without running again"),
    ("moved_shuffle_shares", "shuffle share", "moved", ""),
    ("fenced_workers", "worker", "fenced", ""),
    ("restarted_shuffles", "shuffle", "restarted", ""),
    ("refused_decodes", "decode", "refused", " (plain blocks gave the answer, which is unaffected)"),
    ("recomputed_blocks", "block", "recomputed", " by the accuracy guard"),
)


class Headline(NamedTuple):
    """The state of the cluster in a few sentences."""

    problem: str
    response: str
    tone: Tone
    wait: str = ""


def headline(snapshot: Snapshot) -> Headline:
    names = short_names(snapshot)
    tones = {
        TONES.get(row["state"])
        for rows in (snapshot["workers"].values(), snapshot["residents"])
        for row in rows
    }
    tone: Tone = "good" if snapshot["workers"] else ""
    if "bad" in tones:
        tone = "bad"
    elif "warning" in tones or snapshot["waiting"]:
        tone = "warning"
    problem = ". ".join(filter(None, (_data_problem(snapshot), _worker_problem(snapshot, names))))
    return Headline(problem, _response(snapshot), tone, _longest_wait(snapshot, names))


def _data_problem(snapshot: Snapshot) -> str:
    ailing = Counter(
        (row["state"], "persisted collection" if row["kind"] == "persisted" else "resident array")
        for row in sorted(snapshot["residents"], key=lambda row: urgency(row["state"]))
        if urgency(row["state"]) < urgency("healthy")
    )
    words = {} if snapshot["workers"] else {"recomputing": "awaiting recomputing"}
    return ", ".join(f"{count(n, noun)} {words.get(state, state)}" for (state, noun), n in ailing.items())


def _worker_problem(snapshot: Snapshot, names: dict[str, str]) -> str:
    late = [(names[address], row) for address, row in by_urgency(snapshot) if row["state"] != "healthy"]
    if len(late) == 1:
        name, row = late[0]
        return f"Worker {name} is {row['state']}" + (f": {row['reason']}" if row["reason"] else "")
    if late:
        states = dict.fromkeys(row["state"] for _, row in late)
        text = "; ".join(
            _who_is(state, [name for name, row in late if row["state"] == state]) for state in states
        )
        return text[0].upper() + text[1:]
    if len(snapshot["workers"]) > 1:
        return f"All {len(snapshot['workers'])} workers are healthy"
    return "The only worker is healthy" if snapshot["workers"] else "There are no workers"


def _who_is(state: str, names: list[str]) -> str:
    if len(names) == 1:
        return f"worker {names[0]} is {state}"
    if len(", ".join(names)) > _MOST_NAMED:
        return f"{len(names)} workers are {state}"
    return f"workers {', '.join(names[:-1])} and {names[-1]} are {state}"


def _response(snapshot: Snapshot) -> str:
    rescued, moved = snapshot["rescued_tasks"], snapshot["moved_tasks"]
    ways = ", ".join(f"{n:,} {way}" for n, way in ((moved, "moved"), (rescued - moved, "copied")) if n > 0)
    totals: Any = snapshot
    done = [
        f"{count(totals[name], noun)} {verb}{how.format(ways)}"
        for name, noun, verb, how in DEEDS
        if totals[name]
    ]
    return f"So far: {', '.join(done)}." if done else "Nothing has been decoded or rescued."


def _longest_wait(snapshot: Snapshot, names: dict[str, str]) -> str:
    if not (waiting := snapshot["waiting"]):
        return ""
    row = min(waiting, key=lambda row: row["since"])
    others = f"{len(waiting):,} tasks, longest for " if len(waiting) > 1 else ""
    text = f"Waiting for {others}{short_key(row['task'])} on worker {names[row['worker']]}: {row['reason']}"
    return text.rstrip(".") + (f". Remedy: {row['remedy'].rstrip('.')}." if row["remedy"] else ".")


def totals(snapshot: Snapshot) -> dict[str, str]:
    """The figures beside the headline, by label, without those that are zero."""
    counts = {
        "blocks decoded": snapshot["decoded_blocks"],
        "tasks rescued": snapshot["rescued_tasks"],
        "parity blocks": snapshot["parity_blocks"],
    }
    figures = {label: f"{amount:,}" for label, amount in counts.items() if amount}
    if redundant := snapshot["redundant_seconds"]:
        share = redundant / (snapshot["useful_seconds"] + redundant)
        figures[f"redundant work ({seconds(redundant)})"] = f"{share:.0%}"
    if nbytes := snapshot["redundant_bytes"]:
        figures["peak extra memory"] = format_bytes(nbytes)
    if avoided := snapshot["avoided_seconds"]:
        figures["waiting avoided (estimate)"] = seconds(avoided)
    return figures
