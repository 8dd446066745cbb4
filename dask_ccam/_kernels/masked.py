"""Products and sums of masked chunks, which together give `np.ma.dot` however the inner axis is cut.

A masked element counts as 0, and an element of the result is masked if every one of its terms is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def is_masked(chunk: Any) -> bool:
    return isinstance(chunk, np.ma.MaskedArray)


def masked_product(
    left: Any, right: Any, dtype: np.dtype, multiply: Callable[[list[Any], list[Any], Any], Any]
) -> np.ma.MaskedArray:
    """`multiply` is the panel product of unmasked chunks."""
    values = multiply([_filled(left)], [_filled(right)], dtype)
    inner = left.shape[-1]
    present = _present(left, (1, inner)), _present(right, (inner, 1))
    has_term = multiply([present[0]], [present[1]], bool)
    return np.ma.MaskedArray(values, ~np.broadcast_to(has_term, values.shape))


def masked_sum(total: Any, term: Any, dtype: np.dtype) -> np.ma.MaskedArray:
    """Of two partial products, which hold what their masked terms add up to under their masks."""
    values = np.add(np.ma.getdata(total), np.ma.getdata(term), dtype=dtype, casting="unsafe")
    return np.ma.MaskedArray(values, np.ma.getmaskarray(total) & np.ma.getmaskarray(term), dtype)


def _filled(chunk: Any) -> Any:
    return chunk.filled(0) if is_masked(chunk) else chunk


def _present(chunk: Any, line: tuple[int, int]) -> np.ndarray:
    """Which elements count. Where all do, one `line` of them stands for the rest."""
    if is_masked(chunk) and np.ma.getmask(chunk).any():
        return ~np.ma.getmaskarray(chunk)
    return np.ones(line, bool)
