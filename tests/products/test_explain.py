import json

import dask
import dask.array as da
import numpy as np
import pytest
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from graph_tools import marks

from dask_ccam import explain, matmul
from dask_ccam._protocol.summary import Summary

a, b = da.ones((3000, 2000), chunks=1000), da.ones((2000, 2000), chunks=1000)


def test_an_explicit_redundancy():
    z = matmul(a, b, redundancy=2)
    (product,) = json.loads(json.dumps(explain(z + 1).to_dict(), allow_nan=False))["products"]
    assert product["coded"]
    assert [product[key] for key in ("code", "k", "n", "groups", "losses_tolerated")] == ["rkrp", 6, 8, 1, 2]
    assert product["extra_transfer_bytes"] > product["extra_memory_bytes"] > 0
    found = marks(z.dask)
    plain = sum(mark.flops for mark in found if mark.role == "panel")
    extra = sum(mark.flops for mark in found if mark.role in ("parity", "encode"))
    assert product["extra_work"] == pytest.approx(extra / plain, rel=0.02)
    for text in (repr(explain(z)), explain(z)._repr_html_()):
        assert "1 product, 1 coded" in text
        assert "rkrp, k = 6, n = 8" in text


def test_auto_promises_nothing():
    (product,) = explain(matmul(a, b)).products
    assert (product.coded, product.redundancy, product.losses_tolerated) == (True, "auto", 0)


def test_a_product_that_is_still_dasks_own():
    with dask.config.set({"ccam.redundancy": 1}):
        (product,) = explain(a @ b).products
    assert (product.rewritten, product.coded, product.n) == (False, False, 7)
    assert "optimize()" in product.reason


def test_uncoded_products_say_why():
    explanation = explain(matmul(a[a[:, 0] > 0], b))
    assert "no: its chunk sizes are unknown" in repr(explanation)
    assert json.loads(json.dumps(explanation.to_dict(), allow_nan=False))["products"][0]["shape"] == [
        None,
        2000,
    ]
    assert repr(explain(a)) == "No products"


def test_any_layer_may_describe_itself():
    class Described(MaterializedLayer):
        def ccam_summary(self):
            return Summary("<it>", [1], "f8", "why", coded=True, kind="map", details={"<label>": "text"})

    graph = HighLevelGraph({"x": Described({("x", 0): np.ones(1)})}, {"x": set()})
    explanation = explain(da.Array(graph, "x", ((1,),), float) + matmul(a, b))
    assert repr(explanation).startswith("1 map, 1 product, 1 coded, 1 on demand, 1 rescued")
    assert "<label>           text" in repr(explanation)
    assert "<label>" not in explanation._repr_html_()
