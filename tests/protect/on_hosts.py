"""Leases on separate hosts. Run it in a network namespace of its own, with a folder to write in.

Each host is a further namespace, whose cable can be pulled. Its processes run on, and reach the files.
"""

import contextlib
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.bag as db
import psutil
from cluster_tools import CONFIG, wait_until
from distributed import Client, LocalCluster
from protect_tools import is_stopped, journal, note, on, overlaps, protected, report, settle, waited_for

import dask_ccam
from dask_ccam._protect.nannies import Nannies

HOSTS = range(2, 5)


def shell(commands):
    subprocess.run(["sh", "-ec", commands], check=True)


def start_host(number, scheduler):
    worker = f"{sys.executable} -m distributed.cli.dask_worker {scheduler} --host 192.0.2.{number}"
    wire = f"ip link set lo up; ip address add 192.0.2.{number}/24 dev cable; ip link set cable up"
    command = f"echo; read _; {wire}; exec {worker} --nthreads 1 --no-dashboard"
    host = subprocess.Popen(
        ["unshare", "--net", "sh", "-ec", command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    host.stdout.readline()
    shell(f"ip link add socket{number} up master hub type veth peer name cable netns {host.pid}")
    host.stdin.write(b"\n")
    host.stdin.close()
    return psutil.Process(host.pid)


@contextlib.contextmanager
def cut_off(address):
    socket = "socket" + address.rpartition(":")[0].rpartition(".")[2]
    shell(f"ip link set {socket} nomaster")
    try:
        yield
    finally:
        shell(f"ip link set {socket} master hub")


def victim(client):
    wait_until(lambda: len(client.cluster.scheduler.workers) == len(HOSTS), 60)
    if "ccam" in client.cluster.scheduler.plugins:  # the first job is to install it
        settle(client)
    return min(client.run(os.getpid).items())


def until_go(folder, pid):
    while os.getpid() == pid and not Path(folder, "go").exists():
        time.sleep(0.02)


def until_chosen(line, folder):
    while not (chosen := [path.name for path in folder.glob("victim-*")]):
        time.sleep(0.02)
    until_go(folder, int(chosen[0].partition("-")[2]))
    return line


def is_writing(pid):
    return any(file.path.endswith(".txt") for file in psutil.Process(pid).open_files())


@dask_ccam.restartable
def write(folder, pid):
    note(folder, 0, "begin")
    until_go(folder, pid)
    note(folder, 0, "end")


def the_first_job_does_not_wait_for_a_host_that_vanishes(client, folder):
    victim(client)
    pids = client.run(os.getpid)
    lines = db.from_sequence(map(str, range(6)), 1).map(until_chosen, folder)
    with protected("1s"):
        futures = client.compute(lines.to_textfiles(f"{folder}/*.txt", compute=False))
    wait_until(lambda: any(map(is_writing, pids.values())))
    address, pid = next(item for item in pids.items() if is_writing(item[1]))
    (folder / f"victim-{pid}").touch()
    with cut_off(address):
        client.gather(futures)
        assert is_stopped(pid)
    wait_until(lambda: not psutil.pid_exists(pid), 60)
    assert [path.read_text() for path in sorted(folder.glob("*.txt"))] == list("012345")


def a_worker_that_must_live_is_suspended_and_then_resumed(client, folder):
    address, pid = victim(client)
    only_copy = client.scatter(folder.name, workers=[address])
    with protected("1s"):
        future = client.submit(write, folder, pid, **on(address))
    wait_until(lambda: journal(folder))
    with cut_off(address):
        waited_for(client, "only copy")
        wait_until(lambda: is_stopped(pid))
        time.sleep(2)
    (folder / "go").touch()
    future.result()
    assert {int(line[0]) for line in journal(folder)} == {pid} and only_copy.result() == folder.name


def a_job_without_such_a_write_leaves_the_worker_alone(client, folder):
    address, pid = victim(client)
    plugin = client.cluster.scheduler.plugins["ccam"]
    states = plugin.extension(Nannies).states
    wait_until(lambda: not states[address].lease)
    with protected("1s"):
        future = client.submit(dask_ccam.once(write), folder, pid, **on(address))
    wait_until(lambda: journal(folder))
    with cut_off(address):
        time.sleep(3)
        assert not is_stopped(pid)
    (folder / "go").touch()
    future.result()
    assert len(journal(folder)) == 2


def a_paused_machine_writes_no_more_when_it_wakes(client, folder):
    address, pid = victim(client)
    worker = psutil.Process(pid)
    nanny = worker.parent()
    with protected("1s"):
        future = client.submit(write, folder, pid, **on(address))
    wait_until(lambda: journal(folder))
    with cut_off(address):
        worker.suspend()
        nanny.suspend()
        future.result()
    (folder / "go").touch()
    worker.resume()
    time.sleep(0.5)
    nanny.resume()
    wait_until(lambda: not psutil.pid_exists(pid), 60)
    assert len(journal(folder)) == 3 and not overlaps(folder)


SCENES = [
    the_first_job_does_not_wait_for_a_host_that_vanishes,
    a_worker_that_must_live_is_suspended_and_then_resumed,
    a_job_without_such_a_write_leaves_the_worker_alone,
    a_paused_machine_writes_no_more_when_it_wakes,
]


def main(root):
    shell("ip link set lo up; ip link add hub up type bridge; ip address add 192.0.2.1/24 dev hub")
    options = {"host": "192.0.2.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    with dask.config.set(CONFIG), LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
        hosts = [start_host(number, cluster.scheduler_address) for number in HOSTS]
        try:
            for scene in SCENES:
                (folder := root / scene.__name__).mkdir()
                scene(client, folder)
                print(scene.__name__, flush=True)
            assert report(client)["fenced_workers"] == 2
            assert not cluster.scheduler.plugins["ccam"].boundary.errors
        finally:
            for process in [each for host in hosts for each in (host, *host.children(recursive=True))]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


if __name__ == "__main__":
    import on_hosts  # so that workers get its functions by reference

    on_hosts.main(Path(sys.argv[1]))
