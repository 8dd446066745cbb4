"""A study as a table and as a plot."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from dask_ccam._simulation.scenario import Scenario
from dask_ccam._simulation.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure

JOBS_FOR_P99 = 100


def _describe_faults(s: Scenario) -> str:
    who = f"{s.probability * 100:.3g}%" if s.stragglers is None else s.stragglers
    what = {
        "slow": f"{s.slowdown:g} times slower",
        "freeze": "frozen",
        "link": f"sending {s.slowdown:g} times slower",
    }[s.fault]
    when = (f" from {s.onset:g} s on" if s.onset else "") + (
        f", drawn every {s.spell:g} s" if s.spell else ""
    )
    return f"{who} of them {what}{when}"


def title(study: Study) -> str:
    s = study.scenario
    return (
        f"{s.workers} workers, {_describe_faults(s)}; "
        f"{study.jobs} jobs of {s.grid[0]} x {s.grid[1]} blocks of {s.block_seconds:g} s"
    )


def table(study: Study) -> str:
    lines = [title(study), "", "strategy           mean s     p99 s  useful  worker-seconds  parities"]
    for name, outcome in study.outcomes.items():
        lines.append(
            "{name:15}{mean:10.2f}{p99:10.2f}{useful_share:8.0%}{worker_seconds:16.1f}{parities:10.1f}".format(
                name=name, **outcome.summary()
            )
        )
    if study.jobs < JOBS_FOR_P99:
        lines += ["", f"With fewer than {JOBS_FOR_P99} jobs, p99 is little more than the slowest one."]
    return "\n".join(lines)


def plot(study: Study) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.6 + 0.4 * len(study.outcomes)), dpi=100, layout="constrained")
    figure.suptitle(title(study), fontsize="medium")
    time, cost = figure.subplots(1, 2, sharey=True)
    rows, outcomes = np.arange(len(study.outcomes)), list(study.outcomes.values())
    summaries = [outcome.summary() for outcome in outcomes]
    for offset, key, label, color in (
        (-0.2, "mean", "mean", "#1f6fb4"),
        (0.2, "p99", "99th percentile", "#a9cbe8"),
    ):
        bars = time.barh(rows + offset, [row[key] for row in summaries], 0.4, label=label, color=color)
        time.bar_label(bars, fmt="%.3g", padding=2, fontsize="small")
    useful = [outcome.useful_seconds for outcome in outcomes]
    lost = [outcome.worker_seconds - outcome.useful_seconds for outcome in outcomes]
    cost.barh(rows, useful, 0.7, label="useful", color="#2e8b57")
    bars = cost.barh(rows, lost, 0.7, left=useful, label="transfer, redundancy, straggling", color="#e3a75c")
    cost.bar_label(
        bars, [f"{row['useful_share']:.0%} useful" for row in summaries], padding=2, fontsize="small"
    )
    time.set_yticks(rows, list(study.outcomes))
    time.invert_yaxis()
    for axes, label in (time, "seconds a job"), (cost, "worker-seconds a job"):
        axes.set_xlabel(label)
        axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize="small")
    return figure
