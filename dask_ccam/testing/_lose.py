"""Lose coded blocks on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from numbers import Integral

from dask_ccam._api.options import MAX_REDUNDANCY, losing
from dask_ccam._products.client.plan import MAX_GROUP_BLOCKS

_MOST_BLOCKS = MAX_GROUP_BLOCKS * (1 + MAX_REDUNDANCY)


def lose_blocks(indices: Iterable[int]) -> AbstractContextManager[None]:
    """Within this context, these coded blocks of every group never arrive, on any scheduler.

    It covers arrays that are built and computed inside it, and needs an explicit ``redundancy``.
    Losing more blocks of a group than that raises.

    Parameters
    ----------
    indices
        A group's k plain products are numbered from 0 in row-major order, and its parities follow.
        An index that a short group lacks is ignored there. One that every group lacks gives a warning
        on leaving, and one that no group could have is refused.

    Examples
    --------
    >>> with lose_blocks([0]):  # doctest: +SKIP
    ...     dask_ccam.matmul(a, b, redundancy=1).compute()
    """
    if not isinstance(indices, Iterable):
        raise TypeError(f"indices must be a list of block numbers, not {indices!r}")
    lost: set[int] = set()
    for index in indices:
        if isinstance(index, bool) or not isinstance(index, Integral) or index < 0:
            raise ValueError(f"A block's index must be an integer of at least 0, not {index!r}")
        if index >= _MOST_BLOCKS:
            raise ValueError(f"There is no block of index {index}: no group has more than {_MOST_BLOCKS}")
        lost.add(int(index))
    return losing(tuple(sorted(lost)))
