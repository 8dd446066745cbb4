"""What the report says of each job, and of a block's work alone."""

import contextvars
import re
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import wait

import dask_ccam
from dask_ccam._effects.identity import Identity
from dask_ccam._jobs.naming import job_name
from dask_ccam._protocol import blocks
from dask_ccam._scheduler.effects.policy import hazard
from virtual import VirtualCluster
from virtual.processes import compute

VALUES = np.random.default_rng(0).random((1200, 600))


@pytest.fixture
def cluster():
    with VirtualCluster(4, nannies=True) as cluster:
        yield cluster
        assert not cluster.surprises()


def simulate(seed, seconds=1.0):
    compute(seconds)
    return 1 / seed


def rows(report, table="jobs"):
    return [(row["name"], row["done"], row["total"], row["state"]) for row in report.to_dict()[table]]


def messages(report):
    return [event["message"] for event in report.to_dict()["events"]]


def test_a_block_reports_its_own_work_and_the_cluster_all(cluster):
    client, frozen = cluster.client, cluster.workers[0].process
    with dask_ccam.protect() as calm:
        wait(client.map(simulate, range(1, 5)))
    with dask_ccam.protect() as struck:
        cluster.after(0.5, frozen.stop)
        wait(client.map(simulate, range(5, 13)))
    cluster.sleep(5)
    frozen.resume()
    cluster.sleep(2)
    first, second, whole = (each.report().to_dict() for each in (calm, struck, dask_ccam))
    assert rows(calm.report()) == [("simulate", 4, 4, "finished")]
    assert rows(struck.report()) == [("simulate", 8, 8, "finished")]
    assert first.keys() == whole.keys() and len(whole["jobs"]) == 2
    assert not (first["rescued_tasks"] or first["redundant_seconds"] or first["events"])
    for total in ("rescued_tasks", "redundant_seconds", "avoided_seconds"):
        assert second[total] == whole[total] > 0
    assert first["useful_seconds"] == pytest.approx(4, abs=0.1) and len(first["timeline"]) == 4
    assert 5 < second["avoided_seconds"] < 9
    assert "waiting avoided (estimate)" in repr(struck.report())
    assert any("unresponsive" in message for message in messages(struck.report()))


def test_an_outer_block_includes_an_inner_one(cluster):
    with dask_ccam.protect() as outer:
        wait(cluster.client.submit(abs, -1))
        with dask_ccam.protect() as inner:
            wait(cluster.client.submit(simulate, 1))
    assert [row[0] for row in rows(outer.report())] == ["abs", "simulate"]
    assert [row[0] for row in rows(inner.report())] == ["simulate"]


def test_a_thread_without_a_block_works_for_the_only_one_open():
    first = (mine := contextvars.Context()).run(blocks.enter)
    assert contextvars.Context().run(blocks.current) == (first,)
    second = contextvars.Context().run(blocks.enter)
    assert (contextvars.Context().run(blocks.current), mine.run(blocks.current)) == ((), (first,))
    blocks.leave(first), blocks.leave(second)
    assert mine.run(blocks.current) == ()


def test_a_loop_is_one_job_and_a_collection_is_named_by_its_function(cluster):
    with dask_ccam.protect() as job:
        for seed in range(1, 4):
            cluster.client.submit(simulate, seed).result()
        da.ones(8, chunks=2).map_blocks(simulate, meta=np.ones(0)).sum().compute()
        dask.delayed(simulate)(7).compute()
    loop, array = rows(job.report())[:2]
    assert loop == ("simulate", 3, 3, "finished")
    assert array[0] == "simulate, sum" and array[1] == array[2] > 4


@pytest.mark.parametrize(
    "prefix, function, name",
    [
        ("write_report", "", "write_report"),
        ("store-map", "jobs.clean", "clean, store"),
        ("coded", "", "encode"),
    ],
)
def test_names(prefix, function, name):
    assert job_name(prefix, function) == name


@pytest.mark.parametrize(
    "end, outcome", [("cancel", "cancelled"), ("error", "failed"), ("restart", "cancelled")]
)
def test_a_product_and_its_job_that_are_cut_short_say_so(cluster, end, outcome):
    def load(block, block_id=None):
        compute(0.1 if block_id == (0, 0) else 5.0)
        return block * (1 // (end != "error" or block_id != (3, 0)))

    a = da.ones((8, 4), chunks=(2, 4)).map_blocks(load, meta=np.empty((0, 0)))
    b = da.from_array(np.eye(4)).persist()
    wait(b)  # a fifth task on four threads could put the quick load behind a long one
    with dask_ccam.protect() as job:
        future = cluster.client.compute(dask_ccam.matmul(a, b))
    cluster.sleep(1)
    assert rows(job.report(), "products") == [("load @ array, 8 x 4", 1, 4, "running")]
    {"cancel": future.cancel, "error": lambda: wait(future), "restart": cluster.client.restart}[end]()
    cluster.sleep(1)
    for table in ("products", "jobs"):
        ((_, done, total, state),) = rows(job.report(), table)
        assert state == outcome and done < total
    assert "of 4  took" in repr(job.report()) and outcome in repr(job.report())


def test_encoding_and_steps_are_charged_to_their_block(cluster):
    with dask_ccam.protect() as job:
        coded = dask_ccam.encode(VALUES, redundancy=1)
        cluster.workers[0].process.stop()
        for _ in range(3):
            coded.matvec(np.ones(600))
        cluster.workers[0].process.resume()
    found = job.report().to_dict()
    assert ("matmul", 3, 3, "finished") in rows(job.report())
    assert {row["state"] for row in found["jobs"] if row["name"] == "encode"} == {"finished"}
    assert found["decoded_blocks"] and found["redundant_seconds"] and len(found["residents"]) == 1
    assert found["redundant_bytes"] > VALUES.nbytes


def test_the_memory_of_persisted_data_is_explained(cluster):
    kept = dask_ccam.persist(da.from_array(VALUES[:600], (100, 600)), redundancy=1)
    cluster.client.replicate(kept, n=2)
    (row,) = dask_ccam.report().to_dict()["residents"]
    assert row["data_bytes"] == row["copied_bytes"] == kept.nbytes
    assert re.search("2.75 MiB of data, .* of redundancy, 2.75 MiB copied by Dask", repr(dask_ccam.report()))


def test_a_long_wait_warns_its_own_client_once(cluster):
    send = dask_ccam.once(simulate)
    with dask_ccam.protect(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        futures = cluster.client.map(send, range(1, 5))
        cluster.after(0.5, cluster.workers[0].process.stop)
        cluster.sleep(9)
        assert not caught
        cluster.sleep(20)
        cluster.workers[0].process.resume()
        wait(futures)
    (warning,) = caught
    assert all(part in str(warning.message) for part in ("simulate", "marked with once()", "Remedy:"))


def test_a_saved_result_is_no_second_copy_and_a_repeated_write_is_named(cluster):
    client, victim = cluster.client, cluster.workers[0]
    on_victim = {"workers": [victim.address], "allow_other_workers": True}
    with dask.config.set({"ccam.fence-after": "1s"}), dask_ccam.protect() as job:
        wait(sent := client.submit(dask_ccam.once(simulate), 1, key="send_invoice", **on_victim))
        written = client.submit(dask_ccam.restartable(simulate), 2, key="write_part", **on_victim)
        cluster.after(0.5, victim.process.stop)
        assert client.gather([sent, written]) == [1, 0.5]
    cluster.sleep(5)
    told = messages(dask_ccam.report())
    assert not [message for message in told if "second copy of send" in message or "recovered" in message]
    assert any("send_invoice was restored from its receipt" in message for message in told)
    assert [m for m in messages(job.report()) if "runs again" in m] == [
        "write_part had started there, and runs again"
    ]
    assert "a new worker has joined under this name" in told
    assert job.report().to_dict()["fenced_workers"] == 1


@pytest.mark.parametrize(
    "seen, suggested",
    [
        ("it opened /data/3.csv for writing", False),
        ("it sent an HTTP POST", False),
        ("it changed CACHE", True),
    ],
)
def test_repeatable_is_not_suggested_for_a_writer(seen, suggested):
    found = hazard(Identity("unknown", "export", "export"), seen)
    assert "restartable" in found.remedy and ("repeatable" in found.remedy) == suggested
