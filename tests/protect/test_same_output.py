"""Jobs that plain Dask gets right while a worker pauses. Each effect happens once, and no result changes."""

import contextlib
import os
import socketserver
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import psycopg
import pytest
from cluster_tools import process_cluster, wait_until
from distributed import Queue, futures_of, get_worker, wait
from protect_tools import (
    is_stopped,
    journal,
    note,
    on,
    protected,
    report,
    settle,
    silent_for,
    stop_once,
    victim_of,
    waited_for,
)

import dask_ccam
from dask_ccam import testing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs SIGSTOP and confinement")
NINE = list(range(9))
HELD = {}  # in each worker


@pytest.fixture(scope="module")
def client():
    with process_cluster(3) as client:
        client.run(stop_once, 0)
        client.run(keep, "log", [])
        yield client
        assert report(client)["fenced_workers"] == 0


def keep(name, value):
    HELD[name] = value


class Postgres(socketserver.StreamRequestHandler):
    """Just enough of its protocol for libpq to send statements."""

    def handle(self):
        self.rfile.read(int.from_bytes(self.rfile.read(4)) - 4)
        self.answer(b"R", bytes(4))
        while kind := self.rfile.read(1):
            statement = self.rfile.read(int.from_bytes(self.rfile.read(4)) - 4)
            if kind == b"Q":
                self.server.rows.append(int(statement.partition(b"(")[2].partition(b")")[0]))
                self.answer(b"C", b"INSERT 0 1\0")

    def answer(self, kind, body):
        self.wfile.write(kind + (len(body) + 4).to_bytes(4) + body + b"Z\0\0\0\5I")


def connect(port):
    return psycopg.connect(
        host="127.0.0.1", port=port, sslmode="disable", gssencmode="disable", autocommit=True
    )


@pytest.fixture
def database(client):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Postgres) as server:
        server.rows, server.daemon_threads = [], True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_address[1]
        client.run(lambda: keep("pooled", connect(port)))
        yield server
        client.run(lambda: keep("pooled", None))
        server.shutdown()


def to_dataset(i, folder, port):
    pd.DataFrame({"i": [i], "k": ["a"]}).to_parquet(folder, partition_cols=["k"])


def insert(i, folder, port):
    with connect(port) as connection:
        connection.execute(f"insert into t values ({i})")


def insert_pooled(i, folder, port):
    HELD["pooled"].execute(f"insert into t values ({i})")


def to_queue(i, folder, port):
    Queue(folder.name).put(i)


def append(i, folder, port):
    note(folder, i)


def to_global(i, folder, port):
    HELD["log"].append(i)


def to_worker(i, folder, port):
    get_worker().tally = [*getattr(get_worker(), "tally", ()), i]


def to_workers_data(i, folder, port, find=get_worker):
    find().data[f"{folder.name}-{i}"] = i


def take_data(folder, dask_worker):
    taken = {key: dask_worker.data[key] for key in list(dask_worker.data) if str(key).startswith(folder.name)}
    for key in taken:
        del dask_worker.data[key]
    return list(taken.values())


def gathered(client, read):
    return [i for rows in client.run(read).values() for i in rows]


EFFECTS = {
    to_dataset: lambda client, folder, server: pd.read_parquet(folder).i,
    insert: lambda client, folder, server: server.rows,
    insert_pooled: lambda client, folder, server: server.rows,
    to_queue: lambda client, folder, server: Queue(folder.name).get(batch=True),
    append: lambda client, folder, server: [int(i) for _, i in journal(folder)],
    to_global: lambda client, folder, server: gathered(client, lambda: __import__(__name__).HELD["log"]),
    to_workers_data: lambda client, folder, server: gathered(client, partial(take_data, folder)),
    to_worker: lambda client, folder, server: gathered(
        client, lambda dask_worker: getattr(dask_worker, "tally", ())
    ),
}


def paused(i, effect, victim, *args):
    stop_once(victim)
    effect(i, *args)
    return 1


@pytest.mark.parametrize("effect", EFFECTS)
def test_an_effect_happens_once_though_its_worker_pauses(client, tmp_path, database, effect):
    with victim_of(client) as (_, pid), protected():
        futures = [client.submit(paused, i, effect, pid, tmp_path, database.server_address[1]) for i in NINE]
        waited_for(client, "paused is not known to be harmless")
    client.gather(futures)
    settle(client)
    assert sorted(EFFECTS[effect](client, tmp_path, database)) == NINE


def long_for_one(i, effect, folder, *args):
    while i == 8 and not Path(f"{folder}.go").exists() and os.getpid() == HELD.get("pid"):
        time.sleep(0.02)
    effect(i, folder, *args)
    return 1


@pytest.mark.parametrize("effect", [to_dataset, insert])
def test_an_effect_happens_once_though_one_call_is_long(client, tmp_path, database, effect):
    client.run(lambda: keep("pid", os.getpid()))
    tasks = client.cluster.scheduler.plugins["ccam"].tasks
    with protected():
        futures = [
            client.submit(long_for_one, i, effect, tmp_path, database.server_address[1], key=("long", i))
            for i in NINE
        ]
        wait_until(lambda: any(record.spoiled for record in list(tasks.records.values())))
    Path(f"{tmp_path}.go").touch()
    client.gather(futures)
    assert sorted(EFFECTS[effect](client, tmp_path, database)) == NINE


def writes_for_one(i, victim, folder):
    if i == 0:
        stop_once(victim)
        note(folder, i)
    return i


def test_an_effect_that_only_one_input_has_happens_once(client, tmp_path):
    with victim_of(client) as (address, pid), protected():
        client.gather(client.map(writes_for_one, NINE[1:], victim=pid, folder=tmp_path))
        future = client.submit(writes_for_one, 0, victim=pid, folder=tmp_path, **on(address))
        waited_for(client, "for writing")
    assert future.result() == 0 and len(journal(tmp_path)) == 1


def fills_a_cache(path, victim):
    if not path.exists():
        with path.open("w") as file:
            stop_once(victim)
            file.write("whole")
    return path.read_text()


def test_a_copy_does_not_count_once_the_first_attempt_has_begun_to_write(client, tmp_path):
    with victim_of(client) as (address, pid), protected():
        future = client.submit(fills_a_cache, tmp_path / "cache", pid, **on(address))
        waited_for(client, "for writing")
    assert future.result() == "whole"


def test_a_function_marked_once_is_never_repeated(client, tmp_path):
    with victim_of(client) as (address, pid), protected():
        future = client.submit(dask_ccam.once(paused), 0, append, pid, tmp_path, 0, **on(address))
        waited_for(client, "marked with once")
        silent_for(client, address, 1.5)
    assert future.result() == 1 and len(journal(tmp_path)) == 1


class Tripwire:
    """It freezes whichever worker formats it, which is in the middle of a write."""

    def __init__(self, folder):
        self.folder = folder

    def __str__(self):
        note(self.folder, "tripped")
        if len(journal(self.folder)) == 1:
            stop_once(os.getpid())
        return "last"


def part(i, folder):
    return pd.DataFrame({"id": [2 * i, 2 * i + 1], "word": ["a", Tripwire(folder) if i == 2 else "b"]})


def test_a_single_csv_file_has_each_row_once(client, tmp_path):
    with victim_of(client), protected(), dask.config.set({"dataframe.convert-string": False}):
        rows = dd.from_map(part, range(4), args=[tmp_path], meta=part(2, tmp_path)[:0])
        future = client.compute(rows.to_csv(tmp_path / "out.csv", single_file=True, compute=False))
        waited_for(client, "_write_csv writes, and cannot start over")
        time.sleep(1)
        psutil.Process(int(journal(tmp_path)[0][0])).resume()
    client.gather(future)
    assert pd.read_csv(tmp_path / "out.csv").id.tolist() == list(range(8))


def pure(i, victim):
    stop_once(victim)
    return np.full(10**4, i)


def test_a_pure_function_is_rescued_from_the_first_of_its_kind(client):
    with victim_of(client) as (address, pid), protected():
        assert client.submit(pure, 7, pid, **on(address)).result().sum() == 70_000
        assert is_stopped(pid)


def test_many_short_tasks_are_rescued_and_their_effects_happen_once(client, tmp_path):
    def late(i, victim, write):
        if i > 200:
            stop_once(victim)
        return note(tmp_path, i) if write else i

    with victim_of(client) as (_, pid), protected():
        assert client.gather(client.map(late, range(400), victim=pid, write=False)) == list(range(400))
        assert is_stopped(pid)
    with victim_of(client) as (_, pid), protected():
        futures = client.map(late, range(400), victim=pid, write=True)
        waited_for(client, "for writing")
    client.gather(futures)
    settle(client)
    assert sorted(int(i) for _, i in journal(tmp_path)) == list(range(400))


def sample(i, seeded):
    return np.random.default_rng(i if seeded else None).integers(0, 1 << 40, 5000)


def frame_of(i, seeded):
    return pd.DataFrame({"v": sample(i, seeded)})


SAMPLES = {
    "frame": lambda seeded: dd.from_map(frame_of, range(6), args=[seeded], meta=frame_of(0, True)[:0]).v,
    "bag": lambda seeded: db.from_sequence(range(6), 1).map(sample, seeded).map(np.ndarray.tolist).flatten(),
}


@pytest.mark.parametrize("early", [True, False], ids=["persisted before", "persisted under protect"])
@pytest.mark.parametrize("seeded", [True, False], ids=["seeded", "unseeded"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_two_readers_see_the_same_rows(client, kind, seeded, early):
    settle(client)
    with contextlib.nullcontext() if early else protected():
        rows = SAMPLES[kind](seeded).persist()
        first = rows.sum().compute()
    holder = client.who_has(futures_of(rows)[0])[futures_of(rows)[0].key][0]
    with protected(), testing.freeze(client, holder):
        second = client.compute(rows.sum())
        if seeded:
            wait(second, timeout=30)
        else:
            waited_for(client, "was not shown to come out the same")
    assert second.result() == first


def test_a_result_that_nobody_has_read_may_come_out_differently(client):
    with victim_of(client) as (address, _), protected():
        wait(drawn := client.submit(sample, 0, False, **on(address)))
        with testing.freeze(client, address):
            total = client.submit(np.sum, drawn).result()
    settle(client)
    assert drawn.result().sum() == total == client.submit(np.sum, drawn, key="again", **on(address)).result()


def logged_load(i, folder):
    note(folder, i)
    return sample(i, True)


def test_an_ancestor_with_effects_is_not_run_again_for_a_copy(client, tmp_path):
    with victim_of(client) as (address, _), protected():
        loaded = client.submit(logged_load, 0, tmp_path, **on(address))
        wait(negated := client.submit(np.negative, loaded, **on(address)))
        del loaded
        wait_until(lambda: sum(map(len, client.has_what().values())) == 1)
        with testing.freeze(client, address):
            total = client.submit(np.sum, negated)
            waited_for(client, "logged_load is not known to be harmless")
    assert total.result() == -sample(0, True).sum() and len(journal(tmp_path)) == 1


def step(model, gate):
    model["steps"] += 1
    while not gate.exists() and os.getpid() == HELD["pid"]:
        time.sleep(0.02)
    return model


def test_a_copy_never_reads_an_input_that_the_first_attempt_has_changed(client, tmp_path):
    client.run(lambda: keep("pid", os.getpid()))
    plugin = client.cluster.scheduler.plugins["ccam"]
    with victim_of(client) as (address, _), protected():
        model = client.scatter([{"steps": 0}], workers=[address], hash=False)[0]
        future = client.submit(step, model, tmp_path / "go")
        del model
        wait_until(lambda: future.key in plugin.agents.states[address].running)
        ts = client.cluster.scheduler.tasks[future.key]
        client.loop.add_callback(plugin.copies.start, ts, ts.processing_on, True)
        wait_until(lambda: plugin.tasks.record(ts).failed_copies or future.done())
    (tmp_path / "go").touch()
    assert future.result() == {"steps": 1}


def test_incremental_learning_takes_each_step_once(client):
    from dask_ml.wrappers import Incremental
    from sklearn.linear_model import SGDRegressor

    x = da.random.default_rng(0).random((24_000, 400), chunks=(2000, 400)).persist()
    y = x.sum(axis=1).persist()
    fit = lambda: Incremental(SGDRegressor(random_state=0), shuffle_blocks=False).fit(x, y).estimator_  # noqa: E731
    calm = fit()
    with protected(), testing.slow(client, 0), testing.slow(client, 1):
        model = fit()
    assert model.t_ == 24_001 and (model.coef_ == calm.coef_).all()


def test_a_collective_is_waited_for(client):
    from xgboost import callback
    from xgboost import dask as xgb

    class Pause(callback.TrainingCallback):
        def after_iteration(self, model, epoch, log):
            stop_once(pid)

    def thaw():
        wait_until(lambda: is_stopped(pid))
        silent_for(client, address, 3)
        psutil.Process(pid).resume()

    x = da.random.default_rng(0).random((600, 4), chunks=(50, 4))
    with victim_of(client) as (address, pid), protected(), ThreadPoolExecutor(1) as pool:
        matrix, thawed = xgb.DaskDMatrix(client, x, x.sum(axis=1)), pool.submit(thaw)
        trained = xgb.train(client, {}, matrix, num_boost_round=3, callbacks=[Pause()])
        thawed.result()
    assert trained["booster"].num_boosted_rounds() == 3
