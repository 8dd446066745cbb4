"""Settings, other schedulers and restarts."""

import logging
import subprocess
import sys
from concurrent.futures import CancelledError

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from cluster_tools import LOOPBACK, process_cluster, wait_until
from distributed import Client, Future, wait

import dask_ccam
from virtual import VirtualCluster
from virtual.processes import compute

VALUES = np.random.default_rng(0).random((1200, 600))


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr("dask_ccam._api.planning._warned", set())
    monkeypatch.setattr("dask_ccam._config._reported", set())


def test_without_the_rewrite_a_product_is_dasks_own_and_is_rescued():
    a = da.from_array(VALUES.astype("f4"), chunks=(300, 100))
    with VirtualCluster(4) as cluster:
        expected, name = (a.T @ a).compute(), (a.T @ a).name
        with dask.config.set({"ccam.rewrite": "False"}), dask_ccam.protect():
            cluster.workers[0].process.stop()
            assert (a.T @ a).name == name and (a.T @ a).compute().tobytes() == expected.tobytes()
            assert "ccam.rewrite is false" in repr(dask_ccam.explain(a.T @ a))
            cluster.workers[0].process.resume()
            wait(kept := (a + 1).rechunk((300, -1)).persist())
            for _ in range(5):
                (kept @ np.ones((600, 8))).compute()
        assert not dask_ccam.report().to_dict()["residents"]


@pytest.mark.parametrize(
    "config, nearest",
    [
        (dask.config.collect_env({"DASK_CCAM__FENCEAFTER": "1s"}), "ccam.fence-after"),
        (dask.config.collect_env({"DASK_CCAM_RESCUE": "False"}), "ccam.rescue"),
        ({"ccam": {"redundency": 2}}, "ccam.redundancy"),
        ({"ccam": {"Strict": True}}, "ccam.strict"),
    ],
)
def test_a_misspelt_key_gets_one_warning(config, nearest, monkeypatch):
    monkeypatch.setattr(dask.config, "config", dask.config.merge(dask.config.config, config))
    with pytest.warns(UserWarning, match=f"Did you mean {nearest} ") as caught:
        for _ in range(2):
            dask_ccam.matmul(da.ones((2, 2)), da.ones((2, 2)))
    assert len(caught) == 1


@pytest.mark.parametrize("wrong, hint", [("tcp://127.0.0.1:1", r"Client\(address\)"), (3, "not int")])
def test_a_wrong_client_names_its_cause(wrong, hint):
    for call in (dask_ccam.install, dask_ccam.uninstall, lambda client: dask_ccam.testing.kill(client, 0)):
        with pytest.raises(TypeError, match=hint):
            call(wrong)


class OtherClient:
    def get(self, graph, keys, **options):
        return dask.get(graph, keys)


@pytest.mark.parametrize("scheduler", [None, "threads", OtherClient().get])
def test_work_that_goes_past_the_cluster_is_told_of_once(scheduler):
    with (
        dask.config.set(scheduler=scheduler),
        pytest.warns(UserWarning, match="does nothing for it") as caught,
        dask_ccam.protect(),
    ):
        assert [da.ones(3).sum().compute() for _ in range(2)] == [3, 3]
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_look_at_something_small_is_not_told_of():
    with VirtualCluster(1), dask_ccam.protect():
        assert da.ones(3).sum().compute(scheduler="sync") == da.ones(3).sum().compute() == 3


SEPARATE_ARRAYS = """
import numpy as np, dask_array as da, dask_ccam
from distributed import Client
with Client(n_workers=3, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
    x = da.from_array(np.arange(3600.0).reshape(60, 60), chunks=20)
    expected = (x @ x.T + 1).sum(axis=0).compute()
    with dask_ccam.protect() as job, dask_ccam.testing.freeze(client, 0):
        assert ((x + 0) @ x.T + 1).sum(axis=0).compute().tobytes() == expected.tobytes()
    assert [row["state"] for row in job.report().to_dict()["jobs"]] == ["finished"]
"""


def test_the_separate_dask_array_package_is_rescued():
    if subprocess.run([sys.executable, "-c", "import dask_array"], capture_output=True).returncode:
        pytest.skip("dask-array is not installed")
    subprocess.run([sys.executable, "-c", SEPARATE_ARRAYS], check=True, timeout=200)


def promote(client):
    wait(a := da.from_array(VALUES, (300, 600)).map_blocks(np.copy).persist())

    def is_promoted():
        (a @ np.random.default_rng().random((600, 8))).compute()
        return ("promoted", "healthy") in {(row["kind"], row["state"]) for row in residents()}

    with dask_ccam.enable():
        wait_until(is_promoted)
    return a


def residents():
    return dask_ccam.report().to_dict()["residents"]


def test_closing_a_client_after_a_promotion_logs_no_error(caplog):
    with Client(n_workers=3, threads_per_worker=1, silence_logs=False, **LOOPBACK) as client:
        kept = promote(client)
        logging.getLogger("distributed.scheduler").addHandler(caplog.handler)
    logging.getLogger("distributed.scheduler").removeHandler(caplog.handler)
    assert kept.shape and not [record.message for record in caplog.records if record.levelname == "ERROR"]


def test_a_cancelled_encode_says_so():
    def slowly(block):
        compute(5)
        return block

    with VirtualCluster(3) as cluster:
        client = cluster.client

        def cancel():
            futures = [Future(key, client) for key in client.futures]
            client.loop.add_callback(client.cancel, futures, asynchronous=True)

        cluster.after(1, cancel)
        with pytest.raises(CancelledError, match="encode was cancelled"):
            dask_ccam.encode(
                da.ones((9, 9), chunks=3).map_blocks(slowly, meta=np.empty((0, 0))), redundancy=1
            )
        cluster.sleep(1)
        assert [row["state"] for row in dask_ccam.report().to_dict()["jobs"]][-1] == "cancelled"


def test_a_restart_drops_each_kind_of_resident_data_and_the_cluster_takes_more():
    def store():
        coded, sparse = (
            dask_ccam.encode(kind(VALUES), redundancy=1) for kind in (np.asarray, scipy.sparse.csr_array)
        )
        parts = dask_ccam.replicate(VALUES, redundancy=1)
        kept = dask_ccam.persist(da.from_array(VALUES, 300) + 0, redundancy=1)
        return [
            lambda: coded.matvec(np.ones(600)).sum(),
            lambda: sparse.matvec(np.ones(600)).sum(),
            lambda: dask_ccam.map_reduce(np.sum, parts).compute(),
            lambda: kept.sum().compute(),
            promote(client).sum().compute,
        ]

    with process_cluster(3) as client:
        old = store()
        assert [use() for use in old] == [pytest.approx(VALUES.sum())] * 5
        client.restart(timeout=120)
        assert not residents()
        for use in old:
            with pytest.raises((dask_ccam.DataLost, CancelledError)):
                use()
        assert [use() for use in store()] == [pytest.approx(VALUES.sum())] * 5
        del old, use
