"""The mathematics of coded products: code families, exact integer codes and the accuracy guard."""

from dask_ccam._codes.code import Code
from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._codes.families import (
    CODE_NAMES,
    get_code,
    group_limits,
    refusal,
    working_dtype,
)

__all__ = [
    "CODE_NAMES",
    "Code",
    "InaccurateDecode",
    "get_code",
    "group_limits",
    "refusal",
    "working_dtype",
]
