"""Resident data through a client that is not the default one, and across a restart."""

import operator
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from cluster_tools import LOOPBACK, ccam_cluster, plugin_of, process_cluster
from distributed import Client, LocalCluster, futures_of
from numpy.testing import assert_allclose
from resident_tools import kill, row_of

import dask_ccam
from dask_ccam._resident.scheduler.registry import ResidentRegistry

VALUES = np.random.default_rng(0).random((60, 8))


def lazy():
    return da.from_array(VALUES, chunks=(10, 8)).map_blocks(np.copy)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("default", ["none", "another"])
def test_every_function_uses_the_client_that_it_is_given(default, enabled):
    options = {"processes": False, "protocol": "tcp", "threads_per_worker": 1, **LOOPBACK}
    with (
        dask.config.set({"ccam.enabled": enabled}),
        LocalCluster(n_workers=0, **options) as idle,
        Client(idle, set_as_default=default == "another"),
        LocalCluster(n_workers=3, **options) as cluster,
        Client(cluster, set_as_default=False) as c,
    ):
        dask_ccam.install(c)
        kept = dask_ccam.persist(lazy(), redundancy=1, client=c)
        assert_allclose(c.compute(dask_ccam.rechunk(kept, (60, 2))).result(), VALUES)
        coded = dask_ccam.encode(lazy(), redundancy=1, client=c)
        assert_allclose(c.compute(coded @ np.ones(8)).result(), VALUES.sum(axis=1))
        assert_allclose(coded.compute(), VALUES)
        parts = dask_ccam.replicate(lazy(), redundancy=1, client=c)
        assert_allclose(c.compute(dask_ccam.map_reduce(np.sum, parts)).result(), VALUES.sum())
        assert dask_ccam.private_matmul(np.eye(2, dtype=int), [3, 4], client=c).tolist() == [3, 4]
        assert len(dask_ccam.report(c).to_dict()["residents"]) == 3 * enabled
        with pytest.raises(ZeroDivisionError):
            dask_ccam.persist(dask.delayed(operator.truediv)(1, 0), client=c)
        dask_ccam.uninstall(c)
        assert "ccam" not in cluster.scheduler.plugins
        assert not idle.scheduler.tasks and "ccam" not in idle.scheduler.plugins


@pytest.mark.parametrize("nout", [None, 2])
@ccam_cluster(workers=3)
async def test_a_bare_delayed_value_is_persisted(c, s, *workers, nout):
    draw = dask.delayed(lambda: tuple(np.random.default_rng().random(2)), nout=nout)
    kept = await dask_ccam.persist(draw(), redundancy=1)
    before = await c.compute(kept)
    assert row_of(s)["shape"] == [1]
    await kill(s, *(worker for worker in workers if kept.key in worker.data))
    assert await c.compute(kept) == before


def test_a_restart_drops_all_resident_data_and_restarts_every_worker():
    def hold():
        return (
            dask_ccam.persist(lazy(), redundancy=1),
            dask_ccam.encode(lazy(), redundancy=1),
            dask_ccam.replicate(lazy(), redundancy=1),
        )

    with process_cluster(2) as client:
        kept, coded, parts = hold()
        before = set(client.nthreads())
        client.restart()
        assert len(client.nthreads()) == 2 and before.isdisjoint(client.nthreads())
        assert not dask_ccam.report().to_dict()["residents"]
        assert all(future.cancelled() for future in futures_of(kept))
        assert "restarted" in str(client.compute(coded @ np.ones(8)).exception())
        with pytest.warns(UserWarning, match="Dask's own rechunk"):
            dask_ccam.rechunk(client.persist(lazy()), (60, 2))
        kept, coded, parts = hold()
        assert_allclose((kept @ np.ones(8) - coded @ np.ones(8)).compute(), 0, atol=1e-12)
        assert_allclose(dask_ccam.map_reduce(np.sum, parts).compute(), VALUES.sum())
        del kept, coded, parts


@ccam_cluster(workers=3)
async def test_a_restart_while_chunks_are_kept_only_for_their_stripe_or_are_lost(c, s, *workers):
    futures = await c.scatter([np.full(100, i) for i in range(8)])
    await dask_ccam.persist(futures, redundancy=1)
    s.client_releases_keys([futures[0].key], c.id, "test")
    await s.remove_worker(workers[0].address, stimulus_id="test")
    await s.restart(wait_for_workers=False, stimulus_id="test")
    assert not s.tasks and not s.workers


@ccam_cluster(workers=3)
async def test_a_client_that_leaves_costs_no_look_at_the_data_of_others(c, s, *workers):
    kept = await dask_ccam.persist(lazy(), redundancy=1), await dask_ccam.encode(lazy(), redundancy=1)
    residents = plugin_of(s).extension(ResidentRegistry)
    with mock.patch.object(residents.store, "workers") as survey:
        residents.client_removed("another")
    assert not survey.called and len(residents.datasets) == len(kept)
