"""Steps that go from the client to the workers, with no graph."""

import asyncio
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from cluster_tools import process_cluster, wait_until
from distributed import Client, get_worker, wait
from resident_tools import assert_guarantee, sample

import dask_ccam
from dask_ccam import _tuning as tuning
from dask_ccam._resident import worker as resident_tasks
from dask_ccam._resident.steps import messages
from dask_ccam._resident.steps.links import links_of
from virtual import VirtualCluster
from virtual.processes import compute, current, use_device

RNG = np.random.default_rng(0)
A, X = RNG.random((120, 10)), RNG.random(10)


@pytest.fixture
def cluster():
    with VirtualCluster(4, config={"ccam.repair-delay": "1h"}) as cluster:
        yield cluster
        for worker in cluster.workers:
            worker.process.resume()
        cluster.sleep(1)
        cluster.assert_clean()
        assert not cluster.surprises()
        assert all(worker.state.nthreads == 1 for worker in cluster.workers)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_BLOCK_BYTES", 1)


@pytest.fixture
def multiplied(monkeypatch):
    """The worker of each block that is multiplied, which takes 0.1 s."""
    names, multiply = [], resident_tasks.multiply_block

    def slowly(*args):
        names.append(current().name)
        compute(0.1)
        return multiply(*args)

    monkeypatch.setattr(resident_tasks, "multiply_block", slowly)
    return names


def graphs(cluster):
    """How many products have been tasks."""
    return sum(
        ("coded-matmul" in line or "map-reduce" in line) and "-> waiting" in line for line in cluster.trace
    )


def report(cluster):
    return dask_ccam.report(cluster.client).to_dict()


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int16", "bool", ">f4"])
def test_a_bare_product_makes_no_task(cluster, dtype):
    a, x, y = (sample(RNG, shape, dtype) for shape in ((60, 10), (10, 3), (60,)))
    coded = dask_ccam.encode(a, redundancy=1)
    coded.rmatvec(y)  # a graph makes the transposed encoding
    before = graphs(cluster)
    assert_guarantee(coded.matvec(x[:, 0]), a, x[:, 0])
    assert_guarantee(coded.matmat(x), a, x)
    assert_guarantee((coded @ x).compute(), a, x)
    assert_guarantee(coded.rmatvec(y), a.conj().T, y)
    assert_guarantee((x.T @ coded.T).compute(), x.T, a.T)
    assert graphs(cluster) == before


def test_the_lazy_product_is_an_ordinary_array(cluster):
    product, ones = dask_ccam.encode(A, redundancy=1) @ X, da.ones(120)
    for lazy in (ones + product, product + ones, np.add(ones, product), da.stack([product + 1])[0]):
        np.testing.assert_allclose(lazy.compute(), A @ X + 1)
    np.testing.assert_allclose((ones @ product).compute(), (A @ X).sum())
    assert type(pickle.loads(pickle.dumps(product))) is da.Array
    product[0] = -1
    assert product.compute()[0] == -1


def test_the_operand_is_read_when_the_product_is_written(cluster):
    x = X.copy()
    product = dask_ccam.encode(A, redundancy=1) @ x
    x[:] = 0
    assert_guarantee(product.compute(), A, X)


def test_a_sum_makes_no_task(cluster):
    parts = dask_ccam.replicate(A, redundancy=1)
    cluster.workers[0].process.stop()
    total = dask_ccam.map_reduce(lambda a, x: a.T @ (a @ x), parts, args=(X,)).compute()
    np.testing.assert_allclose(total, A.T @ A @ X)
    both = dask_ccam.map_reduce(lambda a: {"rows": len(a), "sum": a.sum()}, parts)
    assert both.compute() == {"rows": 120, "sum": pytest.approx(A.sum())}
    assert dask_ccam.map_reduce(lambda a: get_worker().state.nthreads < 2, parts, meta=np.ones(())).compute()
    assert graphs(cluster) == 0
    assert both["rows"].compute() == dask.compute(both)[0]["rows"] == 120


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_steps_do_not_wait_for_one_worker(cluster, fault):
    coded = dask_ccam.encode(A, redundancy=1)
    coded.matvec(X)
    cluster.sleep(0.1)
    victim, start = cluster.workers[1].process, cluster.now
    victim.stop() if fault == "frozen" else cluster.kill(victim)
    for _ in range(20):
        assert_guarantee(coded.matvec(X), A, X)
    assert cluster.now - start < 0.1 and graphs(cluster) == 0


def test_a_worker_is_done_without_though_each_has_a_plain_block(cluster):
    with dask.config.set({"array.chunk-size": "2KiB"}):
        coded = dask_ccam.encode(A, redundancy=1)
    cluster.workers[2].process.stop()
    start = cluster.now
    assert_guarantee(coded.matvec(X), A, X)
    assert cluster.now - start < 0.1


def test_a_frozen_worker_keeps_no_data_alive_and_is_not_flooded(cluster):
    coded, frozen = dask_ccam.encode(A, redundancy=1), cluster.workers[0]
    shares, do_share = [], frozen.handlers[messages.SHARE]
    frozen.handlers[messages.SHARE] = lambda **fields: shares.append(1) or do_share(**fields)
    frozen.process.stop()
    for _ in range(30):
        coded.matvec(X)
    del coded
    cluster.sleep(1)
    assert not report(cluster)["residents"]
    frozen.process.resume()
    cluster.sleep(1)
    assert len(shares) == tuning.MOST_IN_FLIGHT


def test_with_too_many_frozen_a_step_waits(cluster):
    coded = dask_ccam.encode(A, redundancy=1)
    for worker in cluster.workers[:2]:
        worker.process.stop()
    cluster.after(8, cluster.workers[0].process.resume)
    assert_guarantee(coded.matvec(X), A, X)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.csr_array])
def test_a_calm_step_does_the_work_of_one_product(cluster, multiplied, make):
    coded = dask_ccam.encode(make(A), redundancy=1)
    encoding = report(cluster)["redundant_seconds"]
    assert_guarantee(coded.matvec(X), A, X)
    assert len(multiplied) == 4 * (3 if make is np.asarray else 1) and len(set(multiplied)) == 4
    assert report(cluster)["redundant_seconds"] == encoding > 0
    cluster.workers[0].process.stop()
    assert_guarantee(coded.matvec(X), A, X)
    assert graphs(cluster) == 0


@pytest.mark.usefixtures("large")
def test_shares_follow_the_speeds_that_steps_have_shown(cluster, multiplied):
    coded = dask_ccam.encode(A, redundancy=1)
    cluster.workers[0].process.cpu.change(0.1)
    for _ in range(12):
        assert_guarantee(coded.matvec(X), A, X)
        if report(cluster)["workers"][cluster.workers[0].address]["state"] == "slow":
            break
    cluster.sleep(2)
    multiplied.clear()
    start = cluster.now
    coded.matvec(X)
    assert "0" not in multiplied and cluster.now - start < 0.45


@pytest.mark.usefixtures("large")
def test_one_step_is_enough_to_learn_that_workers_are_uneven(multiplied):
    with VirtualCluster(8) as cluster:
        coded = dask_ccam.encode(A, redundancy=2)
        for worker in cluster.workers[:4]:
            worker.process.cpu.change(0.5)
        times = []
        for _ in range(4):
            start = cluster.now
            assert_guarantee(coded.matvec(X), A, X)
            times.append(cluster.now - start)
        assert max(times[2:]) < 0.85  # perfect sharing takes 0.8, and even shares 1.2


def test_an_answer_that_cannot_be_read_leaves_the_step_to_a_graph(cluster, monkeypatch):
    coded = dask_ccam.encode(A, redundancy=1)
    monkeypatch.setattr("dask_ccam._resident.steps.race.unpack", lambda _: 1 / 0)
    assert_guarantee(coded.matvec(X), A, X)
    assert graphs(cluster)


def test_large_operands_and_results_travel_beside_the_pickle(cluster):
    a, x = RNG.random((30_000, 3)), RNG.random((3, 2))
    coded = dask_ccam.encode(a, redundancy=1)
    assert_guarantee(y := coded.matmat(x), a, x)
    for _ in range(2):
        assert_guarantee(coded.rmatmat(y), a.T, y)


def test_a_step_takes_the_next_free_thread_and_no_other(cluster, multiplied):
    coded, start = dask_ccam.encode(A, redundancy=0), cluster.now
    queue = cluster.client.map(compute, [1.0] * 8, pure=False)
    cluster.sleep(0.5)
    assert_guarantee(coded.matvec(X), A, X)
    assert 1.1 < cluster.now - start < 1.2 and graphs(cluster) == 0
    wait(queue)
    assert 2.1 < cluster.now - start < 2.2


@pytest.mark.parametrize("why", ["setting", "firewall"])
def test_a_client_that_cannot_reach_the_workers_goes_through_the_scheduler(cluster, why, monkeypatch):
    coded, relayed, relay = dask_ccam.encode(A, redundancy=1), [], cluster.scheduler.handlers[messages.RELAY]
    cluster.scheduler.handlers[messages.RELAY] = lambda **fields: relayed.append(1) or relay(**fields)
    if why == "setting":
        cluster.client.direct_to_workers = False
    else:
        monkeypatch.setattr(cluster.client, "rpc", lambda address: 1 / 0)
    for _ in range(3):
        assert_guarantee(coded.matvec(X), A, X)
        cluster.sleep(0.1)
    monkeypatch.undo()
    assert len(relayed) == 12 and graphs(cluster) == 0


def test_later_steps_spare_the_scheduler(cluster):
    coded = dask_ccam.encode(A, redundancy=1)
    coded.matvec(X)
    cluster.sleep(0.1)
    cluster.scheduler.process.stop()
    assert_guarantee(coded.matvec(X), A, X)
    cluster.scheduler.process.resume()


def test_a_refused_decode_is_left_to_plain_blocks(cluster):
    a = A.copy()
    a[::7, 0] = np.nan
    coded = dask_ccam.encode(a, redundancy=1)
    for worker in cluster.workers:
        worker.process.stop()
        assert_guarantee(coded.matvec(X), a, X)
        worker.process.resume()
        cluster.sleep(1)
    assert report(cluster)["refused_decodes"]


def test_the_report_shows_steps(cluster, multiplied):
    coded = dask_ccam.encode(A, redundancy=1)
    cluster.workers[0].process.stop()
    for _ in range(3):
        coded.matvec(X)
    found = report(cluster)
    steps = [row for row in found["groups"] if row["name"].startswith("coded-matmul")]
    assert [(row["k"], row["n"], row["arrived"]) for row in steps] == [(3, 4, 3)] * 3
    assert all(0.1 < row["reached_k"] - row["started"] < 0.11 for row in steps)
    assert len([span for span in found["timeline"] if span["task"].startswith("coded-matmul")]) == 9


def test_steps_keep_the_scheduler_from_its_idle_timeout():
    with VirtualCluster(3, config={"distributed.scheduler.idle-timeout": "2s"}) as cluster:
        coded = dask_ccam.encode(A, redundancy=1)
        for _ in range(20):
            cluster.sleep(0.5)
            assert_guarantee(coded.matvec(X), A, X)


def test_spilled_blocks_are_read_back():
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    with process_cluster(3) as client:
        coded = dask_ccam.encode(A, redundancy=1)
        client.run(spill)
        for _ in range(3):
            assert_guarantee(coded.matvec(X), A, X)
        assert not [key for key, *_ in client.cluster.scheduler.transition_log if "matmul" in str(key)]
        del coded


def test_steps_go_over_tls():
    with process_cluster(3, security=True, protocol="tls") as client:
        coded = dask_ccam.encode(A, redundancy=1)
        coded.matvec(X)
        wait_until(lambda: len(links_of(client)._direct) == 3)
        assert all(address.startswith("tls://") for address in links_of(client)._direct)
        assert_guarantee(coded.matvec(X), A, X)
        assert not [key for key, *_ in client.cluster.scheduler.transition_log if "matmul" in str(key)]
        del coded


@pytest.mark.filterwarnings("error:Sending large graph")
@pytest.mark.parametrize("make", [np.asarray, scipy.sparse.csr_array])
def test_a_matrix_from_the_client_brings_no_advice_on_graphs(cluster, make):
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "8 kB"}):
        assert_guarantee(dask_ccam.encode(make(A), redundancy=1).matvec(X), A, X)
        assert len(dask_ccam.replicate(A, redundancy=1))


def read_and_count(rows):
    use_device(0.001)
    return len(rows)


def test_a_share_that_hangs_gives_its_thread_back(cluster):
    parts, worker = dask_ccam.replicate(A, redundancy=1), cluster.workers[0]
    worker.process.device.change(0.0)
    for _ in range(10):
        assert dask_ccam.map_reduce(read_and_count, parts, meta=np.ones(())).compute() == 120
        cluster.sleep(1)
    assert cluster.client.submit(abs, -1, workers=[worker.address]).result(timeout=1) == 1
    assert len(cluster.loop.threads) == tuning.MOST_IN_FLIGHT
    worker.process.device.change(1.0)


def test_two_steps_share_the_thread_that_comes_free():
    with VirtualCluster(1, 2) as cluster:
        coded = dask_ccam.encode(A, redundancy=0)
        tasks, start = cluster.client.map(compute, [1.0, 50.0]), cluster.now
        cluster.sleep(0.5)
        shortcuts = [(coded @ x).shortcut for x in (X, 2 * X)]

        async def both():
            return await asyncio.gather(*(each.source.take(each.step) for each in shortcuts))

        np.testing.assert_allclose(cluster.run(both()), [A @ X, A @ (2 * X)])
        assert cluster.now - start < 1.1 and not tasks[1].done()


@pytest.mark.parametrize("direct", [False, True])
def test_steps_on_a_cluster_in_one_process(direct):
    options = {"n_workers": 3, "dashboard_address": None, "direct_to_workers": direct}
    with Client(processes=False, **options) as client:
        coded = dask_ccam.encode(A, redundancy=1)
        for _ in range(20):
            assert_guarantee(coded.matvec(X), A, X)
        assert not [key for key, *_ in client.cluster.scheduler.transition_log if "matmul" in str(key)]
