"""The kernels that run on one worker. They know nothing of Dask.

Importing this package neither imports numba nor compiles. No kernel starts threads for its
arithmetic (BLAS keeps the limit that the worker gave it), holds the GIL for long, or mutates an input.
"""

from dask_ccam._kernels.mixing import combine, warm
from dask_ccam._kernels.product import add_blocks, panel_product
from dask_ccam._kernels.strips import STRIPS

__all__ = ["STRIPS", "add_blocks", "combine", "panel_product", "warm"]
