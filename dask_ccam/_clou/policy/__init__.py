"""Decisions as pure functions of measurements and a clock. Nothing here knows about Dask."""
