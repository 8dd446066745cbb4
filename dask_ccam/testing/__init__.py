"""Faults to test a program against: lost blocks, and slow, frozen or killed worker processes."""

from dask_ccam.testing._faults import freeze, kill, slow
from dask_ccam.testing._lose import lose_blocks

__all__ = ["freeze", "kill", "lose_blocks", "slow"]
