"""The mathematics of coded products: code families, exact integer codes and the accuracy guard."""

from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._codes.families import CODE_NAMES, get_code, refusal

__all__ = ["CODE_NAMES", "InaccurateDecode", "get_code", "refusal"]
