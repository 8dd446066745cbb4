"""The mathematics of coded products: code families, exact integer codes and the accuracy guard."""

from dask_ccam._codes.code import Code
from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._codes.families import (
    CODE_NAMES,
    best_group_shape,
    get_code,
    group_limits,
    refusal,
    working_dtype,
)

__all__ = [
    "CODE_NAMES",
    "Code",
    "InaccurateDecode",
    "best_group_shape",
    "get_code",
    "group_limits",
    "refusal",
    "working_dtype",
]
