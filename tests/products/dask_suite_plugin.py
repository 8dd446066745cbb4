"""A pytest plugin that runs Dask's installed tests on this package, and counts what really happened."""

import contextlib
import json
import os
from collections import Counter
from pathlib import Path

import dask
import dask.array as da
import pytest
from graph_tools import counting

import dask_ccam
from dask_ccam._products.client.layer import ProductLayer
from dask_ccam.testing import lose_blocks

_totals = {}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("way", os.environ["CCAM_WAYS"].split(), indirect=True)


@pytest.fixture(autouse=True)
def way(request, monkeypatch):
    totals = _totals.setdefault(request.param, {}).setdefault(request.node.originalname, Counter())
    build = ProductLayer.__init__

    def counted(*args, **kwargs):
        totals["products"] += 1
        build(*args, **kwargs)

    monkeypatch.setattr(ProductLayer, "__init__", counted)
    with contextlib.ExitStack() as stack:
        if request.param.startswith("matmul"):
            monkeypatch.setattr(da, "matmul", dask_ccam.matmul)
            monkeypatch.setattr(da.routines, "matmul", dask_ccam.matmul)
        else:
            stack.enter_context(dask.config.set({"ccam.redundancy": 0}))  # however small the product
            stack.enter_context(dask_ccam.enable())
        if request.param.endswith("lossy"):
            stack.enter_context(dask.config.set({"ccam.redundancy": 1}))
            stack.enter_context(lose_blocks([0]))
        counts = stack.enter_context(counting())
        yield
    totals.update(counts)


def pytest_sessionfinish():
    Path(os.environ["CCAM_TOTALS"]).write_text(json.dumps(_totals))
