"""The codes that `code=` can name, and the groups that each can protect."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.resources import files

import numpy as np
from numpy.typing import DTypeLike

from dask_ccam._codes.code import Code
from dask_ccam._kernels import dtypes

Coefficients = tuple[np.ndarray, np.ndarray]

TABLE_FILE = "rkrp_table.json"
_SEED = 190705965


@cache
def _searched() -> dict[str, list[list[list[float]]]]:
    return json.loads(files(__package__).joinpath(TABLE_FILE).read_text())


def table_key(rows: int, columns: int, redundancy: int) -> str:
    return f"{rows}x{columns}+{redundancy}"


def _rkrp(rows: int, columns: int, redundancy: int) -> Coefficients:
    if rows < columns:
        return _rkrp(columns, rows, redundancy)[::-1]
    if redundancy <= 1 or rows == 1:
        return np.ones((redundancy, rows)), np.ones((redundancy, columns))
    if found := _searched().get(table_key(rows, columns, redundancy)):
        return np.array(found[0]), np.array(found[1])
    if columns == 1 and redundancy == 2:
        # Evenly spread directions, less the two axes, where a coefficient would vanish.
        quarter = (rows + 1) // 2 + 1
        angles = np.delete(np.arange(2 * quarter), [0, quarter])[:rows] * np.pi / (2 * quarter)
        return np.array([np.cos(angles), np.sin(angles)]), np.ones((2, 1))
    # Decoding divides by coefficients, so the draw stays away from zero.
    rng = np.random.default_rng([_SEED, rows, columns, redundancy])
    shape = (redundancy, rows + columns)
    drawn = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
    return drawn[:, :rows], drawn[:, rows:]


def _mds(rows: int, columns: int, redundancy: int) -> Coefficients:
    if rows == 2 and redundancy == 2:
        return np.array([[1.0, 1.0], [1.0, 2.0]]), np.ones((2, 1))
    # The textbook's powers of 1, 2, 3, ... soon become ill-conditioned.
    return _rkrp(rows, columns, redundancy)


def _replication(rows: int, columns: int, redundancy: int) -> Coefficients:
    left, right = _plain(rows, columns)
    return np.tile(left, (redundancy, 1)), np.tile(right, (redundancy, 1))


def _rkrp_nonsystematic(rows: int, columns: int, redundancy: int) -> Coefficients:
    rng = np.random.default_rng([_SEED, rows, columns, redundancy])
    n = rows * columns + redundancy
    return rng.standard_normal((n, rows)), rng.standard_normal((n, columns))


def _polynomial(rows: int, columns: int, redundancy: int) -> Coefficients:
    points = np.linspace(-1, 1, rows * columns + redundancy)[:, None]
    return points ** np.arange(rows), points ** (rows * np.arange(columns))


def _orthopoly(rows: int, columns: int, redundancy: int) -> Coefficients:
    n = rows * columns + redundancy
    angles = (np.arange(n)[:, None] + 0.5) * np.pi / n  # T_j(cos x) = cos(j x), at the Chebyshev nodes
    left, right = np.cos(angles * np.arange(rows)), np.cos(angles * rows * np.arange(columns))
    left[:, 0] = right[:, 0] = np.sqrt(0.5)
    return left, right


def _plain(rows: int, columns: int) -> Coefficients:
    return np.repeat(np.eye(rows), columns, axis=0), np.tile(np.eye(columns), (rows, 1))


# Name: (its coefficients, whether the plain products come before them)
_FAMILIES: dict[str, tuple[Callable[[int, int, int], Coefficients], bool]] = {
    "rkrp": (_rkrp, True),
    "rkrp-nonsystematic": (_rkrp_nonsystematic, False),
    "mds": (_mds, True),
    "polynomial": (_polynomial, False),
    "orthopoly": (_orthopoly, False),
    "replication": (_replication, True),
}
CODE_NAMES = tuple(_FAMILIES)


@lru_cache(maxsize=256)
def get_code(name: str, rows: int, columns: int, redundancy: int) -> Code:
    """The code for a group of rows x columns blocks that survives the loss of any `redundancy` blocks."""
    if reason := _why_undefined(name, rows, columns, redundancy):
        raise ValueError(reason)
    build, systematic = _FAMILIES[name]
    left, right = build(rows, columns, redundancy)
    # A side of one block is never encoded, so its coefficient moves to the other side.
    if columns == 1:
        left, right = left * right, np.ones_like(right)
    elif rows == 1:
        left, right = np.ones_like(left), left * right
    if systematic:
        left, right = (np.vstack(parts) for parts in zip(_plain(rows, columns), (left, right)))
    return Code(left, right, systematic)


def _why_undefined(name: str, rows: int, columns: int, redundancy: int) -> str:
    if name not in _FAMILIES:
        return f"unknown code {name!r}; choose from {', '.join(CODE_NAMES)}"
    if rows < 1 or columns < 1:
        return f"a group of {rows} x {columns} blocks is empty"
    if redundancy < 0:
        return f"redundancy must not be negative, got {redundancy}"
    if name == "mds" and columns > 1:
        return f"the mds code mixes only row blocks, so a group has one column, not {columns}"
    return ""


def refusal(name: str, rows: int, columns: int, redundancy: int, dtype: DTypeLike) -> str:
    """Why such a group should not be coded, or "". The planner takes the best shape that passes."""
    if reason := _why_undefined(name, rows, columns, redundancy):
        return reason
    kind = np.dtype(dtype).kind
    if kind not in "biufc":
        return f"dtype {np.dtype(dtype)} cannot be coded"
    if kind in "fc" and name in ("polynomial", "orthopoly") and rows * columns > (most := most_blocks(name)):
        return f"the {name} code is too ill-conditioned for a group of more than {most} blocks"
    return ""


def most_blocks(name: str) -> int:
    """That a group of this code should have. With more, the guard rejects many of a polynomial's decodes."""
    return {"replication": 1, "polynomial": 6, "orthopoly": 9}.get(name, 16)


def working_dtype(dtype: DTypeLike, inner: float = np.inf) -> np.dtype:
    """The type of the coded blocks of a product whose inner axis has at most that length.

    Rounding to float16 and the logical or of bool both destroy what decoding needs.
    """
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.dtype(np.int32 if inner < 2**31 else np.int64)
    return dtypes.working_dtype(dtype)
