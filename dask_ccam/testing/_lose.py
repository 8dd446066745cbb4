"""Lose coded blocks on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from numbers import Integral

from dask_ccam._api.options import losing


def lose_blocks(indices: Iterable[int]) -> AbstractContextManager[None]:
    """Within this context, these coded blocks of every group never arrive, on any scheduler.

    It covers arrays that are built and computed inside it, and needs an explicit ``redundancy``.
    Losing more blocks of a group than that raises.

    Parameters
    ----------
    indices
        A group's k plain products are numbered from 0 in row-major order, and its parities follow.
        An index that a short group lacks is ignored there.

    Examples
    --------
    >>> with lose_blocks([0]):  # doctest: +SKIP
    ...     dask_ccam.matmul(a, b, redundancy=1).compute()
    """
    if not isinstance(indices, Iterable):
        raise TypeError(f"indices must be a list of block numbers, not {indices!r}")
    indices = list(indices)
    for index in indices:
        if isinstance(index, bool) or not isinstance(index, Integral) or index < 0:
            raise ValueError(f"A block's index must be an integer of at least 0, not {index!r}")
    return losing(tuple(sorted(set(map(int, indices)))))
