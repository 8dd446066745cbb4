"""The features that join the core on the scheduler."""

from dask_ccam._api import worker_versions
from dask_ccam._jobs import scheduler as jobs
from dask_ccam._polynomial import scheduler as polynomial
from dask_ccam._products.scheduler import extension as products
from dask_ccam._promotion import scheduler as promotion
from dask_ccam._protect import extension as protect
from dask_ccam._rechunk import scheduler as rechunk
from dask_ccam._resident import extension as resident

FEATURES = (
    products.extension,
    resident.extension,
    polynomial.extension,
    rechunk.extension,
    promotion.extension,
    protect.extension,
    jobs.extension,
    worker_versions.extension,
)
