"""What the accuracy guard costs, and how often it rejects a decode of ordinary data.

    python -m benchmarks guard cost
    python -m benchmarks guard rejections

Prints the tables of docs/accuracy.md.
"""

from __future__ import annotations

import statistics
from itertools import combinations, product

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness.options import count, parser_for
from benchmarks.harness.timing import seconds
from dask_ccam._codes import InaccurateDecode, blocks, floating, integers
from dask_ccam._codes.scheme import Scheme
from dask_ccam._kernels import warm
from dask_ccam._kernels.sweep import load_kernel
from tools.search_rkrp import worst_amplification

COST_CASES = [
    ("float64", 2, 2, 1),
    ("float64", 3, 2, 2),
    ("float64", 4, 2, 2),
    ("float32", 3, 2, 2),
    ("complex128", 3, 2, 2),
    ("int64", 3, 2, 2),
]
REJECTION_CASES = [
    *(("rkrp", *case) for case in [(3, 2, 1), (4, 2, 2), (4, 2, 3), (4, 4, 2), (4, 4, 3)]),
    ("mds", 8, 1, 2),
    ("rkrp-nonsystematic", 4, 2, 2),
    ("orthopoly", 4, 2, 2),
    ("polynomial", 3, 2, 2),
]


def cost(size: int, repeats: int) -> None:
    """In a calm product only the parities do any of the guard's work, all of it before they encode."""
    warm()
    load_kernel(np.float32)
    load_kernel(np.float64)
    rng = np.random.default_rng(0)
    print("| Type | Group | Parities | Plain block | Parity | Its guard work | Added to the product |")
    print("|---" * 7 + "|")
    for name, rows, columns, redundancy in COST_CASES:
        dtype = np.dtype(name)
        scheme = Scheme("rkrp", (size,) * rows, (size,) * columns, redundancy, dtype)
        chunks = [(100 * rng.random((size, size))).astype(dtype) for _ in range(rows + columns)]
        lefts, rights = chunks[:rows], chunks[rows:]
        guard = integers.fingerprints if scheme.exact else floating.survey
        rounds = [
            (
                seconds(blocks.plain_product, scheme, lefts[:1], rights[:1]),
                seconds(blocks.parity, scheme, scheme.n - 1, lefts, rights),
                seconds(guard, [[a] for a in lefts], [[b] for b in rights], dtype),
            )
            for _ in range(repeats)
        ]
        plain, parity, guarding = map(statistics.median, zip(*rounds))
        added = redundancy * guarding / (scheme.k * plain + redundancy * (parity - guarding))
        times = " | ".join(f"{1000 * t:.0f} ms" for t in (plain, parity, guarding))
        print(f"| {name} | {rows} x {columns} | {redundancy} | {times} | {added:.1%} |", flush=True)


def rejections(size: int, inner: int) -> None:
    """Decode each missing block of every pattern that uses up the redundancy."""
    rng = np.random.default_rng(0)
    print("| Code | Group | Parities | Worst amplification | Decodes | Rejected |\n" + "|---" * 6 + "|")
    for name, rows, columns, redundancy in REJECTION_CASES:
        decodes = rejected = 0
        for draw, dtype in product((rng.random, rng.standard_normal), map(np.dtype, ("float32", "float64"))):
            scheme = Scheme(name, (size,) * rows, (size,) * columns, redundancy, dtype)
            lefts, rights = list(draw((rows, size, inner), dtype)), list(draw((columns, inner, size), dtype))
            coded = [a @ b for a in lefts for b in rights] if scheme.uses_targets else []
            coded += [blocks.parity(scheme, block, lefts, rights) for block in range(len(coded), scheme.n)]
            for arrived in combinations(range(scheme.n), scheme.k):
                for target in set(range(scheme.k)) - set(map(scheme.plain, arrived)):
                    decodes += 1
                    try:
                        blocks.decode(scheme, target, arrived, [coded[block] for block in arrived])
                    except InaccurateDecode:
                        rejected += 1
        worst = worst_amplification(scheme.code, redundancy)
        figures = f"{worst:,.1f} | {decodes:,} | {rejected / decodes:.1%}"
        print(f"| `{name}` | {rows} x {columns} | {redundancy} | {figures} |", flush=True)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("table", choices=("cost", "rejections"))
    parser.add_argument("--size", type=count, help="of a block; 2,000 for cost and 200 for rejections")
    parser.add_argument("--repeats", type=count, default=5, help="for cost")
    args = parser.parse_args()
    with threadpool_limits(1):
        if args.table == "cost":
            cost(args.size or 2000, args.repeats)
        else:
            rejections(args.size or 200, 500)
