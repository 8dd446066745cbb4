"""What a watched task does is seen, and what it only reads is not held against it."""

import asyncio
import contextlib
import importlib
import os
import socket
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

from dask_ccam._effects import evidence

X = np.arange(6.0).reshape(2, 3)
FRAME = pd.DataFrame(X, columns=list("abc"))
linux = pytest.mark.skipif(not os.path.exists("/proc/thread-self/io"), reason="needs Linux's count of bytes")


class Refused(BaseException):
    pass


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    evidence.install()
    monkeypatch.chdir(tmp_path)
    Path("old").write_text("old")


def in_thread(func, name="Dask-Default-Threads"):
    with ThreadPoolExecutor(1, name) as pool:
        return pool.submit(func).result()


def effect_of(func, on_effect=None):
    findings = {}
    in_thread(lambda: evidence.watch(lambda: [func()], on_effect=on_effect, findings=findings))
    return findings.get("effect")


def refuse(kind, description):
    raise Refused


def append():
    with open("old", "a") as file:
        file.write("more")


def insert():
    with contextlib.closing(sqlite3.connect("a.db")) as database:
        database.execute("create table t (a)")


def write_hdf5():
    with h5py.File("a.h5", "w") as file:
        file["x"] = X


def read_hdf5():
    with h5py.File("a.h5") as file:
        return file["x"][:]


WRITES = {
    "savetxt": (lambda: np.savetxt("a.txt", X), "it opened a.txt for writing"),
    "pandas": (lambda: FRAME.to_csv("a.csv"), "it opened a.csv for writing"),
    "zarr": (lambda: zarr.save_array("a.zarr", X), "a.zarr"),
    "sqlite": (insert, "it used SQLite"),
    "append": (append, "it opened old for writing"),
    "rename": (lambda: Path("old").rename("new"), "it renamed old"),
    "remove": (lambda: os.remove(b"old"), "it removed old"),
    "mkdir": (lambda: os.mkdir("new"), "it made the folder new"),
    "subprocess": (lambda: subprocess.run([sys.executable, "-Sc", "open('a', 'w')"]), "started a subprocess"),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_seen_before_it_happens_and_can_be_stopped(name):
    write, description = WRITES[name]
    with pytest.raises(Refused):
        effect_of(write, refuse)
    assert os.listdir() == ["old"] and Path("old").read_text() == "old"
    asked = []
    kind, seen = effect_of(write, lambda *effect: asked.append(effect))
    assert kind == "file" and description in seen
    assert asked == [(kind, seen)]


def test_a_chunk_that_zarrs_loop_writes_is_the_tasks():
    array = zarr.create_array("a.zarr", shape=X.shape, chunks=(1, 1), dtype=float)
    with pytest.raises(Refused):
        effect_of(lambda: array.__setitem__(..., X), refuse)
    assert not array[:].any()
    assert effect_of(lambda: array.__setitem__(..., X))[0] == "file"


@linux
def test_a_write_from_c():
    assert effect_of(lambda: FRAME.to_parquet("a.parquet"))
    assert effect_of(write_hdf5) == ("weak", "it wrote bytes from C")


def test_a_socket_is_weak_and_a_file_outranks_it():
    asked = []
    with socket.create_server(("127.0.0.1", 0)) as server:

        def connect():
            socket.create_connection(server.getsockname()).close()

        assert effect_of(connect) == ("weak", "it opened a socket")
        both = effect_of(lambda: (connect(), append(), connect()), lambda kind, _: asked.append(kind))
    assert both == ("file", "it opened old for writing") and asked == ["weak", "file"]


def test_the_result_is_passed_on_and_none_is_weak():
    findings = {}
    assert evidence.watch(pow, 2, 3, findings=findings) == 8 and not findings
    assert evidence.watch(lambda: None, findings=findings) is None
    assert findings == {"effect": ("weak", "it returned None")}


def test_a_task_that_fails_keeps_its_error_and_its_evidence():
    findings = {}
    with pytest.raises(ZeroDivisionError):
        evidence.watch(lambda: (append(), 1 / 0), findings=findings)
    assert findings["effect"][0] == "file"


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (lambda: np.save("a.npy", X), lambda: np.load("a.npy", mmap_mode="r").sum()),
        (lambda: zarr.save_array("a.zarr", X), lambda: zarr.open_array("a.zarr", mode="r")[:]),
        (lambda: FRAME.to_parquet("a.parquet"), lambda: pd.read_parquet("a.parquet")),
        (write_hdf5, read_hdf5),
        (insert, lambda: sqlite3.connect("file:a.db?mode=ro", uri=True).close()),
        (append, lambda: os.makedirs(".", exist_ok=True)),
        (append, lambda: Path(os.devnull).write_text("noise")),
    ],
)
def test_a_reader_has_no_effect(write, read):
    write()
    assert effect_of(read) is None


def test_importing_and_compiling_have_no_effect(tmp_path, monkeypatch):
    Path("compiled_here.py").write_text("import numba\n@numba.njit(cache=True)\ndef one(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    assert effect_of(lambda: importlib.import_module("compiled_here").one(), refuse) is None
    assert list(tmp_path.glob("__pycache__/*.pyc"))
    del sys.modules["compiled_here"]


@pytest.mark.parametrize("options", [[], ["-u"]])
def test_printing_and_logging_have_no_effect(options):
    script = """
import logging
from dask_ccam._effects import evidence
logging.basicConfig()
evidence.install()
findings = {}
evidence.watch(lambda: [print("printed", flush=True), logging.error("logged")], findings=findings)
assert not findings, findings
"""
    done = subprocess.run([sys.executable, *options, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "printed\n", "ERROR:root:logged\n")


def test_a_refusal_cannot_be_swallowed():
    def stubborn():
        for _ in range(2):
            with contextlib.suppress(BaseException):
                append()

    asked = []
    with pytest.raises(Refused):
        effect_of(stubborn, lambda *effect: (asked.append(effect), refuse(*effect)))
    assert Path("old").read_text() == "old" and len(asked) == 1


def test_the_callbacks_own_effects_are_not_the_tasks():
    assert effect_of(lambda: os.mkdir("new"), lambda *_: append()) == ("file", "it made the folder new")


def test_a_thread_without_context_is_blamed_weakly_unless_it_is_dasks():
    kind, description = effect_of(lambda: in_thread(append, "users-pool"), refuse)
    assert kind == "weak" and description.startswith("it opened old")
    assert effect_of(lambda: in_thread(append, "Dask-Offload")) is None


def test_neighbours_and_the_event_loop_are_not_blamed_or_blocked():
    started, finished = threading.Event(), threading.Event()

    async def spill():
        append()

    async def main():
        loop = asyncio.get_running_loop()

        def task():
            asyncio.run_coroutine_threadsafe(spill(), loop).result()
            started.set()
            finished.wait()

        innocent = asyncio.ensure_future(asyncio.to_thread(effect_of, task, refuse))
        await asyncio.to_thread(started.wait, 30)
        append()
        assert effect_of(append)[0] == "file"
        finished.set()
        assert await innocent is None

    asyncio.run(main())


def test_bad_arguments_keep_their_own_error():
    with pytest.raises(FileNotFoundError):
        effect_of(lambda: os.rename("a.pyc", "b.pyc"))
    with pytest.raises(TypeError, match="PathLike"):
        effect_of(lambda: sqlite3.connect(3.5))


def test_a_description_can_be_sent_whatever_the_file_is_called():
    _, description = effect_of(lambda: sys.audit("os.remove", b"\xff" * 999, -1))
    assert len(description.encode()) < 300
