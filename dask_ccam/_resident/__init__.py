"""Data that is encoded once and stays on the workers, as the client sees it."""

from dask_ccam._resident.array import CodedArray
from dask_ccam._resident.encoding import encode
from dask_ccam._resident.partitions import replicate
from dask_ccam._resident.reduction import map_reduce

__all__ = ["CodedArray", "encode", "map_reduce", "replicate"]
