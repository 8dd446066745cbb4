"""Measurements of dask_ccam. `python -m benchmarks` lists them."""
