"""Workers that answer every pulse and still get no work done, in virtual time."""

import errno
from collections import Counter

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import get_worker, wait
from distributed.shuffle._disk import DiskShardsBuffer
from distributed.stealing import WorkStealing

import dask_ccam
from dask_ccam import _tuning as tuning
from virtual import VirtualCluster
from virtual.effects import effect
from virtual.loop import Hang
from virtual.processes import BROKEN, current, use_device

attempts = Counter()


@pytest.fixture(autouse=True)
def _afresh():
    attempts.clear()


def read(number, *inputs):
    attempts[number] += 1
    use_device(0.5)
    return number


def report(cluster):
    return dask_ccam.report(cluster.client).to_dict()


def out(cluster):
    rows = report(cluster)["workers"].values()
    return {row["name"]: row["state"] for row in rows if row["state"] != "healthy"}


@pytest.mark.parametrize(("speed", "state"), [(0.1, "slow"), (0.0, "slow"), (BROKEN, "failing")])
def test_a_worker_with_a_bad_device_is_taken_out_and_trusted_again(speed, state):
    with VirtualCluster(4, 2, limit=60) as cluster, dask_ccam.protect():
        device = cluster.workers[0].process.device
        futures = cluster.client.map(read, range(360))
        cluster.after(2, device.change, speed)
        for seconds in (5, 5, 5):
            cluster.sleep(seconds)
            assert out(cluster) == {"0": state}
        device.change(1.0)
        cluster.sleep(5)
        assert out(cluster) == {}
        assert cluster.client.gather(futures) == list(range(360))
        assert cluster.now < 360 * 0.5 / 6


def test_never_more_than_half_are_out():
    with VirtualCluster(6, limit=200) as cluster, dask_ccam.protect():
        futures, most = cluster.client.map(read, range(100)), 0
        for worker in cluster.workers[:4]:
            cluster.after(2, worker.process.device.change, 0.1)
        while not all(future.done() for future in futures):
            cluster.sleep(0.5)
            most = max(most, len(out(cluster)))
        assert 0 < most <= 3


def needs_a_module(number):
    if get_worker().name == 0:
        import a_module_that_this_host_lacks  # noqa: F401
    return read(number)


def test_a_missing_module_fails_no_task():
    with VirtualCluster(3, limit=20) as cluster, dask_ccam.protect():
        assert cluster.client.gather(cluster.client.map(needs_a_module, range(24))) == list(range(24))


def test_a_failed_task_gets_another_copy_if_its_first_is_cancelled():
    with VirtualCluster(3, limit=20) as cluster, dask_ccam.protect():
        dask_ccam.install(cluster.client)
        cluster.workers[0].process.device.change(BROKEN)
        future = cluster.client.submit(read, 7, workers=[0], allow_other_workers=True)
        cluster.after(0.3, cluster.scheduler.plugins["ccam"].copies.clear)
        assert future.result() == 7 and attempts[7] == 3


def append(number):
    use_device(0.2)
    effect(number)
    return number


@pytest.mark.parametrize("retries", [0, 1])
def test_an_effect_that_fails_runs_again_only_for_retries_and_then_elsewhere(retries):
    with VirtualCluster(3, limit=20) as cluster, dask_ccam.protect():
        cluster.workers[0].process.device.change(BROKEN)
        wait(futures := cluster.client.map(append, range(24), retries=retries))
        done = [number for number, future in enumerate(futures) if future.status == "finished"]
        assert sorted(each.what for each in cluster.effects) == done
        assert (len(done) == 24) == bool(retries)


def bad_for_some(number, error):
    read(number)
    if number % 5 == 4:
        raise error(f"no part {number}")
    return number


@pytest.mark.parametrize(("error", "most_attempts"), [(ValueError, 1), (FileNotFoundError, 3)])
def test_a_tasks_own_error_comes_promptly_and_puts_nobody_out(error, most_attempts):
    with VirtualCluster(4, limit=20) as cluster, dask_ccam.protect():
        wait(futures := cluster.client.map(bad_for_some, range(40), error=error))
        for number, future in enumerate(futures):
            assert repr(future.exception()) == repr(error(f"no part {number}") if number % 5 == 4 else None)
        assert max(attempts.values()) <= most_attempts
        assert not report(cluster)["events"]


def test_a_paused_worker_gives_up_its_tasks():
    with VirtualCluster(4, config={"distributed.scheduler.worker-saturation": "inf"}, limit=9) as cluster:
        with dask_ccam.protect():
            futures = cluster.client.map(read, range(40))
        cluster.after(1, cluster.pause, cluster.workers[0])
        cluster.sleep(3)
        assert out(cluster) == {"0": "paused"}
        assert cluster.client.gather(futures) == list(range(40))
        assert attempts.total() == 40


def test_a_worker_that_its_peers_cannot_reach_is_worked_around():
    with VirtualCluster(4, limit=20) as cluster, dask_ccam.protect():
        lonely, *others = (worker.process.host for worker in cluster.workers)
        cluster.network.cut([cluster.network.link(lonely, other) for other in others])
        parts = [dask.delayed(read)(number) for number in range(8)]
        pairs = [dask.delayed(read)(8 + i, parts[i], parts[j]) for i in range(8) for j in range(i)]
        assert dask.compute(*pairs) == tuple(8 + i for i in range(8) for _ in range(i))


def hangs_now_and_then(number, pid):
    attempts[current()] += 1
    if current().pid == pid and attempts[current()] % 3 == 0:
        use_device(1e6)
    return read(number)


def test_a_worker_on_which_attempts_pile_up_is_replaced():
    with VirtualCluster(3, nannies=True, limit=60) as cluster, dask_ccam.protect():
        victim = cluster.workers[0].process
        futures = cluster.client.map(hangs_now_and_then, range(200), pid=victim.pid)
        assert cluster.client.gather(futures) == list(range(200))
        assert victim.dead and report(cluster)["fenced_workers"] == 1


def rows(number, effects):
    if effects:
        effect(number)
    return pd.DataFrame({"key": range(40), "value": read(number)})


def shuffled_sum(effects=False):
    parts = dd.from_map(rows, range(12), effects=effects, meta={"key": int, "value": int})
    return (
        parts.shuffle("key", shuffle_method="p2p")
        .map_partitions(lambda part: part[["value"]])
        .sum()
        .compute()
    )


@pytest.fixture
def full_disks(monkeypatch):
    """The processes that have no room for shards."""
    full, write = set(), DiskShardsBuffer._write_frames

    def write_if_room(self, *args):
        if current() in full:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, *args)

    monkeypatch.setattr(DiskShardsBuffer, "_write_frames", write_if_room)
    return full


@pytest.mark.parametrize("moment", [0.0, 1.4])
def test_a_shuffle_starts_again_without_a_worker_whose_disk_is_full(full_disks, moment):
    with VirtualCluster(4, limit=20) as cluster, dask_ccam.protect():
        cluster.after(moment, full_disks.add, cluster.workers[0].process)
        assert shuffled_sum().value == 40 * sum(range(12))
        assert report(cluster)["restarted_shuffles"] == 1 and out(cluster) == {"0": "failing"}


@pytest.mark.parametrize(("full", "effects"), [(4, False), (1, True)])
def test_a_full_disk_fails_a_shuffle_that_no_restart_can_help(full_disks, full, effects):
    with VirtualCluster(4, limit=400) as cluster, dask_ccam.protect():  # Dask tries to send for minutes
        full_disks.update(worker.process for worker in cluster.workers[:full])
        with pytest.raises((OSError, RuntimeError), match="P2P"):
            shuffled_sum(effects)
        assert max(Counter(each.what for each in cluster.effects).values(), default=1) == 1


@pytest.mark.parametrize("moment", [0.7, 1.3, 1.45])
@pytest.mark.parametrize("backups", [True, False])
def test_a_paused_worker_gives_up_its_part_of_a_shuffle(moment, backups):
    with VirtualCluster(4, limit=20, config={"ccam.backups": backups}) as cluster, dask_ccam.protect():
        cluster.after(moment, cluster.pause, cluster.workers[0])
        assert shuffled_sum().value == 40 * sum(range(12))
        assert report(cluster)["moved_shuffle_shares" if backups else "restarted_shuffles"] == 1


def test_a_shuffle_that_cannot_shed_a_paused_worker_says_why():
    with VirtualCluster(4, limit=20, config={"ccam.backups": False}) as cluster, dask_ccam.protect():
        rows_seen = []
        dask_ccam.install(cluster.client)
        plugin = cluster.scheduler.plugins["ccam"]
        cluster.after(0.7, cluster.pause, cluster.workers[0])
        cluster.after(6, lambda: rows_seen.extend(plugin.snapshot()["waiting"]))
        with pytest.raises(Hang):
            shuffled_sum(effects=True)
        assert rows_seen and all("the shuffle cannot restart" in row["reason"] for row in rows_seen)


def test_the_last_tasks_are_taken_from_workers_at_half_speed():
    with VirtualCluster(4, limit=60) as cluster, dask_ccam.protect():
        for worker in cluster.workers[:2]:
            worker.process.device.change(0.5)
        wait(cluster.client.map(use_device, [2.0] * 20, pure=False))
        assert report(cluster)["rescued_tasks"] and out(cluster) == {}
        assert cluster.now < 15  # the slow ones would finish a fourth task at 16


def test_idle_workers_ask_for_different_tasks(monkeypatch):
    asked, request = [], WorkStealing.move_task_request

    def noted(self, ts, victim, thief):
        asked.append(request(self, ts, victim, thief))

    monkeypatch.setattr(WorkStealing, "move_task_request", noted)
    with VirtualCluster(24, 2, limit=60) as cluster, dask_ccam.protect():
        for worker in cluster.workers[::2]:
            worker.process.device.change(0.5)
        wait(cluster.client.map(use_device, [1 + number % 7 / 10 for number in range(300)], pure=False))
    assert asked and "in-flight" not in asked


def test_a_frozen_worker_is_found_as_soon_where_pulses_are_seldom(monkeypatch):
    monkeypatch.setattr(tuning, "PULSES_PER_SECOND", 5)  # as on 600 workers
    with VirtualCluster(6, limit=60) as cluster, dask_ccam.protect():
        wait(cluster.client.map(read, range(12)))
        futures, frozen = cluster.client.map(read, range(12, 60)), cluster.now + 1.3
        cluster.after(1.3, cluster.workers[0].process.stop)
        while not out(cluster):
            cluster.sleep(0.1)
        assert out(cluster) == {"0": "unresponsive"} and cluster.now < frozen + 2  # and not after 4.2 s
        wait(futures)


def test_a_second_hung_task_is_rescued_as_soon_as_the_first():
    with VirtualCluster(6, 2, limit=60) as cluster, dask_ccam.protect():
        client, addresses, rounds = cluster.client, [worker.address for worker in cluster.workers], []
        for number in range(4):
            if number == 2:
                cluster.workers[0].process.device.change(0.0)
            start, options = cluster.now, {"allow_other_workers": True, "pure": False}
            wait([client.submit(use_device, 2.0, workers=[each], **options) for each in addresses])
            rounds.append(cluster.now - start)
        assert report(cluster)["rescued_tasks"] == 2
        assert rounds[3] == pytest.approx(rounds[2], abs=0.2)


def test_a_failed_task_that_is_longer_than_its_like_is_still_done_elsewhere():
    with VirtualCluster(4, limit=60) as cluster, dask_ccam.protect():
        client, broken = cluster.client, cluster.workers[0]
        wait(client.map(use_device, [0.5] * 40, pure=False))
        broken.process.device.change(BROKEN)
        client.submit(use_device, 3.0, workers=[broken.address], allow_other_workers=True).result()
        assert report(cluster)["rescued_tasks"] == 1
