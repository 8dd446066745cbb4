"""A confined run gives a pure function's result, and is spoiled by any effect before that happens."""

import collections
import contextlib
import ctypes
import fcntl
import functools
import gc
import io
import itertools
import logging
import mmap
import os
import queue
import random
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import h5py
import numba
import numpy as np
import pandas as pd
import psutil
import pytest
import scipy.linalg
import zarr
from sklearn.linear_model import Ridge, SGDRegressor

import dask_ccam
from dask_ccam import _events
from dask_ccam._worker.confined import parent
from dask_ccam._worker.confined.child import Job, Mishap, Spoiled

pytestmark = pytest.mark.skipif(bool(parent.obstacle()), reason=parent.obstacle())

X = np.random.default_rng(0).random((40, 4))
FRAME = pd.DataFrame({"key": list("abab"), "value": [1.0, 2, 3, 4]})
MODEL = Ridge().fit(X, X[:, 0])
LEARNER = SGDRegressor().partial_fit(X, X[:, 0])
SETTINGS = {"scale": 2, "path": Path("a/b")}
LOCK = threading.Lock()
logger = logging.getLogger(__name__)
HELD = SimpleNamespace()  # what a worker's process had open before the task


def confined(func, *args, lasting=()):
    return parent.run(Job(functools.partial(func, *args), lasting, [func, *args]))


def libc():
    return ctypes.CDLL(None)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "old").write_text("0123456789")
    FRAME.to_parquet(tmp_path / "frame.parquet")
    zarr.save_array(tmp_path / "array.zarr", X)
    np.save(tmp_path / "array.npy", X)
    with h5py.File(tmp_path / "array.h5", "w") as file:
        file["x"] = X
    yield tmp_path
    vars(HELD).clear()


@functools.cache
def cached(path):
    return np.load(path, mmap_mode="r")


def read_hdf5(folder):
    with h5py.File(folder / "array.h5") as file:
        return file["x"][:].sum()


def chatter(_):
    print("a line")
    logger.error("a record")
    with LOCK:
        return SETTINGS["scale"], str(SETTINGS["path"])


def in_threads(_):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(abs, range(4)))


def in_memory_database(_):
    return sqlite3.connect(":memory:").execute("select 1").fetchall()


class Options:
    @functools.cached_property
    def scale(self):
        return 2


OPTIONS = Options()
PURE = {
    "a cached property": lambda _: OPTIONS.scale,
    "blas": lambda _: scipy.linalg.svdvals(X @ X.T)[0].round(6),
    "pandas": lambda _: FRAME.groupby("key").value.sum().to_dict(),
    "fit": lambda _: Ridge().fit(X, X[:, 1]).intercept_,
    "predict": lambda _: MODEL.predict(X).sum(),
    "numba": lambda _: numba.njit(lambda x: x.sum())(X),
    "parquet": lambda folder: pd.read_parquet(folder / "frame.parquet").value.sum(),
    "zarr": lambda folder: zarr.open_array(folder / "array.zarr", mode="r")[:].sum(),
    "hdf5": read_hdf5,
    "a cache": lambda folder: float(cached(folder / "array.npy")[3, 1]),
    "seeded": lambda _: np.random.seed(3) or np.random.random(),
    "prints and logs": chatter,
    "threads": in_threads,
    "sqlite in memory": in_memory_database,
    "a large result": lambda _: np.arange(10**6).tobytes(),
}


@pytest.mark.parametrize("name", PURE)
def test_a_pure_function_gives_its_result(folder, name):
    assert confined(PURE[name], folder) == PURE[name](folder) == confined(PURE[name], folder)


def test_an_array_comes_back_writable_and_in_its_order():
    result = confined(np.asfortranarray, X)
    assert result.flags.writeable and result.flags.f_contiguous and (result == X).all()


def in_a_thread(func, *args):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(func, *args)


def write_hdf5(folder):
    with h5py.File(folder / "array.h5", "a") as file:
        file["y"] = 1


def lock_exclusively(folder):
    with open(folder / "old") as file:
        fcntl.flock(file, fcntl.LOCK_EX)


ON_FILES = {
    "append": lambda folder: (folder / "old").open("a"),
    "remove": lambda folder: (folder / "old").unlink(),
    "folder": lambda folder: (folder / "new").mkdir(),
    "arrow's threads": lambda folder: FRAME.to_parquet(folder / "out", partition_cols=["key"]),
    "zarr": lambda folder: zarr.open_array(folder / "array.zarr").__setitem__(0, 1),
    "hdf5": write_hdf5,
    "sqlite": lambda folder: sqlite3.connect(folder / "db").execute("create table t (x)"),
    "subprocess": lambda folder: subprocess.run(["touch", folder / "new"]),
    "system from c": lambda folder: libc().system(f"touch {folder}/new".encode()),
    "creat from c": lambda folder: libc().creat(bytes(folder / "new"), 0o600),
    "a thread": lambda folder: in_a_thread(libc().unlink, bytes(folder / "old")),
    "a timer": lambda folder: threading.Timer(0.2, (folder / "new").touch).start(),
    "a lock": lock_exclusively,
    "memmap": lambda folder: np.load(folder / "array.npy", mmap_mode="r+").fill(0),
    "once": lambda _: dask_ccam.once(abs)(1),
    "restartable": lambda _: dask_ccam.restartable(abs)(1),
    "chdir": os.chdir,
    "environment": lambda _: os.environ.pop("PATH"),
}


def swallowing(func, *args):
    with contextlib.suppress(BaseException):
        func(*args)
    return "done"


@pytest.mark.parametrize("name", ON_FILES)
def test_an_effect_spoils_the_run_though_its_error_is_swallowed(folder, name):
    before = snapshot(folder)
    with pytest.raises(Spoiled) as spoiled:
        confined(swallowing, ON_FILES[name], folder)
    assert not isinstance(spoiled.value, Mishap)
    assert snapshot(folder) == before


def test_a_connection_that_was_open_carries_nothing():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"reply")
        number = ours.fileno()
        for use in (
            lambda: libc().write(number, b"row", 3),
            lambda: ours.send(b"row"),
            lambda: os.read(number, 5),
        ):
            with pytest.raises(Spoiled, match="compiled code"):
                confined(swallowing, use)
        assert ours.recv(5) == b"reply"
        with pytest.raises(BlockingIOError):
            theirs.recv(5, socket.MSG_DONTWAIT)


def open_database(folder):
    database = sqlite3.connect(folder / "db", isolation_level=None)
    database.execute("create table t (x)")
    return database


def shared_memory(folder):
    with open(folder / "old", "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


ON_WHAT_WAS_OPEN = {
    "a buffer": (lambda folder: open(folder / "old", "a"), lambda: HELD.it.write("x")),  # noqa: SIM115
    "a position": (lambda folder: open(folder / "old", "rb"), lambda: HELD.it.read(1)),  # noqa: SIM115
    "a database": (open_database, lambda: HELD.it.execute("insert into t values (1)")),
    "hdf5": (lambda folder: h5py.File(folder / "array.h5", "a")["x"], lambda: HELD.it.__setitem__(0, 1)),
    "shared memory": (shared_memory, lambda: HELD.it.write(b"x")),
    "a list": (lambda _: [], lambda: HELD.it.append(1)),
    "deep inside": (lambda _: {"a": [({1},)]}, lambda: HELD.it["a"][0][0].add(2)),
    "a deque": (lambda _: collections.deque([1]), lambda: HELD.it.pop()),
    "a queue": (lambda _: queue.Queue(), lambda: HELD.it.put(1)),
    "a simple queue": (lambda _: queue.SimpleQueue(), lambda: HELD.it.put(1)),
    "an event": (lambda _: threading.Event(), lambda: HELD.it.set()),
    "a counter": (lambda _: itertools.count(), lambda: next(HELD.it)),
    "a generator": (lambda _: (i for i in range(9)), lambda: next(HELD.it)),
    "text in memory": (lambda _: io.StringIO(), lambda: HELD.it.write("x")),
    "an array": (lambda _: np.zeros(3), lambda: HELD.it.fill(1)),
    "a frame": (lambda _: FRAME.copy(), lambda: HELD.it.insert(0, "new", 1)),
    "numpy's draws": (lambda _: np.random.default_rng(0), lambda: HELD.it.random()),
    "python's draws": (lambda _: random.Random(0), lambda: HELD.it.random()),
    "a bound method": (lambda _: [].append, lambda: HELD.it(1)),
    "an attribute": (lambda _: 0, lambda: setattr(HELD, "it", 1)),
    "a model": (lambda _: LEARNER, lambda: HELD.it.partial_fit(X, X[:, 1])),
    "a c library": (lambda _: libc(), lambda: HELD.it.srand(1)),
    "an executor": (lambda _: ThreadPoolExecutor(1), lambda: HELD.it.submit(abs, 1)),
}


@pytest.mark.parametrize("name", ON_WHAT_WAS_OPEN)
def test_a_change_to_what_the_process_holds_spoils_the_run(folder, name):
    make, use = ON_WHAT_WAS_OPEN[name]
    HELD.it = make(folder)
    before = snapshot(folder)
    with pytest.raises(Spoiled) as spoiled:
        confined(swallowing, use)
    assert not isinstance(spoiled.value, Mishap)
    assert snapshot(folder) == before


calls = 0


class Tally:
    seen = 0

    def note(self):
        Tally.seen += 1


def count():
    global calls
    calls += 1


def through_an_import():
    import test_confined

    test_confined.SETTINGS["new"] = 1


@functools.cache
def buffer():
    return []


@pytest.mark.parametrize(
    "func", [count, lambda: count(), Tally().note, through_an_import, lambda: buffer().append(1)]
)
def test_a_change_to_a_module_or_a_class_spoils_the_run(func):
    buffer()
    with pytest.raises(Spoiled, match="it changed"):
        confined(func)


def test_only_an_input_that_others_read_must_stay_as_it_is():
    rows = [1]
    assert confined(rows.pop) == 1 and rows == [1]
    with pytest.raises(Spoiled, match="its input"):
        confined(list.pop, rows, lasting=[rows])


def test_a_function_that_came_by_value_has_its_globals_to_itself():
    scope = {"__name__": "__main__"}
    exec("log = []\ndef step(): log.append(1); return len(log)", scope)
    assert confined(cloudpickle.loads(cloudpickle.dumps(scope["step"]))) == 1


def test_no_run_repeats_the_draws_of_another_or_of_its_worker():
    def draw():
        return np.random.random(), random.random()

    assert len({*confined(draw), *confined(draw), *draw()}) == 6


def test_a_file_that_was_open_keeps_its_number_and_its_offset(folder):
    number = os.open(folder / "old", os.O_RDONLY)
    os.read(number, 2)

    def read():
        os.close(number)
        return (folder / "array.npy").open("rb").fileno() != number and os.read(number, 3)

    assert confined(read) == b"234" == os.read(number, 3)
    os.close(number)


def test_an_error_or_a_lock_left_behind_is_only_a_mishap(monkeypatch):
    monkeypatch.setattr(parent, "DEADLOCK", 0.1)
    with pytest.raises(Mishap, match="ZeroDivisionError"):
        confined(lambda: 1 / 0)
    with LOCK, pytest.raises(Mishap, match="another thread"):
        confined(LOCK.acquire)


def test_a_cancelled_run_is_killed():
    children = psutil.Process().children()
    token = _events.watch.set(_events.Watch(cancelled=lambda: True))
    with pytest.raises(_events.Cancelled):
        confined(time.sleep, 600)
    _events.watch.reset(token)
    assert psutil.Process().children() == children


def test_a_run_stays_within_its_workers_memory():
    def run_with_200_mb_to_spare(call):
        gc.collect()  # or what earlier tests left may be freed meanwhile, and make room
        limit = (psutil.Process().memory_info().rss + 200e6) / parent.MEMORY_SHARE
        worker = SimpleNamespace(thread_id=None, memory_manager=SimpleNamespace(memory_limit=limit))
        return parent.run(Job(call, worker=worker))

    assert run_with_200_mb_to_spare(lambda: np.ones(10**6)).sum() == 10**6
    # The second fits, but not together with its copy in the worker.
    for greedy in (lambda: (np.ones(50 * 10**6), time.sleep(600)), lambda: np.ones(20 * 10**6)):
        with pytest.raises(Mishap, match="memory"):
            run_with_200_mb_to_spare(greedy)


BESIDE_BLAS = """
import os, threading, time
import numpy as np
from dask_ccam._worker.confined import child, parent

def multiply(a=np.ones((500, 500))):
    while True:
        for _ in range(20):
            a @ a
        time.sleep(0.05)

threading.Thread(target=multiply, daemon=True).start()
print(sum(parent.run(child.Job(lambda: 1)) for _ in range(10)), flush=True)
os._exit(0)
"""


def test_a_fork_does_not_hang_a_worker_whose_blas_has_threads():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    assert (
        subprocess.check_output([sys.executable, "-c", BESIDE_BLAS], env=environment, timeout=120) == b"10\n"
    )
