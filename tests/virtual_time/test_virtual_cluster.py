"""The virtual cluster itself: its faults take the time that they should, and its checks see what is wrong."""

import socket
import threading
import time

import pytest
from distributed import wait

import dask_ccam
from virtual import Hang, VirtualCluster, compute, effect, use_device


def on(cluster, index):
    return {"workers": [cluster.workers[index].address], "pure": False}


def seconds_for(cluster, future):
    start = cluster.now
    future.result()
    return cluster.now - start


def test_it_needs_no_socket_no_thread_and_no_time(monkeypatch):
    monkeypatch.setattr(socket.socket, "__init__", lambda *args: pytest.fail("a socket"))
    monkeypatch.setattr(threading.Thread, "start", lambda *args: pytest.fail("a thread"))
    with VirtualCluster(2, nannies=True) as cluster, dask_ccam.protect():
        assert seconds_for(cluster, cluster.client.submit(time.sleep, 60)) == pytest.approx(60, abs=0.1)
        cluster.assert_clean()


def test_the_real_clock_comes_back():
    before = time.time
    with VirtualCluster(1):
        assert time.time is not before
    assert time.time is before


@pytest.mark.parametrize("work, resource", [(compute, "cpu"), (use_device, "device")])
def test_work_follows_the_speed_and_stands_still_in_a_stopped_process(work, resource):
    with VirtualCluster(1) as cluster:
        process = cluster.workers[0].process
        cluster.after(1, getattr(process, resource).change, 0.25)
        cluster.after(3, process.stop)
        cluster.after(8, process.resume)
        assert seconds_for(cluster, cluster.client.submit(work, 2)) == pytest.approx(10, abs=0.1)


def test_a_link_delays_and_holds_back_only_its_own_messages():
    with VirtualCluster(3) as cluster:
        client, (one, two, _) = cluster.client, (worker.process.host for worker in cluster.workers)
        wait(sources := [client.submit(bytes, 10, **on(cluster, 0)) for _ in range(2)])
        link = cluster.network.link(one, two)
        cluster.after(5, cluster.network.cut([link]))
        assert seconds_for(cluster, client.submit(len, sources[0], **on(cluster, 1))) > 5
        link.delay = 1.0
        assert 2 <= seconds_for(cluster, client.submit(len, sources[1], **on(cluster, 1))) < 4
        assert seconds_for(cluster, client.submit(len, sources[1], **on(cluster, 2))) < 0.1


def test_a_nanny_replaces_a_worker_that_is_killed():
    with VirtualCluster(1, nannies=True) as cluster:
        victim = cluster.workers[0].process
        cluster.after(1, cluster.kill, victim)
        cluster.client.submit(lambda: (effect("begin"), compute(2), effect("end"))).result()
        made = [(what, process is victim) for what, process in cluster.effects]
        assert made == [("begin", True), ("begin", False), ("end", False)]


def test_plain_dask_hangs_on_a_frozen_worker_and_protect_does_not():
    def job(cluster):
        cluster.after(0.5, cluster.workers[0].process.stop)
        wait(cluster.client.map(compute, [1] * 4, pure=False))

    with VirtualCluster(limit=20) as cluster, pytest.raises(Hang):
        job(cluster)
    with VirtualCluster(limit=20) as cluster, dask_ccam.protect():
        job(cluster)
        assert cluster.now < 3


def test_a_broken_invariant_is_raised_at_the_next_step():
    with VirtualCluster(1) as cluster:
        wait(future := cluster.client.submit(abs, 1))
        cluster.scheduler.tasks[future.key].who_has.clear()
        with pytest.raises(AssertionError):
            cluster.client.submit(abs, 2).result()


def test_what_is_left_behind_is_named():
    with VirtualCluster(1) as cluster:
        wait(future := cluster.client.submit(abs, 1))
        with pytest.raises(AssertionError, match=future.key):
            cluster.assert_clean(patience=1)


@pytest.mark.slow
def test_a_thousand_workers_do_not_wait_for_one_that_is_frozen():
    with VirtualCluster(1000, validate=False) as cluster:
        dask_ccam.install()
        start = cluster.now
        cluster.after(1, cluster.workers[0].process.stop)
        with dask_ccam.protect():
            wait(cluster.client.map(compute, [2] * 2000, pure=False))
        assert cluster.now - start < 15
        events = dask_ccam.report().to_dict()["events"]
        assert {event["worker"] for event in events} == {cluster.workers[0].address}
        assert sum("second copy" in event["message"] for event in events) >= 1
