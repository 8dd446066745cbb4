"""`dask_ccam.rechunk`."""

from __future__ import annotations

import warnings
from typing import Any

import dask.array as da
from dask.array.core import Array

from dask_ccam._api.options import read_flag
from dask_ccam._compat.expression_arrays import from_expression_array, to_expression_array
from dask_ccam._rechunk.client import MAX_PIECES, coded_rechunk, count_pieces, new_chunks, why_not_codable


def rechunk(x: da.Array, chunks: Any) -> da.Array:
    """`x.rechunk(chunks)`, without a restart or a wait for a repair when a worker freezes or dies.

    Each new chunk takes its pieces from any k of the n blocks of each stripe that `persist` made.

    Parameters
    ----------
    x
        An array that `dask_ccam.persist` returned. Any other gets Dask's own rechunk, with a warning.
    chunks
        The new chunks, in any form that `dask.array.rechunk` takes.

    Returns
    -------
    dask.array.Array
        An ordinary lazy array, with the chunks and the bits of ``x.rechunk(chunks)``.

    Examples
    --------
    >>> rows = persist(da.ones((1000, 1000), chunks=(100, -1)), redundancy=1)  # doctest: +SKIP
    >>> rechunk(rows, (-1, 100)).numblocks  # doctest: +SKIP
    (1, 10)
    """
    if not isinstance(x, da.Array | Array):
        hint = " Pass its .data." * isinstance(getattr(x, "data", None), da.Array)
        raise TypeError(f"rechunk takes a Dask array from dask_ccam.persist, not {type(x).__name__}.{hint}")
    rescue = read_flag("rescue")
    if not read_flag("enabled") or x.size == 0 or x.ndim == 0:
        return x.rechunk(chunks)
    array = x if isinstance(x, Array) else from_expression_array(x)
    if not (reason := why_not_codable(array)):
        if (new := new_chunks(array, chunks)) == x.chunks:
            return x
        if (pieces := count_pieces(x.chunks, new)) <= MAX_PIECES:
            result = coded_rechunk(array, new, rescue)
            return result if array is x else to_expression_array(result)
        reason = f"it would be cut into {pieces:,} pieces, and the limit is {MAX_PIECES:,}"
    result = x.rechunk(chunks)
    warnings.warn(f"This array gets Dask's own rechunk, because {reason}", stacklevel=2)
    return result
