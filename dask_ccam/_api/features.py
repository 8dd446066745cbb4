"""The features that join the core on the scheduler."""

from dask_ccam._products.scheduler import extension as products
from dask_ccam._resident.scheduler import extension as resident

FEATURES = (products.extension, resident.extension)
