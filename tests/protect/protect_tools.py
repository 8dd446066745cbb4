"""Whole jobs, and a journal that shows whether two attempts of a write overlapped."""

import contextlib
import os
import signal
from collections import defaultdict
from pathlib import Path

import dask
import psutil
from cluster_tools import wait_until

import dask_ccam


def report(client):
    return dask_ccam.report(client).to_dict()


def note(folder, *words):
    """One atomic line, whose place in the journal orders it among all processes' lines."""
    descriptor = os.open(f"{folder}/journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, " ".join(map(str, (os.getpid(), *words, "\n"))).encode())
    os.close(descriptor)


def journal(folder):
    path = Path(folder, "journal")
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def overlaps(folder):
    """The blocks of which an attempt went on after a later one had begun."""
    latest, found = defaultdict(str), []
    for pid, block, step in journal(folder):
        if step == "begin":
            latest[block] = pid
        elif latest[block] != pid:
            found.append(block)
    return found


def stop_once(victim):
    """Freeze this process, if it is the victim and has not been frozen yet."""
    if os.getpid() == victim and not os.environ.get("FROZE"):
        os.environ["FROZE"] = "1"
        signal.raise_signal(signal.SIGSTOP)  # after os.kill, this thread could run on for a moment


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


@contextlib.contextmanager
def victim_of(client):
    """The address and process id of a worker for `stop_once`. It is thawed at the end."""
    settle(client)
    client.run(lambda: os.environ.pop("FROZE", None))
    address, pid = min(client.run(os.getpid).items())
    process = psutil.Process(pid)
    try:
        yield address, pid
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def settle(client):
    """Wait until every worker has dealt with all that it was sent."""
    busy = lambda dask_worker: dask_worker.state.executing_count + len(dask_worker.state.ready)  # noqa: E731
    wait_until(lambda: not any(client.run(busy).values()))
    wait_until(lambda: all(row["state"] == "healthy" for row in report(client)["workers"].values()))


def on(address):
    return {"workers": [address], "allow_other_workers": True}


def waited_for(client, words):
    """Wait until the report gives a reason with these words."""
    wait_until(lambda: any(words in row["reason"] for row in report(client)["waiting"]))


def silent_for(client, address, seconds):
    wait_until(lambda: report(client)["workers"][address]["silence"] > seconds)


@contextlib.contextmanager
def protected(fence_after="0.3s"):
    with dask.config.set({"ccam.fence-after": fence_after}), dask_ccam.protect():
        yield
