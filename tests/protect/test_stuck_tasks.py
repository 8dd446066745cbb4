"""Tasks that hang or are late on workers that answer, in virtual time."""

import math
from collections import Counter

import dask
import pytest
from distributed import wait

import dask_ccam
from dask_ccam._clock import monotonic
from virtual import VirtualCluster, compute
from virtual.effects import effect
from virtual.processes import current, use_device

attempts = Counter()
started = {}


@pytest.fixture(autouse=True)
def _afresh():
    attempts.clear()
    started.clear()


def report(cluster):
    return dask_ccam.report(cluster.client).to_dict()


def read(number, unlucky, hangs=1, seconds=0.5):
    """The first attempts of the unlucky ones never end."""
    attempts[number] += 1
    started.setdefault(number, monotonic())
    use_device(1e6 if number in unlucky and attempts[number] <= hangs else seconds)
    return number


def gather(cluster, func, count, **options):
    with dask_ccam.protect():
        assert cluster.client.gather(cluster.client.map(func, range(count), **options)) == list(range(count))


@pytest.mark.parametrize("count", [100, 1000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(1800)
def test_a_hung_task_is_rescued_as_soon_however_many_came_before(count):
    with VirtualCluster(4, 2, validate=False, limit=count) as cluster:
        gather(cluster, read, count, unlucky={count - 1})
        assert 1 < monotonic() - started[count - 1] < 2
        assert attempts.total() == count + 1


@pytest.mark.parametrize(("hangs", "seconds"), [(2, 10), (3, 120)])
def test_a_copy_that_hangs_gets_another_as_the_allowance_grows(hangs, seconds):
    with VirtualCluster(4, limit=seconds) as cluster:
        gather(cluster, read, 12, unlucky={11}, hangs=hangs)
        assert attempts[11] == hangs + 1


def test_a_late_task_is_copied_while_others_are_queued():
    with VirtualCluster(4, limit=60) as cluster, dask_ccam.protect():
        futures = cluster.client.map(read, range(200), unlucky={8})
        wait(futures[8])
        assert sum(future.done() for future in futures) < 50


def test_attempts_that_have_lost_give_up_their_slots():
    with VirtualCluster(3, limit=60) as cluster:
        gather(cluster, read, 60, unlucky={10, 20, 30, 40})  # more than there are threads
        assert cluster.now < 1.5 * 60 * 0.5 / 3


def long_for_some(number, work):
    work(15 if number % 50 == 49 else 1)
    return number


@pytest.mark.parametrize("work", [compute, use_device])
def test_tasks_that_are_long_by_nature_cost_little_and_accuse_nobody(work):
    with VirtualCluster(4, 2) as cluster:
        gather(cluster, long_for_some, 300, work=work)
        snapshot = report(cluster)
        assert snapshot["redundant_seconds"] < 0.03 * snapshot["useful_seconds"]
        assert not snapshot["events"]


def append(number):
    effect(number)
    return read(number, {11})


def test_a_hung_effect_is_waited_for_and_reported_with_its_stack():
    with VirtualCluster(3, nannies=True) as cluster, dask_ccam.protect():
        futures = cluster.client.map(append, range(12))
        cluster.sleep(60)
        snapshot = report(cluster)
        (row,) = snapshot["waiting"]
        assert row["task"] == futures[11].key and "its like take 0.5 s" in row["reason"]
        assert sorted(each.what for each in cluster.effects) == list(range(12))
        assert not snapshot["fenced_workers"]


@dask_ccam.restartable
def write(number):
    effect((number, "begin", current().pid))
    read(number, {5})
    effect((number, "end", current().pid))
    return number


def test_a_hung_write_starts_over_once_its_workers_results_are_safe():
    with VirtualCluster(3, nannies=True, limit=30) as cluster:
        gather(cluster, write, 12)
        assert report(cluster)["fenced_workers"] == 1
        assert attempts == Counter([*range(12), 5])
        first, second, last = (each for each in cluster.effects if each.what[0] == 5)
        assert first.process.dead and second.process is last.process is not first.process


def test_a_hung_write_is_waited_for_where_fences_are_off():
    with VirtualCluster(3, nannies=True) as cluster, dask.config.set({"ccam.fence-after": None}):
        with dask_ccam.protect():
            futures = cluster.client.map(write, range(12))
        cluster.sleep(60)
        assert [future.done() for future in futures] == [number != 5 for number in range(12)]
        assert "fence-after is null" in report(cluster)["waiting"][0]["reason"]


@dask_ccam.restartable
def long_write(number):
    attempts[number] += 1
    use_device(40 if number == 5 else 0.5)
    return number


def test_a_write_that_is_long_by_nature_gets_done():
    with VirtualCluster(3, nannies=True, limit=150) as cluster:
        gather(cluster, long_write, 12)
        assert attempts[5] <= 1 + math.log2(40 / 2)
