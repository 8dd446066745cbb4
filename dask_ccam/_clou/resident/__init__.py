"""The scheduler's side of data that stays on the workers: where its blocks are, and their repair."""

from dask_ccam._clou.resident.registry import Residents

__all__ = ["Residents"]
