"""Resident data on workers whose memory is short."""

from collections import Counter

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from cluster_tools import ccam_cluster, plugin_of, process_cluster, totals, until
from numpy.testing import assert_allclose, assert_array_equal
from resident_tools import kill, repaired, row_of, scattered

import dask_ccam
from dask_ccam import _tuning as tuning
from dask_ccam._resident import memory
from dask_ccam._resident.client.partitions import partition_heights
from dask_ccam._resident.memory import WorkerMemory
from dask_ccam._resident.scheduler.layout import runs_within
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.scheduler.reservations import Reservations
from dask_ccam._resident.scheme import MatrixScheme

MB = 10**6
VALUES = np.random.default_rng(0).random((1200, 100))


def test_a_step_shrinks_with_the_limit_the_threads_and_what_cannot_be_spilled():
    assert memory.step_bytes([WorkerMemory(1000, 0, 0), WorkerMemory(4000, 0, 0)]) == 150
    assert memory.step_bytes([WorkerMemory(1000, 0, 0, threads=3)]) == 50
    assert memory.step_bytes([WorkerMemory(1000, 700, 700)]) == 50
    assert memory.step_bytes([]) > 2**60
    metrics = {"memory": 500, "managed_bytes": 900, "spilled_bytes": {"memory": 600}}
    assert WorkerMemory.of(1000, metrics, 1).capacity == 600


def test_steps_share_a_worker_only_while_they_are_small():
    worker = WorkerMemory(1000, 200, 100)
    assert memory.may_join(worker, 0, 600) and memory.may_join(worker, 150, 150)
    assert not memory.may_join(worker, 200, 150)
    assert not memory.must_make_room(worker, 50)
    assert memory.must_make_room(worker, 150) and memory.must_make_room(worker._replace(process=580), 50)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_every_encoding_has_stripes_that_fit_a_step(dtype, transposed):
    scheme = MatrixScheme.dense((60_000, 1000), "rkrp", 1, "abc", 128 * MB, 90 * MB)
    assert 45 * MB < scheme.encoding_bytes(scheme.view(transposed, np.dtype(dtype))) <= 90 * MB


def test_partitions_and_runs_are_cut_to_size():
    assert partition_heights([VALUES], 4, 2) == (600, 600)
    assert partition_heights([VALUES], 4, 2, tallest=250) == (200,) * 6
    assert partition_heights([da.from_array(VALUES, 600)], 4, 2, tallest=250) == (600, 600)
    assert runs_within([2, 2, 9, 1, 3], 4) == [slice(0, 2), slice(2, 3), slice(3, 5)]


class Crowd:
    """Workers in this process, each with a limit and a size of its own that Dask does not act on."""

    def __init__(self, s, workers, limit):
        self.unmanaged = 0
        for worker in workers:
            worker.periodic_callbacks["memory_monitor"].stop()
            worker.memory_manager.memory_limit = s.workers[worker.address].memory_limit = limit
            worker.monitor.get_process_memory = lambda w=worker: self.unmanaged + w.data.fast.total_weight
        self._workers = workers

    async def hold(self, nbytes):
        """Have each hold so much that it cannot spill, and tell the scheduler."""
        self.unmanaged = nbytes
        for worker in self._workers:
            if worker.status.name == "running":
                worker.monitor.update()
                await worker.heartbeat()


async def crowd(s, workers, limit):
    await (made := Crowd(s, workers, limit)).hold(0)
    return made


def crowded(workers=3):
    return ccam_cluster(workers, config={"ccam.repair-delay": 0}, worker_kwargs={"memory_limit": "1 TB"})


@pytest.mark.parametrize("build", ["encode", "persist", "replicate"])
@crowded()
async def test_a_step_that_cannot_fit_is_refused_before_anything_moves(c, s, *workers, build):
    values = VALUES.reshape(6, -1)
    x = await scattered(c, values, 2)
    await crowd(s, workers, 700_000)
    with pytest.raises(MemoryError, match=r"takes .* on one worker, but one with a memory limit of 683"):
        await getattr(dask_ccam, build)(x, redundancy=1)
    assert not totals(s)["residents"]
    assert not any(name.startswith("ccam") for name in s.task_prefixes)
    assert_allclose(await c.compute(x.sum(axis=1)), values.sum(axis=1))


@pytest.mark.parametrize("build", ["encode", "persist", "replicate"])
@crowded()
async def test_a_worker_that_cannot_make_room_refuses_and_the_original_stays(c, s, *workers, build):
    x = await scattered(c, VALUES, 100)
    await (await crowd(s, workers, 4 * MB)).hold(2_800_000)
    for worker in workers:
        worker.data.evict = lambda: -1  # as with a full disk
    with pytest.raises(MemoryError, match="that it cannot spill") as raised:
        await getattr(dask_ccam, build)(x, redundancy=1)
    raised.value.__traceback__ = None
    del raised
    assert_array_equal(await c.compute(x), VALUES)


@pytest.fixture
def reserved(monkeypatch):
    """The most that running jobs had on one worker, each time that one started."""
    seen, take = [], Reservations.take

    def watched(self, *args):
        crowded = take(self, *args)
        totals = sum((Counter(each.needs) for each in self._by_job.values()), Counter())
        seen.append(max(totals.values(), default=0))
        return crowded

    monkeypatch.setattr(Reservations, "take", watched)
    return seen


@pytest.mark.parametrize("source", ["scattered", "numpy", "sparse"])
@crowded(4)
async def test_encoding_transposing_and_repair_go_in_small_steps(c, s, *workers, source, reserved):
    await crowd(s, workers, limit := 3 * MB if source == "scattered" else 1_500_000)
    if source == "scattered":
        a = await scattered(c, VALUES, 20)
    else:
        a = VALUES if source == "numpy" else scipy.sparse.coo_array(VALUES)
    coded = await dask_ccam.encode(a, redundancy=1)
    if source == "scattered":
        assert_allclose(await c.compute(coded.T @ np.ones(1200)), VALUES.sum(axis=0))
    else:  # it came as data, which can be spilled
        assert s.task_prefixes["make_room"].state_counts["memory"] > 1
    await kill(s, workers[0])
    await until(lambda: row_of(s)["state"] == "healthy")
    assert_allclose(await c.compute(coded @ np.ones(100)), VALUES.sum(axis=1))
    assert 0 < max(reserved) <= tuning.STEPS_AT_ONCE * limit


@crowded()
async def test_partitions_are_copied_and_mapped_a_few_at_a_time(c, s, *workers, reserved):
    await crowd(s, workers, MB)
    parts = await dask_ccam.replicate(VALUES, redundancy=1)
    assert_allclose(await c.compute(dask_ccam.map_reduce(np.sum, parts)), VALUES.sum())
    assert 0 < max(reserved) <= tuning.STEPS_AT_ONCE * MB
    assert totals(s)["groups"][0]["n"] >= 2 * VALUES.nbytes / (tuning.STEP * MB)


@crowded(6)
async def test_large_chunks_get_narrower_stripes(c, s, *workers):
    await crowd(s, workers, 1_200_000)
    kept = await dask_ccam.persist(await scattered(c, VALUES, 100), redundancy=1)
    assert (row_of(s)["k"], row_of(s)["n"]) == (2, 3)
    await kill(s, workers[0])
    assert_array_equal(await c.compute(kept), VALUES)


@crowded()
async def test_a_rebuild_waits_for_room_and_loses_nothing(c, s, *workers):
    crowding = await crowd(s, workers, 4 * MB)
    kept = await dask_ccam.persist(await scattered(c, VALUES, 300), redundancy=1)
    await crowding.hold(3 * MB)
    await kill(s, workers[0])
    future = c.compute(kept)
    await until(lambda: any("waits for memory" in event["message"] for event in totals(s)["events"]))
    await until(lambda: s.task_prefixes["ccam-room"].state_counts["erred"] > 8)
    assert not future.done()
    await crowding.hold(0)
    assert_array_equal(await future, VALUES)
    await repaired(s, n=2, spare=1)


@crowded()
async def test_a_transposition_that_cannot_fit_raises_and_leaves_the_matrix(c, s, *workers):
    await crowd(s, workers, 4 * MB)
    tall = VALUES.reshape(-1, 2)
    coded = await dask_ccam.encode(tall, redundancy=1)
    assert isinstance(await c.compute(coded.T @ np.ones(len(tall))).exception(), MemoryError)
    assert_allclose(await c.compute(coded @ np.ones(2)), tall.sum(axis=1))


@crowded()
async def test_a_job_that_waits_holds_up_other_data_only_for_a_while(c, s, *workers, monkeypatch):
    await crowd(s, workers, 1000)
    reservations = Reservations(plugin_of(s).extension(ResidentRegistry).store)
    needs = {workers[0].address: 200}
    reservations.take("job", "first", needs)
    assert not reservations.allows("second", needs) and reservations.allows("second", {workers[1].address: 1})
    monkeypatch.setattr(tuning, "LONGEST_WAIT", -1)
    assert reservations.allows("second", needs) and not reservations.allows("first", needs)
    reservations.release("job")
    assert not reservations.leftovers()


@pytest.mark.parametrize("build", ["encode", pytest.param("replicate", marks=pytest.mark.slow)])
def test_no_worker_is_ended_for_its_memory(build):
    with process_cluster(3, memory_limit="600 MB") as client:
        homes = list(client.nthreads())
        rows = (np.full((1000, 1000), i / 7) for i in range(60))
        futures = [client.scatter(a, workers=[homes[i % 3]], hash=False) for i, a in enumerate(rows)]
        x = da.concatenate([da.from_delayed(future, (1000, 1000), float) for future in futures])
        if build == "encode":
            total = (dask_ccam.encode(x, redundancy=1) @ np.ones(1000)).sum()
        else:
            total = dask_ccam.map_reduce(np.sum, dask_ccam.replicate(x, redundancy=1))
        assert_allclose([total.compute(), x.sum().compute()], 59 / 14 * x.size)
        assert set(client.nthreads()) == set(homes)
        del futures, x, total
