"""Coroutines as tests. Dask's `gen_test` would also reset the config for every test that follows."""

import asyncio
import functools


def run_async(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run
