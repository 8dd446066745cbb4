"""The kernels that run on one worker. They know nothing of Dask.

Importing this package neither imports numba nor compiles. No kernel starts threads for its
arithmetic (BLAS keeps the limit that the worker gave it), holds the GIL for long, or mutates an input.
"""

from dask_ccam._kernels.dtypes import working_dtype
from dask_ccam._kernels.jit import lazy_kernel
from dask_ccam._kernels.mixing import combine, warm
from dask_ccam._kernels.product import add_blocks, panel_product
from dask_ccam._kernels.strips import STRIPS, StripProduct, has_strips, rows_of
from dask_ccam._kernels.triangles import pack_triangle, unpack_triangle

__all__ = [
    "STRIPS",
    "StripProduct",
    "add_blocks",
    "combine",
    "has_strips",
    "lazy_kernel",
    "pack_triangle",
    "panel_product",
    "rows_of",
    "unpack_triangle",
    "warm",
    "working_dtype",
]
