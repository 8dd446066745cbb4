"""The kernels that run on one worker. They know nothing of Dask.

Importing this package neither imports numba nor compiles. No kernel starts threads for its
arithmetic (BLAS keeps the limit that the worker gave it), holds the GIL for long, or mutates an input.
"""

from dask_ccam._gamma.dtypes import working_dtype
from dask_ccam._gamma.jit import lazy_kernel
from dask_ccam._gamma.mixing import combine, warm
from dask_ccam._gamma.product import add_blocks, panel_product
from dask_ccam._gamma.triangles import pack_triangle, unpack_triangle

__all__ = [
    "add_blocks",
    "combine",
    "lazy_kernel",
    "pack_triangle",
    "panel_product",
    "unpack_triangle",
    "warm",
    "working_dtype",
]
