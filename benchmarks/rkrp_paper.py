"""The experiments of the RKRP paper (arXiv:1907.05965), with this library's codes, unguarded.

Prints a table and writes the plots of docs/rkrp-paper.md. It takes about a minute.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from math import ceil
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness.options import count, parser_for
from dask_ccam._codes import get_code

CODES = {
    "polynomial": ("Polynomial", "#D55E00", "s"),
    "orthopoly": ("OrthoPoly", "#E69F00", "^"),
    "rkrp-nonsystematic": ("RKRP, non-systematic", "#56B4E9", "D"),
    "rkrp": ("RKRP, systematic", "#0072B2", "o"),
}
TABLE = [(2, 6), (4, 22), (7, 66), (10, 134)]  # (blocks a side, workers)
FRACTIONS = [0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]
COUNTS = [1, 2, 3, 4, 6, 9, 13, 17]
BLOCK, INNER = 2, 8  # a block product is 2 x 8 times 8 x 2


@dataclass(frozen=True)
class Point:
    """The trials of one code at one size."""

    errors: np.ndarray
    log_conditions: np.ndarray


@cache
def experiment(name: str, side: int, workers: int, trials: int) -> Point:
    """Lose all but k = side**2 random blocks and decode the rest. Every code sees the same draws."""
    k = side * side
    code = get_code(name, side, side, workers - k)
    rng = np.random.default_rng([side, workers])
    errors, log_conditions = np.empty(trials), np.empty(trials)
    for trial in range(trials):
        a, b = rng.standard_normal((side, BLOCK, INNER)), rng.standard_normal((side, INNER, BLOCK))
        arrived = np.sort(rng.permutation(workers)[:k])
        coded = np.tensordot(code.left[arrived], a, 1) @ np.tensordot(code.right[arrived], b, 1)
        exact = (a[:, None].astype(np.longdouble) @ b).reshape(k, BLOCK, BLOCK)
        weights = code.weights(arrived)
        wrong_by = np.inf if weights is None else np.linalg.norm(np.tensordot(weights, coded, 1) - exact)
        errors[trial] = wrong_by / np.linalg.norm(exact)

        system = code.generator[arrived]
        if code.systematic:  # only the missing products are solved for
            system = system[arrived >= k][:, np.setdiff1d(range(k), arrived)]
        log_conditions[trial] = np.log10(np.linalg.cond(system)) if system.size else 0
    return Point(errors, log_conditions)


def workers_for(k: int, fraction: float) -> int:
    return ceil(round(k / (1 - fraction), 6))


def plot(
    path: Path, title: str, label: str, xs: list, cases: list, trials: int, condition: bool = False
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, (legend, color, marker) in CODES.items():
        points = [experiment(name, *case, trials) for case in cases]
        samples = np.array([point.log_conditions if condition else point.errors for point in points])
        low, median, high = np.percentile(samples, [10, 50, 90], axis=1, method="nearest")
        axes.plot(xs, samples.mean(axis=1) if condition else median, marker=marker, color=color, label=legend)
        axes.fill_between(xs, low, high, color=color, alpha=0.2, linewidth=0)
    axes.set(title=title, xlabel=label, yscale="linear" if condition else "log")
    axes.set_ylabel("Mean log10 of the condition number" if condition else "Median relative error")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, fontsize="small", frameon=False, columnspacing=1)
    figure.savefig(path, dpi=90)


@threadpool_limits.wrap(limits=1)  # the matrices are tiny
def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--trials", type=count, default=1000, help="for each point")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "images")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    print(
        "| k, n |", " | ".join(legend for legend, *_ in CODES.values()), "|\n|---" + "|---" * len(CODES) + "|"
    )
    for side, workers in TABLE:
        medians = (np.median(experiment(name, side, workers, args.trials).errors) for name in CODES)
        print(f"| {side * side}, {workers} |", " | ".join(f"{m:.0e}" for m in medians), "|", flush=True)

    by_size = [(side, workers_for(side * side, 0.1)) for side in range(2, 11)]
    by_fraction = [(7, workers_for(49, fraction)) for fraction in FRACTIONS]
    by_count = [(7, 49 + lost) for lost in COUNTS]
    for file, *figure in [
        ("workers", "10% of the workers straggle", "Workers", [n for _, n in by_size], by_size),
        ("fraction", "k = 49", "Fraction of the workers that straggle", FRACTIONS, by_fraction),
        ("count", "k = 49", "Stragglers", COUNTS, by_count),
        ("condition", "k = 49", "Fraction of the workers that straggle", FRACTIONS, by_fraction),
    ]:
        plot(path := args.out / f"rkrp-{file}.png", *figure, args.trials, condition=file == "condition")
        print("Wrote", path, flush=True)
