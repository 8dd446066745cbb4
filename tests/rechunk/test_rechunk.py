"""`rechunk` on clusters: the bits of Dask's own, whichever worker fails and when."""

import asyncio
import contextlib
import itertools
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import sparse
import xarray as xr
from cluster_tools import ccam_cluster, plugin_of, process_cluster, start_worker, totals, until, wait_until
from distributed import futures_of, wait
from holding import Hold, frozen, frozen_with_last_copies, role, sabotage

import dask_ccam
from dask_ccam import DataLost, rechunk
from dask_ccam._rechunk import scheduler as rechunking
from dask_ccam._scheduler.race.running import RunningRace

PATIENT = {"ccam.repair-delay": "1h"}
COLUMNS = (-1, 2)


def noise(shape, dtype="f8", seed=0):
    """Any bits, so floats hold NaNs of every payload."""
    size = np.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size)), dtype).reshape(shape)


def scatter(client, values, chunks, kind=np.copy):
    """A Dask array that the cluster cannot recompute."""
    layout = da.empty(values.shape, chunks=chunks)
    parts = [kind(values[place]) for place in da.core.slices_from_chunks(layout.chunks)]

    async def send():
        name, meta = f"rows-{layout.name}-{next(scatter.serial)}", kind(values[(slice(0),) * values.ndim])
        futures = await client.scatter(parts, hash=False)
        graph = {(name, *index): future for index, future in zip(np.ndindex(layout.numblocks), futures)}
        return da.Array(graph, name, layout.chunks, meta=meta)

    return client.sync(send)


scatter.serial = itertools.count()


async def rows_of(c, values, chunks=(3, -1), redundancy=1, **options):
    return await dask_ccam.persist(await scatter(c, values, chunks, **options), redundancy=redundancy)


def holders(s, x, workers):
    """The workers that have chunks of `x`, that of the first chunk first."""
    by_address = {w.address: w for w in workers}
    keys = dask.core.flatten(x.__dask_keys__())
    return list({by_address[ws.address]: None for key in keys for ws in s.tasks[key].who_has})


async def kill(s, *workers):
    await asyncio.gather(*(worker.close(executor_wait=False) for worker in workers))
    await until(lambda: not any(worker.address in s.workers for worker in workers))


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


def started(workers, *roles):
    """A list that grows by the mark of each task of these roles that starts."""
    marks = []

    def matches(key, mark):
        if mark and mark.role in roles:
            marks.append(mark)

    sabotage(workers, matches, None)
    return marks


CASES = [
    ((24, 16), "f8", (3, -1), (-1, 2)),
    ((23, 17), "c8", (5, -1), {0: -1, -1: 7}),
    ((20, 9), "i2", ((1, 0, 12, 7), (2, 7)), ((6, 0, 14), (4, 4, 1))),
    ((7, 6, 5), [("a", "u1"), ("b", "f4", 2)], (3, 4, 2), (5, None, "auto")),
    ((101,), "S3", 13, 40),
    ((12, 40), "M8[ns]", (-1, 7), "200B"),
    ((30, 20), ">i4", (7, -1), (-1, 7)),
]


@pytest.mark.parametrize("lost", [0, 2])
@ccam_cluster(workers=5, config=PATIENT)
async def test_it_gives_the_chunks_and_the_bits_of_dasks_own(c, s, *workers, lost, monkeypatch):
    arrays = [await rows_of(c, noise(shape, dtype), old, redundancy=2) for shape, dtype, old, _ in CASES]
    with monkeypatch.context() as patch:
        patch.setattr("dask_ccam._resident.scheduler.rebuilds.Rebuilder._job_for", lambda *_: None)
        await kill(s, *workers[:lost])
        for x, (shape, dtype, old, new) in zip(arrays, CASES):
            found, plain = rechunk(x, new), da.from_array(noise(shape, dtype), old).rechunk(new)
            assert (found.chunks, found.dtype) == (plain.chunks, plain.dtype)
            blocks = await c.gather(c.compute(list(found.to_delayed().flat)))
            for block, place in zip(blocks, da.core.slices_from_chunks(plain.chunks), strict=True):
                assert_same_bits(block, noise(shape, dtype)[place])
        assert totals(s)["rebuilt_chunks"] == totals(s)["refused_decodes"] == 0
        assert bool(totals(s)["decoded_blocks"]) == bool(lost)


@ccam_cluster(workers=4)
async def test_a_calm_run_sends_each_piece_once_and_no_parity(c, s, *workers):
    values = noise((600, 800))
    x = await rows_of(c, values, (50, -1))
    before, last_resorts = sum(w.transfer_outgoing_bytes_total for w in workers), started(workers, "rechunk")
    y = c.persist(rechunk(x, (-1, 100)))
    await wait(y)
    assert values.nbytes / 2 < sum(w.transfer_outgoing_bytes_total for w in workers) - before < values.nbytes
    assert_same_bits(await c.compute(y), values)
    assert not last_resorts and totals(s)["decoded_blocks"] == 0
    assert rechunk(x, (50, None)) is x and rechunk(x, (-1, 100)).name == y.name


@ccam_cluster(workers=4, config=PATIENT)
async def test_pieces_are_cut_again_if_their_last_copies_freeze(c, s, *workers):
    values = noise((24, 16))
    x = await rows_of(c, values)
    with Hold(workers, role("join")) as hold:
        future = c.compute(rechunk(x, (-1, -1)))
        async with frozen_with_last_copies(s, hold):
            assert_same_bits(await future, values)


@pytest.mark.parametrize("fault", ["freeze", "kill"])
@pytest.mark.parametrize("step", ["cut", "join"])
@ccam_cluster(workers=4, config=PATIENT)
async def test_a_fault_in_the_middle_causes_no_restart_and_no_repair(c, s, *workers, fault, step):
    values = noise((18, 48))
    x = await rows_of(c, values)
    victim, *_ = holders(s, x, workers)
    joins, y = started(workers, "join", "decode"), rechunk(x, COLUMNS)
    late = lambda key, mark: role(step)(key, mark) and len(joins) >= 8  # noqa: E731
    with contextlib.ExitStack() as faults:
        # If no join is placed on the victim, it is struck at its last cut.
        last = lambda key, mark: role("cut")(key, mark) and len(joins) >= 16  # noqa: E731
        hold = faults.enter_context(Hold([victim], lambda *task: late(*task) or last(*task)))
        faults.enter_context(Hold(workers, lambda key, mark: "rebuild" in str(key)))
        y = c.persist(y)
        await until(lambda: hold.held)
        faults.enter_context(frozen(victim))
        survivors = {key for w in workers if w is not victim for key in w.data if key[0] == y.name}
        done = len(joins)
        if fault == "kill":
            hold.free.set()
            await kill(s, victim)
        assert_same_bits(await c.compute(y), values)
        assert survivors and not survivors & {(y.name, *mark.block) for mark in joins[done:]}
        assert totals(s)["decoded_blocks"] > 0 and totals(s)["rebuilt_chunks"] == 0


@ccam_cluster(workers=4, config={"ccam.repair-delay": 0})
async def test_finished_chunks_are_made_again_and_the_input_is_repaired_afterwards(c, s, *workers):
    values = noise((18, 16))
    x = await rows_of(c, values)
    y = c.persist(rechunk(x, COLUMNS))
    await wait(y)
    await kill(s, next(w for w in holders(s, y, workers) if w in holders(s, x, workers)))
    assert_same_bits(await c.compute(y), values)
    assert_same_bits(await c.compute(x), values)


@ccam_cluster(workers=4, config=PATIENT)
async def test_a_result_outlives_its_input_and_can_be_persisted_and_rechunked(c, s, *workers):
    values = noise((18, 16))
    y = await dask_ccam.persist(rechunk(await rows_of(c, values), COLUMNS), redundancy=1)
    await kill(s, holders(s, y, workers)[0])
    assert_same_bits(await c.compute(rechunk(y, (5, 5))), values)
    assert_same_bits(await c.compute(y), values)


@ccam_cluster(workers=4, config=PATIENT)
async def test_the_input_may_be_dropped_at_once(c, s, *workers):
    values = noise((18, 16))
    x = await rows_of(c, values)
    victim = holders(s, x, workers)[0]
    with Hold([victim], role("cut")) as hold:
        future = c.compute(rechunk(x, COLUMNS))
        del x
        await until(lambda: hold.held)
        await kill(s, victim)
    assert_same_bits(await future, values)


@pytest.mark.parametrize("recomputable", [False, True])
@ccam_cluster(workers=4, config=PATIENT)
async def test_more_losses_than_the_redundancy(c, s, *workers, recomputable):
    values = noise((18, 16))
    x = (
        da.from_array(values, (3, -1)).map_blocks(np.copy)
        if recomputable
        else await scatter(c, values, (3, -1))
    )
    x = await dask_ccam.persist(x, redundancy=1)
    with Hold(workers, role("cut")) as hold:
        future = c.compute(rechunk(x, COLUMNS))
        await until(lambda: hold.held)
        await kill(s, *holders(s, x, workers)[:2])
    if recomputable:
        assert_same_bits(await future, values)
    else:
        assert isinstance(await future.exception(), DataLost)


@ccam_cluster(workers=4, config=PATIENT)
async def test_a_chunk_that_was_changed_in_place_never_gives_a_wrong_piece(c, s, *workers):
    x = await rows_of(c, np.ones((9, 4)))
    victim, other, *_ = holders(s, x, workers)
    next(other.data[key] for key in other.data if key[0] == x.name)[:] = 7
    await kill(s, victim)
    assert isinstance(await c.compute(rechunk(x, COLUMNS)).exception(), DataLost)
    assert totals(s)["refused_decodes"] > 0


@ccam_cluster(workers=4, config=PATIENT)
async def test_chunks_that_are_not_what_the_array_declares_are_rebuilt_whole(c, s, *workers):
    values = np.ma.masked_less(np.random.default_rng(0).random((18, 40)), 0.5)
    x = await scatter(c, values, (3, -1), kind=np.ma.copy)
    x = await dask_ccam.persist(da.Array(x.dask, x.name, x.chunks, float), redundancy=1)
    await kill(s, holders(s, x, workers)[0])
    found = await c.compute(rechunk(x, (-1, 20)))
    assert_same_bits(found.data, values.data)
    assert_same_bits(found.mask, values.mask)


@ccam_cluster(workers=3)
async def test_any_other_array_gets_dasks_own_with_a_warning(c, s, *workers, monkeypatch):
    lazy = da.arange(48, chunks=12).reshape(8, 6)
    coded = await dask_ccam.persist(lazy, redundancy=1)
    plain = c.persist(coded + 3)
    others = [
        ("dask_ccam.persist", lazy * 2),
        ("dask_ccam.persist", plain),
        ("dask_ccam.persist", coded + 1),
        ("dask_ccam.persist", coded[:4]),
        ("redundancy of at least 1", await dask_ccam.persist(coded + 2, redundancy=0)),
        ("plain NumPy", await dask_ccam.persist(coded.astype(object), redundancy=1)),
        ("plain NumPy", await dask_ccam.persist(coded.map_blocks(sparse.COO), redundancy=1)),
        ("plain NumPy", await dask_ccam.persist(da.ma.masked_less(coded, 5), redundancy=1)),
        ("unknown", await dask_ccam.persist(coded[coded[:, 0] > 9], redundancy=1)),
        ("12 pieces, and the limit is 11", coded),
    ]
    monkeypatch.setattr("dask_ccam._api.rechunk.MAX_PIECES", 11)
    for reason, x in others:
        with pytest.warns(UserWarning, match=f"Dask's own rechunk, because.*{reason}") as caught:
            assert rechunk(x, {1: 2}).name == x.rechunk({1: 2}).name
        assert [warning.filename for warning in caught] == [__file__]
    with dask.config.set({"ccam.enabled": False}):
        assert rechunk(coded, 3).name == coded.rechunk(3).name


@ccam_cluster(workers=3)
async def test_bad_input_is_refused_at_once(c, s, *workers):
    x = await rows_of(c, np.ones((6, 4)))
    for chunks in [((3, 2), 4), ((7, -1), 4), (2,), {2: 1}, "large", None]:
        with pytest.raises((ValueError, IndexError)):
            rechunk(x, chunks)
    with pytest.raises(TypeError, match="not ndarray"):
        rechunk(np.ones(3), 1)
    labelled = await dask_ccam.persist(xr.DataArray(x + 1), redundancy=1)
    with pytest.raises(TypeError, match=r"\.data"):
        rechunk(labelled, COLUMNS)
    assert await c.compute(rechunk(labelled.data, COLUMNS)[1:, ::3].sum()) == 20


@ccam_cluster(workers=3)
async def test_few_chunks_are_in_flight_and_a_cancelled_job_leaves_nothing(c, s, *workers):
    x = await rows_of(c, noise((9, 200)))
    with Hold(workers[:1], role("cut")), Hold(workers[1:], role("cut")) as hold:
        future = c.compute(rechunk(x, COLUMNS))
        await until(lambda: hold.held)
        assert 0 < len(list(plugin_of(s).races)) <= 12
        await future.cancel()
        await until(lambda: not list(plugin_of(s).races))
    assert_same_bits(await c.compute(rechunk(x, (-1, 100))), noise((9, 200)))


@ccam_cluster(workers=3)
async def test_chunks_can_be_forgotten_and_asked_for_again_while_they_await_their_turn(c, s, *workers):
    y = rechunk(await rows_of(c, np.ones((9, 4))), COLUMNS)
    is_held = lambda: (y.name, 0, 0) in s.tasks and s.tasks[y.name, 0, 0].state == "no-worker"  # noqa: E731
    with mock.patch.object(rechunking, "has_room", return_value=False):
        future = c.compute(y)
        await until(is_held)
        await future.cancel()
        await until(lambda: (y.name, 0, 0) not in s.tasks)
        future = c.compute(y + 0)
        await until(is_held)
    assert_same_bits(await future, np.ones((9, 4)))


@ccam_cluster(workers=3)
async def test_a_job_finishes_when_the_plugin_is_uninstalled(c, s, *workers):
    x = await rows_of(c, noise((9, 40)))
    with Hold(workers, role("cut")) as hold:
        future = c.compute(rechunk(x, COLUMNS))
        await until(lambda: hold.held)
        await dask_ccam.uninstall(c)
    assert_same_bits(await future, noise((9, 40)))


@pytest.mark.parametrize("errors", [1, 99])
@ccam_cluster(workers=3)
async def test_a_job_finishes_after_errors_in_the_plugin(c, s, *workers, errors, monkeypatch):
    x, count, has_room = await rows_of(c, noise((9, 40))), itertools.count(-3), rechunking.has_room
    monkeypatch.setattr(
        rechunking, "has_room", lambda *load: 1 / 0 if 0 <= next(count) < errors else has_room(*load)
    )
    assert_same_bits(await c.compute(rechunk(x, COLUMNS)), noise((9, 40)))
    assert {type(error) for error in plugin_of(s).boundary.errors} == {ZeroDivisionError}
    plugin_of(s).boundary.errors.clear()


@ccam_cluster(workers=3)
async def test_a_workers_error_reaches_the_user(c, s, *workers, monkeypatch):
    x = await rows_of(c, noise((9, 4)))
    monkeypatch.setattr("dask_ccam._rechunk.worker.concatenate_shaped", lambda *_: 1 / 0)
    assert isinstance(await c.compute(rechunk(x, COLUMNS)).exception(), ZeroDivisionError)


@ccam_cluster(workers=3)
async def test_a_chunk_whose_races_all_give_nothing_fails_in_the_end(c, s, *workers, monkeypatch):
    def lost(running):
        running.exhausted = True
        return True

    x = await rows_of(c, noise((9, 4)))
    monkeypatch.setattr(RunningRace, "review", lost)
    assert "in each of 8 attempts" in str(await c.compute(rechunk(x, (-1, -1))).exception())


@ccam_cluster(workers=3, config=PATIENT)
async def test_workers_may_retire_and_join_and_restrictions_hold(c, s, *workers):
    x = await rows_of(c, noise((18, 40)))
    async with start_worker(s, resources={"disk": 1}) as newcomer:
        with dask.annotate(resources={"disk": 1}):
            y = rechunk(x, COLUMNS)
        with Hold(workers[:1], role("cut")) as hold:
            y = c.persist(y, optimize_graph=False)
            await until(lambda: hold.held)
            await c.retire_workers([workers[0].address])
        await wait(y)
        assert all(future.key in newcomer.data for future in futures_of(y))
        assert_same_bits(await c.compute(y), noise((18, 40)))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["slow", "freeze", "kill"])
def test_real_processes(fault):
    values = noise((1200, 2400))
    with process_cluster(4, PATIENT) as client, contextlib.ExitStack() as faults:
        x = dask_ccam.persist(scatter(client, values, (100, -1)), redundancy=1)
        victim = next(iter(client.who_has(x).values()))[0]
        y = rechunk(x, (-1, 20)).persist()
        wait_until(lambda: any(future.done() for future in futures_of(y)))
        if effect := getattr(dask_ccam.testing, fault)(client, victim):
            faults.enter_context(effect)
        assert_same_bits(y.compute(), values)
        assert fault == "slow" or dask_ccam.report().to_dict()["decoded_blocks"] > 0
        x = y = None
