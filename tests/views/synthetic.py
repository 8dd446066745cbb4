"""Snapshots of an imagined cluster, so that the views can be tested without the plugin."""

import random

from dask_ccam._protocol.snapshot import empty

NOW = 1_800_000_000.0
TOKEN = "3f2a9c1be07d4455a1b2c3d4e5f60718"


def address(index):
    return f"tcp://127.0.0.1:{40000 + index}"


def snapshot(workers=8, *, frozen=(3,), slow=(), name=str, rounds=8):
    """`rounds` groups of two seconds each. The faults began nine seconds ago."""
    rng = random.Random(0)
    rows, timeline = {}, []

    def span(index, kind, start, stop, running=False):
        task = f"('ccam-{kind}-{TOKEN}', {len(timeline)})"
        times = {"start": NOW + start, "stop": NOW + stop, "running": running}
        timeline.append({"worker": address(index), "task": task, "kind": kind, "job": 1, **times})

    for index in range(workers):
        state = "unresponsive" if index in frozen else "slow" if index in slow else "healthy"
        speed = {"unresponsive": 0.0, "slow": 0.15, "healthy": rng.uniform(0.9, 1.1)}[state]
        median = 1.3 / (speed or 1)
        reasons = {"unresponsive": "silent for 9.0 s", "slow": "gets 15% of the CPU time of its peers"}
        rows[address(index)] = {
            "name": name(index),
            "state": state,
            "reason": reasons.get(state, ""),
            "speed": speed,
            "silence": 9.0 if state == "unresponsive" else 0.2,
            "bandwidth": 2e8,
            "latency": {"count": rounds, "median": median, "p95": 1.4 * median, "max": 2 * median},
            "rescued_tasks": int(state != "healthy"),
        }
        for start in range(-2 * rounds, 0, 2):
            if state != "healthy" and start >= -10:
                span(index, "cancelled", start, 0, running=True)
                break
            span(index, "other", start, start + 0.15)
            kind = "parity" if index >= workers - 2 else "rescued" if (index, start) == (0, -8) else "plain"
            span(index, kind, start + 0.2, start + rng.uniform(1.3, 1.7))
            if index == 1 and start >= -10:
                span(index, "decode", start + 1.75, start + 1.8)

    k = max(1, workers - 2)
    groups = [
        {
            "name": f"matmul-{TOKEN} {number}",
            "k": k,
            "n": k + 2,
            "arrived": k - 1 if start == -2 else k,
            "decoded": int(-10 <= start < -2),
            "started": NOW + start,
            "reached_k": None if start == -2 else NOW + start + 1.72,
            "running": start == -2,
            "job": 1,
        }
        for number, start in enumerate(range(-2 * rounds, 0, 2))
    ]
    product = {"name": f"matmul-{TOKEN}", "code": "rkrp", "requested": "auto", "redundancy": 2}
    product |= {"done": 30, "total": 48, "started": NOW - 16, "finished": None, "state": "running", "job": 1}
    resident = {"name": f"coded-{TOKEN}", "kind": "coded", "shape": [60000, 800], "k": k, "n": k + 2}
    resident |= {"data_bytes": 384_000_000, "copied_bytes": 0, "job": 0}
    job = {"id": 1, "name": "cov", "state": "running", "done": 30, "total": 60, "started": NOW - 16}
    return empty() | {
        "time": NOW,
        "decoded_blocks": 5,
        "recomputed_blocks": 1,
        "rescued_tasks": 2,
        "parity_blocks": 16,
        "useful_seconds": 75.0,
        "redundant_seconds": 25.0,
        "workers": rows,
        "products": [product | {"reason": "a worker straggled in 5 of the last 8 groups"}],
        "jobs": [job | {"finished": None, "totals": {"decoded_blocks": 5, "redundant_seconds": 25.0}}],
        "groups": groups,
        "residents": [resident | {"nbytes": 512_000_000, "spare": 1, "state": "degraded"}],
        "timeline": timeline,
        "events": [event(8, address(i), "stopped answering") for i in frozen],
    }


def event(age, worker, message, lasting=False):
    return {"time": NOW - age, "worker": worker, "message": message, "job": 0, "lasting": lasting}


def wait(index=3, task=0, seconds=8, **changes):
    return {
        "task": f"('export-{TOKEN}', {task})",
        "worker": address(index),
        "since": NOW - seconds,
        "job": 1,
        "reason": "it has started and may have effects",
        "remedy": "mark its function with dask_ccam.repeatable if it may run twice at once",
    } | changes


def long_name(index):
    return f"gpu-node-{index // 2 + 1:02}.rack.example-worker-{index % 2}"


def eventful(name=long_name):
    """A snapshot with something in every field. Worker 0 has died."""
    result = snapshot(slow=(5,), name=name)
    result["departed"] = {address(0): result["workers"].pop(address(0))["name"]}
    result["events"].append(event(1, address(0), "left the cluster", lasting=True))
    result["waiting"] = [wait(task=1, seconds=3), wait(), wait(5, reason="it is marked once", remedy="")]
    plain = {"name": f"tensordot-{TOKEN}", "redundancy": 0, "reason": "rescue is cheaper"}
    result["products"].insert(
        0, result["products"][0] | plain | {"done": 48, "finished": NOW - 12.5, "state": "finished"}
    )
    persisted = {"name": f"read-parquet-{TOKEN}", "kind": "persisted", "shape": [], "state": "recomputing"}
    promoted = {"kind": "promoted", "state": "healthy", "spare": 2, "spare_hosts": 1}
    promoted["note"] = "multiplied 12 times while a worker straggled"
    result["residents"] += [result["residents"][0] | changes for changes in (persisted, promoted)]
    totals = {"rescued_tasks": 7, "moved_tasks": 4, "fenced_workers": 1, "restarted_shuffles": 2}
    return result | totals | {"rebuilt_chunks": 9, "refused_decodes": 6}
