"""Products and the rewrite on a real scheduler."""

import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from cluster_tools import LOOPBACK, ccam_cluster, process_cluster, wait_until
from dask.utils import key_split
from distributed import Client, Worker
from graph_tools import array, assert_close, product_layers

import dask_ccam
from dask_ccam.testing import freeze, lose_blocks

a, b = array((12, 8), (4, 4)), array((8, 6), (4, 3), seed=1)
EXPECTED = a.compute() @ b.compute()
BUILT_BEFORE_ANY_CLIENT = dask_ccam.matmul(a, b)


@ccam_cluster(workers=2, install=False)
async def test_a_product_built_before_the_client_installs_the_plugin(c, s, *workers):
    assert_close(await c.compute(BUILT_BEFORE_ANY_CLIENT), EXPECTED)
    assert "ccam" in s.plugins


@ccam_cluster(workers=2, install=False, config={"ccam.enabled": False})
async def test_disabled_installs_nothing(c, s, *workers):
    assert_close(await c.compute(dask_ccam.matmul(a, b, redundancy=1)), EXPECTED)
    assert "ccam" not in s.plugins


@ccam_cluster(workers=2)
async def test_listed_parities_never_become_the_schedulers_work(c, s, *workers):
    await dask_ccam.uninstall(c)
    with dask.config.set({"ccam.redundancy": 2}), pytest.MonkeyPatch.context() as patch:
        patch.setattr("dask_ccam._api.matmul.install_if_on_cluster", lambda: None)
        z = dask_ccam.matmul(a, b)
    assert "ccam-parity" in set(map(key_split, z.dask))
    assert_close(await c.compute(z, optimize_graph=False), EXPECTED)
    assert "ccam-product" in s.task_prefixes
    assert not [prefix for prefix in s.task_prefixes if "parity" in prefix]


@ccam_cluster(workers=2, config={"ccam.redundancy": 1})
async def test_a_persisted_plain_result_is_not_reused(c, s, *workers):
    x = a @ b + 1
    plain = await c.persist(x)
    with lose_blocks([0]):
        rewritten = await c.persist(dask_ccam.optimize(x))
    assert_close(await c.compute(rewritten), await c.compute(plain))
    assert "ccam-parity" in s.task_prefixes


@pytest.fixture
def remote_client(tmp_path):
    """The scheduler is a process that has seen none of this one's settings."""
    file = tmp_path / "scheduler.json"
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--scheduler-file", str(file)]
    command += ["--host", "127.0.0.1", "--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        with Client(scheduler_file=str(file), timeout=120) as client:
            workers = [client.sync(start_worker, client.scheduler.address) for _ in range(2)]
            yield client
            for worker in workers:
                client.sync(worker.close)
    finally:
        scheduler.terminate()
        scheduler.wait()


async def start_worker(address):
    return await Worker(address, nthreads=1, dashboard=False, **LOOPBACK)


def test_the_rewrite_holds_through_every_route(remote_client, tmp_path):
    xr, zarr = pytest.importorskip("xarray"), pytest.importorskip("zarr")
    client = remote_client

    def to_zarr(x):
        x.to_zarr(tmp_path / "x.zarr")
        return zarr.open(tmp_path / "x.zarr")[:]

    routes = [
        lambda x: x.compute(),
        lambda x: x.compute(optimize_graph=False),
        lambda x: x.persist().compute(),
        lambda x: client.compute(x).result(),
        lambda x: dask.delayed(np.copy)(x).compute(),
        lambda x: xr.DataArray(x).compute().values,
        to_zarr,
    ]
    for factor, route in enumerate(routes, start=1):
        with dask.config.set({"ccam.redundancy": 1}), dask_ccam.enable(), lose_blocks([0]):
            assert_close(route((factor * a) @ b), factor * EXPECTED)
        wait_until(lambda n=factor: dask_ccam.report().to_dict()["decoded_blocks"] >= n)

    def builds_plain_products():
        return not (da.ones((400, 400), chunks=200) @ da.ones((400, 400), chunks=200)).name.startswith("ccam")

    with dask_ccam.enable():
        assert not builds_plain_products()
        assert client.run_on_scheduler(builds_plain_products)


def test_a_product_that_no_worker_can_hold_is_refused():
    x = da.ones((10**6, 10**6), chunks=-1)
    figures = r"holds 21.83 TiB.*largest worker's memory limit"
    with process_cluster(workers=1), pytest.raises(MemoryError, match=figures):
        dask_ccam.matmul(x, x)


def workloads():
    xr = pytest.importorskip("xarray")
    rng = da.random.default_rng(0)
    x, y = rng.random((60, 40), chunks=20), rng.random((40, 60), chunks=20)

    def xarray_dot(use_opt_einsum):
        with xr.set_options(use_opt_einsum=use_opt_einsum):
            return xr.dot(xr.DataArray(x, dims=["i", "j"]), xr.DataArray(y, dims=["j", "k"]), dim="j").data

    return {
        "operator": x @ y,
        "dot": (x + 1).dot(y),
        "tensordot": da.tensordot(x, y, axes=((0, 1), (1, 0))),
        "einsum": da.einsum("ij,jk->ki", x, y),
        "cov": da.cov(x),
        "corrcoef": da.corrcoef(y),
        "svd_compressed": da.linalg.svd_compressed(x, 3, seed=0)[1],
        "xarray": xarray_dot(False),
        "xarray opt_einsum": xarray_dot(True) + 1,
    }


@pytest.mark.parametrize("redundancy", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_everything_finishes_with_a_worker_frozen(redundancy):
    expected = dask.compute(workloads(), scheduler="sync")[0]
    with process_cluster(workers=3) as client:
        with dask.config.set({"ccam.redundancy": redundancy}), dask_ccam.enable():
            arrays = workloads()
        for name, x in arrays.items():
            assert product_layers(x)
            # The worker stays frozen for longer than the result is waited for.
            with freeze(client, 0):
                future = client.compute(x)
                np.testing.assert_allclose(future.result(timeout=60), expected[name], atol=1e-9)
            del future
