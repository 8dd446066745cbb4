"""The bytes that a stripe takes as 8 blocks, any 6 of which restore it, over its own bytes."""

import sys

import numpy as np

from dask_ccam._codes.storage import encode_stripe
from dask_ccam._codes.storage_code import stripe_code


def run() -> None:
    rng, shape = np.random.default_rng(0), (900, 1000)
    normal = rng.standard_normal(shape)
    cases = {
        "int64": (rng.integers(-(2**63), 2**63, shape), "rkrp"),
        "float64, normal": (normal, "rkrp"),
        "float32, normal": (normal.astype(np.float32), "rkrp"),
        "float16, normal": (normal.astype(np.float16), "rkrp"),
        "float64, normal, 10 columns": (normal[:, :10], "rkrp"),
        "float64, entries from 1e-100 to 1e100": (10 ** rng.uniform(-100, 100, shape), "rkrp"),
        "float64, normal, `orthopoly`": (normal, "orthopoly"),
    }
    for label, (stripe, code) in cases.items():
        blocks = encode_stripe(stripe, stripe_code(code, 8, 2, stripe.dtype), range(8))
        print(f"| {label} | {sum(map(sys.getsizeof, blocks)) / stripe.nbytes:.2f} |")
