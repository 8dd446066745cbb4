"""A worker's end loses no progress, in virtual time."""

import signal
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import KilledWorker, wait

import dask_ccam
from dask_ccam import _tuning as tuning
from virtual import VirtualCluster
from virtual.effects import effect
from virtual.processes import current, use_device

TINY, LARGE = 4_000, 40_000  # floats: too many for a receipt, and too many for a copy
runs = Counter()


@pytest.fixture(autouse=True)
def _afresh():
    runs.clear()


def report(cluster):
    return dask_ccam.report(cluster.client).to_dict()


def worker_of(cluster, ws):
    return next(worker for worker in cluster.workers if worker.address == ws.address)


def kill_the_busiest(cluster, count=1):
    for ws in sorted(cluster.scheduler.workers.values(), key=lambda ws: -len(ws.processing))[:count]:
        cluster.kill(worker_of(cluster, ws).process)


def kill_the_holder(cluster, future):
    (ws,) = cluster.scheduler.tasks[future.key].who_has
    cluster.kill(worker_of(cluster, ws).process)
    cluster.sleep(0.1)


def step(name, state, *neighbours, in_place=False, seconds=0.5):
    runs[name] += 1
    result = np.add(state, 1 + sum(each[0] for each in neighbours), out=state if in_place else None)
    use_device(seconds)
    return result


def ring(width, depth, size, **options):
    """The tasks of the last step, and their values."""
    cells, values = [dask.delayed(np.zeros)(size) for _ in range(width)], np.zeros(width)
    for level in range(depth):
        others = [[] if width == 1 else [cells[i - 1]] for i in range(width)]
        cells = [dask.delayed(step)((level, i), cells[i], *others[i], **options) for i in range(width)]
        values = values + 1 + (np.roll(values, 1) if width > 1 else 0)
    return cells, values


def compute(cells, values):
    for result, value in zip(dask.compute(*cells, optimize_graph=False), values):
        np.testing.assert_array_equal(result, value)


def repeats():
    return runs.total() - len(runs)


# Backups


@pytest.mark.parametrize("size", [1, TINY, LARGE])
@pytest.mark.parametrize(("width", "most"), [(1, 4), (8, 16)])
def test_a_deep_graph_is_covered_before_its_first_loss(size, width, most):
    with VirtualCluster(5, 2, nannies=True) as cluster, dask_ccam.protect():
        cluster.after(8.2, kill_the_busiest, cluster)
        compute(*ring(width, 20, size))
        assert 0 < repeats() <= most
        assert bool(report(cluster)["backed_up_results"]) == (size > 1)
        cluster.assert_clean()


@pytest.mark.parametrize("size", [TINY, LARGE])
def test_a_backup_that_a_reader_has_changed_is_not_used(size):
    with VirtualCluster(3, nannies=True) as cluster, dask_ccam.protect():
        cluster.after(4.4, kill_the_busiest, cluster)
        compute(*ring(1, 12, size, in_place=True))
        assert any("in place" in event["message"] for event in report(cluster)["events"]) or size == LARGE
        cluster.assert_clean()


@pytest.mark.parametrize("size", [TINY, LARGE])
def test_a_burst_beyond_the_backups_is_recomputed(size):
    with VirtualCluster(6, nannies=True) as cluster, dask_ccam.protect():
        cluster.after(4.2, kill_the_busiest, cluster, 4)
        compute(*ring(6, 12, size))
        assert max(runs.values()) == 2
        cluster.assert_clean()


def test_a_large_result_gets_parity_and_not_a_copy():
    with VirtualCluster(5) as cluster, dask_ccam.protect():
        futures = cluster.client.map(lambda name: step(name, np.zeros(LARGE), seconds=2), range(20))
        wait(futures)
        cluster.sleep(6)
        held = sum(ws.nbytes for ws in cluster.scheduler.workers.values())
        assert 1.2 < held / (20 * 8 * LARGE) < 1.5
        kill_the_holder(cluster, futures[0])
        assert all(result[0] == 1 for result in cluster.client.gather(futures))
        assert repeats() == 0 < report(cluster)["restored_results"]
        del futures
        cluster.assert_clean()


def test_a_cheap_result_gets_no_backup():
    with VirtualCluster(4) as cluster, dask_ccam.protect():
        compute(*ring(4, 3, LARGE, seconds=0.01))
        assert report(cluster)["backed_up_results"] == 0


def test_backups_can_be_turned_off():
    with VirtualCluster(4, config={"ccam.backups": "False"}) as cluster, dask_ccam.protect():
        compute(*ring(4, 6, TINY))
        assert report(cluster)["backed_up_results"] == 0


def test_backups_keep_to_their_share_of_memory_and_go_first():
    limit, size = 40 * 8 * TINY, 8 * TINY
    with VirtualCluster(3, memory_limit=limit) as cluster, dask_ccam.protect():

        def copies():
            return sum(len(cluster.scheduler.tasks[future.key].who_has) - 1 for future in futures)

        wait(futures := cluster.client.map(step, range(30), state=np.zeros(TINY), seconds=2))
        cluster.sleep(3)
        assert 0 < copies() * size <= tuning.BACKUP_MEMORY * 3 * limit
        ballast = cluster.client.scatter([np.ones(TINY) for _ in range(33)], hash=False)
        cluster.sleep(5)
        assert copies() == 0 and len(ballast) == 33


def test_a_result_that_cannot_be_pickled_stays_where_it_is():
    def generator():
        use_device(3)
        return (number for number in range(3))

    with VirtualCluster(3) as cluster, dask_ccam.protect():
        wait(future := cluster.client.submit(generator))
        cluster.sleep(2)
        assert cluster.client.submit(sum, future).result() == 3
        assert report(cluster)["backed_up_results"] == 0 and not cluster.surprises()


def test_a_new_graph_does_not_find_a_result_that_only_a_backup_has_kept():
    with VirtualCluster(3) as cluster, dask_ccam.protect():
        submit = cluster.client.submit
        first = submit(step, "first", np.zeros(TINY), seconds=3, key="first")
        busy = submit(use_device, 30)
        second = submit(step, "second", first, seconds=0.01)
        del first
        wait(second)
        assert cluster.scheduler.tasks["first"].state == "memory"
        submit(step, "first", np.zeros(TINY), seconds=3, key="first").result()
        cluster.sleep(4)
        assert runs["first"] == 2 and not busy.done()


# Receipts


def write(number, *inputs):
    use_device(0.2)
    effect(number)
    return f"file-{number}"


def test_finished_writes_stay_finished():
    with VirtualCluster(3, nannies=True) as cluster, dask_ccam.protect():
        inputs = cluster.client.map(step, range(12), state=np.zeros(TINY), seconds=0.01)
        futures = cluster.client.map(write, range(12), inputs)
        del inputs
        wait(futures)
        kill_the_holder(cluster, futures[0])
        assert cluster.client.gather(futures) == [f"file-{number}" for number in range(12)]
        assert len(cluster.effects) == 12 and repeats() == 0
        del futures
        cluster.assert_clean()


def test_a_released_write_is_not_repeated_for_what_follows_from_it():
    with VirtualCluster(3, nannies=True) as cluster, dask_ccam.protect():
        wait(
            future := cluster.client.submit(lambda name: np.full(TINY, name), cluster.client.submit(write, 7))
        )
        kill_the_holder(cluster, future)
        assert future.result()[0] == "file-7" and len(cluster.effects) == 1


def refuse():
    runs["unpickled"] += 1
    if runs["unpickled"] == 1:
        raise ValueError("not here")
    return 5


class Fussy:
    def __reduce__(self):
        return refuse, ()


def test_a_receipt_that_cannot_be_unpickled_gives_way_to_its_task():
    with VirtualCluster(3, nannies=True) as cluster, dask_ccam.protect():
        wait(future := cluster.client.submit(lambda: (effect(0), Fussy())[1]))
        kill_the_holder(cluster, future)
        assert future.result() == 5 and len(cluster.effects) == 2


# Blame


def end_the_worker(exit_code):
    runs["deaths"] += 1
    cluster = VirtualCluster.open
    cluster.after(0, cluster.kill, current(), exit_code)
    use_device(1)


@pytest.mark.parametrize(("exit_code", "deaths"), [(-signal.SIGSEGV, 4), (1, 4), (-signal.SIGKILL, 10)])
def test_a_task_that_ends_its_workers_fails(exit_code, deaths, monkeypatch):
    with VirtualCluster(2, nannies=True) as cluster, dask_ccam.protect():
        monkeypatch.setattr(VirtualCluster, "open", cluster, raising=False)
        cluster.client.submit(abs, 1).result()
        cluster.sleep(0.1)
        poison = cluster.client.submit(end_the_worker, exit_code, priority=1)
        others = cluster.client.map(step, range(6), state=np.zeros(1), seconds=5)
        with pytest.raises(KilledWorker):
            poison.result()
        assert deaths <= runs["deaths"] <= deaths + 2  # a new worker may take it before its nanny is asked
        assert len(cluster.client.gather(others)) == 6


@pytest.mark.parametrize(("notice", "times"), [(False, 8), (True, 20)])
def test_a_sound_task_outlives_many_preemptions(notice, times):
    with VirtualCluster(3, nannies=True) as cluster, dask_ccam.protect():
        future = cluster.client.submit(step, 0, np.zeros(1), seconds=10)
        for _ in range(times):
            cluster.sleep(3)
            worker = worker_of(cluster, cluster.scheduler.tasks[future.key].processing_on)
            cluster.give_notice(worker, 1) if notice else cluster.kill(worker.process)
        assert future.result() == 1 and runs[0] == times + 1


# Locks


@pytest.mark.parametrize("nannies", [True, False])
@pytest.mark.parametrize("dies", [True, False])
def test_a_lock_is_freed_only_once_its_holder_is_known_to_be_dead(nannies, dies):
    with VirtualCluster(2, nannies=nannies) as cluster, dask_ccam.protect():
        cluster.client.submit(abs, 1).result()
        cluster.sleep(0.1)
        holder, agents = cluster.workers[0], cluster.scheduler.plugins["ccam"].agents
        semaphores = cluster.scheduler.extensions["semaphores"]
        semaphores.create("file", 1, 30)
        cluster.run(semaphores.acquire("file", 1, agents.states[holder.address].signature + "0"))
        if dies:
            cluster.kill(holder.process)
        else:
            holder.process.stop()
            cluster.run(cluster.scheduler.remove_worker(holder.address, stimulus_id="silent", close=False))
        cluster.sleep(1)
        assert bool(semaphores.leases["file"]) != dies


# Notice


def test_half_of_the_workers_have_notice_in_a_job_on_scattered_data():
    with VirtualCluster(6, 2) as cluster, dask_ccam.protect():
        level = cluster.client.scatter([np.zeros(LARGE) for _ in range(24)], hash=False)
        for depth in range(5):
            level = cluster.client.map(step, [(depth, i) for i in range(24)], level)
        for worker in cluster.workers[:3]:
            cluster.after(2.2, cluster.give_notice, worker)
        assert [result[0] for result in cluster.client.gather(level)] == [5] * 24
        assert repeats() == 0 and len(cluster.workers) == 3


def test_a_task_that_cannot_finish_in_time_does_not_keep_its_worker():
    with VirtualCluster(2) as cluster, dask_ccam.protect():
        wait(cluster.client.map(step, range(4), state=np.zeros(1), seconds=40))
        future = cluster.client.submit(step, 4, state=np.zeros(1), seconds=40)
        cluster.sleep(1)
        cluster.give_notice(worker_of(cluster, cluster.scheduler.tasks[future.key].processing_on))
        cluster.sleep(1)
        assert len(cluster.workers) == 1 and future.result() == 1


def test_the_dearest_results_are_handed_over_first(monkeypatch):
    monkeypatch.setattr(tuning, "HANDOVER_BYTES", 1)
    with VirtualCluster(2, config={"ccam.backups": False}) as cluster, dask_ccam.protect():
        leaving, heir = cluster.workers
        there = {"workers": [leaving.address], "allow_other_workers": True}
        cheap = cluster.client.submit(step, 0, np.zeros(TINY), seconds=0.1, key="cheap", **there)
        dear = cluster.client.submit(step, 1, np.zeros(TINY), seconds=9, key="dear", **there)
        scattered = cluster.client.scatter({"scattered": np.zeros(TINY)}, workers=[leaving.address])
        wait([cheap, dear, scattered])
        cluster.give_notice(leaving)
        cluster.sleep(1)
        assert list(heir.data) == ["scattered", "dear", "cheap"]


def test_a_restart_drops_every_backup():
    with VirtualCluster(4) as cluster, dask_ccam.protect():
        futures = cluster.client.compute(
            [*ring(4, 30, LARGE)[0], *ring(4, 30, TINY)[0]], optimize_graph=False
        )
        cluster.sleep(8)
        assert report(cluster)["backed_up_results"]
        cluster.client.restart(wait_for_workers=False)
        del futures
        cluster.assert_clean()


def blur(block, block_id=None, level=0):
    runs[level, block_id] += 1
    use_device(0.05)
    return (block + np.roll(block, 1, 0) + np.roll(block, -1, 0)) / 3


def test_the_edges_of_a_stencil_keep_a_loss_from_spreading():
    with VirtualCluster(4, nannies=True) as cluster, dask_ccam.protect():
        expected = np.random.default_rng(0).random((8 * 400, 200))
        field = da.from_array(expected, (400, 200))
        for level in range(6):
            field = field.map_overlap(blur, depth={0: 1}, boundary="periodic", meta=expected[:0], level=level)
            expected = (expected + np.roll(expected, 1, 0) + np.roll(expected, -1, 0)) / 3
        cluster.after(0.65, kill_the_busiest, cluster)
        np.testing.assert_allclose(field.compute(), expected)
        assert 0 < len({block for (_, block), count in runs.items() if count > 1}) <= 5


def test_a_receipt_waits_for_a_worker_that_can_file_it():
    with VirtualCluster(1, nannies=True, limit=20) as cluster, dask_ccam.protect():
        wait(future := cluster.client.submit(write, 7))
        kill_the_holder(cluster, future)
        assert future.result() == "file-7" and len(cluster.effects) == 1
