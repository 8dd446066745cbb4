"""Getting the plugin on to a cluster, and off it."""

import asyncio
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import dask
import pytest
from cluster_tools import LOOPBACK, assert_clean, ccam_cluster, plugin_of, start_worker, totals, until
from distributed import Client, Scheduler, Worker
from holding import Hold, operands, role
from numpy.testing import assert_allclose

import dask_ccam


def test_importing_changes_nothing_in_dask_and_compiles_nothing():
    script = """
import copy, sys, dask, dask.array, distributed
had_numba = "numba" in sys.modules  # dask.array imports it where pydata/sparse is installed
before = copy.deepcopy(dask.config.config)
import dask_ccam
dask_ccam.matmul, dask_ccam.encode, dask_ccam.testing
assert {key: value for key, value in dask.config.config.items() if key != "ccam"} == before
assert dask.config.get("ccam.redundancy") == "auto"
assert ("numba" in sys.modules) == had_numba and "dask_ccam._kernels.loops" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@ccam_cluster(install=False)
async def test_the_first_product_installs_the_plugin(c, s, *workers):
    a, b, expected = operands()
    assert "ccam" not in s.plugins
    with dask_ccam.testing.lose_blocks([0]):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b, redundancy=1)), expected)
    assert totals(s)["decoded_blocks"] == 1


@ccam_cluster(install=False)
async def test_installing_twice_at_once_starts_one_plugin(c, s, *workers):
    await asyncio.gather(dask_ccam.install(c), dask_ccam.install(c))
    plugin = plugin_of(s)
    await dask_ccam.install(c)
    assert plugin_of(s) is plugin


def test_preload():
    async def main():
        async with Scheduler(preload=["dask_ccam"], **LOOPBACK) as s, start_worker(s) as worker:
            await until(lambda: "ccam" in worker.plugins)

    asyncio.run(main())


@ccam_cluster(install=False)
async def test_uninstalling_in_the_middle_of_a_job(c, s, *workers):
    a, b, expected = operands()
    before = set(vars(s)), dict(s.handlers), set(vars(workers[0]))
    await dask_ccam.install(c)
    with Hold(workers[1:], role("parity")) as hold:
        future = c.compute(dask_ccam.matmul(a, b, code="polynomial", redundancy=1))
        await until(lambda: hold.held)
        await dask_ccam.uninstall(c)
    assert_allclose(await future, expected)
    await until(lambda: "ccam" not in workers[0].plugins)
    assert "ccam" not in s.plugins
    assert set(vars(s)) == before[0]
    assert set(vars(workers[0])) == before[2]
    assert s.handlers == before[1]
    assert_allclose(await c.compute(dask_ccam.matmul(a + 0, b)), expected)
    await until(lambda: "ccam" in s.plugins)


def test_uninstalling_undoes_the_patches_of_the_whole_process():
    script = """
import time, dask.array.optimization, dask.bag.core, distributed.semaphore, dask_ccam
from dask._expr import HLGExpr
from distributed import Client

def changed():
    return {name for owner, old in before.items() for name in old if vars(owner)[name] is not old[name]}

def use(client):
    with dask_ccam.protect():
        assert client.submit(abs, -1, pure=False).result() == 1
    assert client.cluster.scheduler.plugins["ccam"].history.snapshot({}, [])["timeline"]

owners = dask.array.optimization, dask.bag.core, distributed.client, distributed.semaphore, HLGExpr, Client
before = {owner: dict(vars(owner)) for owner in owners}
options = dict(processes=False, n_workers=2, dashboard_address=None)
with Client(**options) as first:
    for _ in range(2):
        use(first)
        patched = changed()
        assert len(patched) == 7, patched
        with Client(**options) as second:
            use(second)
            dask_ccam.uninstall(second)
        assert changed() == patched
        dask_ccam.uninstall(first)
        while any("ccam" in worker.plugins for worker in first.cluster.workers.values()):
            time.sleep(0.01)
        assert not changed(), changed()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=80)


def test_the_architecture_page_lists_every_patch(request):
    page = (request.config.rootpath / "docs" / "architecture.md").read_text("utf-8")
    listed = set(re.findall(r"[\w-]+", page[page.index("## Patches") :].split("\n## ")[0]))
    sources = "".join(
        path.read_text("utf-8") for path in Path(dask_ccam.__file__).parent.glob("_compat/*.py")
    )
    patched = set(re.findall(r'patches\.(?:set|put)\([\w.]+, "([\w-]+)"', sources))
    assert patched and patched - listed == set()


@pytest.mark.parametrize(("value", "seconds"), [("20s", 20), ("20", 20), (20, 20), ("1 minute", 60)])
@ccam_cluster(workers=1, install=False)
async def test_the_scheduler_reads_how_long_a_silence_may_last(c, s, worker, *, value, seconds):
    with dask.config.set({"ccam.unresponsive-after": value}):
        await dask_ccam.install(c)
    await until(lambda: plugin_of(s).profiles.patience == seconds)


@ccam_cluster(workers=1, install=False)
async def test_a_bad_limit_on_silence_is_refused(c, s, worker):
    for value in ("soon", "", 0, "-1s", True, None, "null", "inf", float("inf"), float("nan"), [1]):
        with (
            dask.config.set({"ccam.unresponsive-after": value}),
            pytest.raises(ValueError, match=r"ccam\.unresponsive-after must be"),
        ):
            await dask_ccam.install(c)
    assert "ccam" not in s.plugins
    with dask.config.set({"ccam.unresponsive-after": " Auto "}):
        await dask_ccam.install(c)
    assert "ccam" in s.plugins


def no_such_package(name):
    return None


@ccam_cluster(install=False)
async def test_a_scheduler_without_the_package_says_so(c, s, *workers, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", no_such_package)
    with pytest.raises(ImportError, match="not installed on the scheduler"):
        await dask_ccam.install(c)


def remove_package(worker: Worker):
    def refuse(**kwargs):
        raise ModuleNotFoundError("No module named 'dask_ccam'")

    worker.handlers["plugin-add"] = refuse


@ccam_cluster(workers=2, install=False)
async def test_a_worker_without_the_package_is_named_and_avoided(c: Client, s, bare, able):
    a, b, expected = operands()
    remove_package(bare)
    with pytest.warns(UserWarning, match=f"{bare.address} cannot run dask_ccam"):
        await dask_ccam.install(c)
        await c.submit(abs, 1)
    with Hold([bare], lambda key, mark: bool(mark)):
        assert_allclose(await c.compute(dask_ccam.matmul(a, b)), expected)
    await able.close()
    future = c.compute(dask_ccam.matmul(a + 1, b))
    with pytest.raises(ImportError, match="is the package installed there"):
        await future
    await c.cancel(future)


def test_install_needs_a_client():
    with pytest.raises(RuntimeError, match="Client"):
        dask_ccam.install()


def test_a_cluster_of_threads():
    a, b, expected = operands()
    with Client(processes=False, n_workers=2, dashboard_address=None) as client:
        assert_allclose(dask_ccam.matmul(a, b, redundancy=1).compute(), expected)
        client.sync(assert_clean, client.cluster.scheduler)
