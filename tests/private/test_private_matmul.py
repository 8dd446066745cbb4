"""`private_matmul` on clusters: what is sent where, and what failures do."""

import asyncio
import contextlib
import gc
import logging
from collections import defaultdict

import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, process_cluster, start_worker, until, wait_until
from distributed.comm import tcp

import dask_ccam
from dask_ccam import DataLost, private_matmul
from dask_ccam._kernels.modular import ModularProduct, Residues
from dask_ccam._private import plan, worker
from dask_ccam.testing import freeze, kill, lose_blocks

A, B = np.random.default_rng(0).integers(-(2**62), 2**62, (2, 24, 24))


@pytest.fixture
def received(monkeypatch):
    """Every message that is read in this process, with its bytes, by the address that it came to."""
    log, read, write = defaultdict(list), tcp.TCP.read, tcp.to_frames

    async def reading(comm, *args, **kwargs):
        message = await read(comm, *args, **kwargs)
        log[comm.local_address].append(dict(message) if isinstance(message, dict) else message)
        return message

    async def writing(*args, **kwargs):
        frames = await write(*args, **kwargs)
        log["bytes"].append(b"".join(frames))
        return frames

    monkeypatch.setattr(tcp.TCP, "read", reading)
    monkeypatch.setattr(tcp, "to_frames", writing)
    return log


def steps_in(messages):
    return [message for message in messages if isinstance(message, dict) and "left" in message]


def products_in_progress():
    gc.collect()
    return sum(type(thing) is ModularProduct for thing in gc.get_objects())


@contextlib.contextmanager
def misbehaving(monkeypatch, workers, action):
    """These workers do `await action(comm)` in place of replying to a step."""
    write, addresses = tcp.TCP.write, {w.address for w in workers}

    async def writing(comm, message, *args, **kwargs):
        if comm.local_address in addresses and isinstance(message, dict) and "answer" in message:
            await action(comm, message)
        return await write(comm, message, *args, **kwargs)

    with monkeypatch.context() as patches:
        patches.setattr(tcp.TCP, "write", writing)
        yield


@ccam_cluster(workers=5, real=True)
async def test_each_worker_gets_one_share_and_nobody_plain_data(c, s, *workers, received, caplog):
    secret = 0x1234_5678_9ABC_DEF1
    a = np.full((24, 24), secret)
    lazy = da.from_array(a, chunks=8) + 0
    with caplog.at_level(logging.DEBUG, logger="distributed"):
        result = await private_matmul(lazy, list(lazy), redundancy=0)
    assert (result == a @ a).all()

    assert not steps_in(received[s.address]) and not s.transition_log
    assert not any(w.state.log or w.data for w in workers)
    held = [steps for w in workers if (steps := steps_in(received[w.address]))]
    assert len(held) == 3
    for steps in held:
        assert [step["prime"] for step in steps] == sorted({step["prime"] for step in steps}, reverse=True)
        for step in steps:
            assert step.keys() == {"prime", "last", "left", "right"}
            left, right = (Residues(*step[side]).integers() for side in ("left", "right"))
            assert left.shape == right.shape == a.shape
            assert len(np.unique([left, right])) > 1100, "equal entries look unrelated"
    assert len({steps[0]["left"][0].tobytes() for steps in held}) == 3
    traffic = b"".join(received["bytes"])
    assert a[0, :1].tobytes() not in traffic and result[0, :1].tobytes() not in traffic
    assert str(secret) not in caplog.text and "'left'" not in caplog.text


@ccam_cluster(workers=3, install=False, real=True)
async def test_masks_are_fresh_and_the_traffic_depends_on_shapes_alone(c, s, *workers, received):
    np.random.seed(0)
    for scale in (0.0, 0.0, 1e200):
        result = await private_matmul(np.full((4, 5), scale), np.ones((5, 3)))
        np.testing.assert_allclose(result, np.full((4, 3), 5 * scale), rtol=1e-14)
    steps = steps_in(received[workers[0].address])
    outline = [(step["prime"], step["last"], step["left"][0].shape) for step in steps]
    assert outline == outline[:5] * 3
    assert len({step["left"][0].tobytes() for step in steps}) == 15
    assert "ccam" not in s.plugins


@ccam_cluster(workers=0, install=False, real=True)
async def test_a_host_gets_one_share(c, s, *, received):
    async with contextlib.AsyncExitStack() as stack:
        hosts = [f"127.0.0.{i}" for i in (1, 1, 2, 2, 3, 3)]
        workers = [await stack.enter_async_context(start_worker(s, host=host)) for host in hosts]
        with pytest.raises(ValueError, match="at least 4 hosts"):
            await private_matmul(A, B, redundancy=1)
        assert (await private_matmul(A, B) == A @ B).all()
        assert [w.ip for w in workers if steps_in(received[w.address])] == hosts[::2]


@ccam_cluster(workers=9, install=False)
async def test_blocks_in_several_steps(c, s, *workers, monkeypatch):
    monkeypatch.setattr(plan, "_STEP_RESIDUES", 1)
    monkeypatch.setattr(plan, "duration", lambda code, *_: -code.rows * code.columns)
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(31, 800)), rng.normal(size=(800, 45))
    for colluding in (1, 2):
        np.testing.assert_allclose(await private_matmul(a, b, colluding=colluding), a @ b, atol=1e-12)


@ccam_cluster(workers=4, install=False)
async def test_bad_input_is_refused_before_anything_is_sent(c, s, *workers, received):
    ones = np.ones((3, 3))
    persisted = c.persist(da.ones((3, 3)))
    refusals = [
        (ValueError, "b holds NaN", (ones, ones * np.nan), {}),
        (ValueError, "a holds NaN or infinity", (da.from_array(ones * np.inf), ones), {}),
        (
            ValueError,
            "at least 6 workers; the cluster has 4",
            (ones, ones),
            {"colluding": 2, "redundancy": 1},
        ),
        (ValueError, "at least 5 workers", (ones, ones), {"redundancy": 2}),
        (ValueError, "colluding must be", (ones, ones), {"colluding": 0}),
        (ValueError, "colluding must be", (ones, ones), {"colluding": 1.5}),
        (ValueError, "redundancy must be", (ones, ones), {"redundancy": -1}),
        (ValueError, "inner lengths differ", (ones, ones[:2]), {}),
        (ValueError, "a vector or a matrix", (ones[None], ones), {}),
        (ValueError, "on the cluster already", (persisted + 1, ones), {}),
        (ValueError, "b is on the cluster already", (ones, list(persisted)), {}),
        (TypeError, "dense", (np.ma.array(ones), ones), {}),
        (TypeError, "bools, integers or floats", (ones.astype(object), ones), {}),
    ]
    for kind, message, operands, options in refusals:
        with pytest.raises(kind, match=message):
            await private_matmul(*operands, **options)
    for a, b in [(ones[:0], ones), (ones[:, :0], ones[:0]), (ones * 1j, ones[:, :0])]:
        np.testing.assert_array_equal(await private_matmul(a, b), a @ b, strict=True)
    assert not any(steps_in(received[w.address]) for w in workers)


@ccam_cluster(workers=3)
async def test_an_encoded_array_is_refused(c, s, *workers):
    encoded = await dask_ccam.encode(np.ones((4, 4)), redundancy=1)
    with pytest.raises(ValueError, match="a is on the cluster already"):
        await private_matmul(encoded, np.ones(4))


def test_it_needs_a_client():
    with pytest.raises(ValueError, match=r"needs an open distributed\.Client"):
        private_matmul(A, B)


@ccam_cluster(workers=4, install=False, real=True)
async def test_a_wrong_answer_raises(c, s, *workers, monkeypatch):
    async def corrupt(comm, message):
        message["answer"][0].data[0, 0] ^= 1

    async def let_all_answer(self):
        await asyncio.wait(self._conversations.values())
        return self._complete[:3]

    monkeypatch.setattr("dask_ccam._private.client.Exchange._enough_answers", let_all_answer)
    assert (await private_matmul(A, B, redundancy=1) == A @ B).all()
    with misbehaving(monkeypatch, workers[:1], corrupt), pytest.raises(ArithmeticError, match="do not match"):
        await private_matmul(A, B, redundancy=1)


@ccam_cluster(workers=5, install=False, real=True)
async def test_losses_within_and_beyond_the_redundancy(c, s, *workers, monkeypatch):
    async def hang_up(comm, message):
        comm.abort()

    thaw = asyncio.Event()
    with misbehaving(monkeypatch, workers[:2], lambda *_: thaw.wait()):
        assert (await private_matmul(A, B, redundancy=2) == A @ B).all()
        thaw.set()
    with misbehaving(monkeypatch, workers[:2], hang_up):
        assert (await private_matmul(A, B, redundancy=2) == A @ B).all()
    with misbehaving(monkeypatch, workers[:3], hang_up), pytest.raises(DataLost, match=workers[0].address):
        await private_matmul(A, B, redundancy=2)
    with lose_blocks([0, 2]):
        assert (await private_matmul(A, B, redundancy=2) == A @ B).all()
        with pytest.raises(DataLost):
            await private_matmul(A, B, redundancy=1)
    monkeypatch.setattr(worker, "ModularProduct", lambda *_: 1 / 0)
    with pytest.raises(DataLost, match="ZeroDivisionError"):
        await private_matmul(A, B)


@ccam_cluster(workers=3, install=False, real=True)
async def test_a_share_does_not_move_when_its_worker_retires(c, s, *workers, monkeypatch, received):
    stuck, thaw = asyncio.Event(), asyncio.Event()

    async def stall(comm, message):
        stuck.set()
        await thaw.wait()

    with misbehaving(monkeypatch, workers[:1], stall):
        call = asyncio.ensure_future(private_matmul(A, B))
        await stuck.wait()
        async with start_worker(s) as newcomer:
            await c.retire_workers([workers[0].address], close_workers=False, remove=True)
            with pytest.raises(DataLost, match=workers[0].address):
                await call
            assert not steps_in(received[newcomer.address])
        thaw.set()


@ccam_cluster(workers=3, install=False, real=True)
async def test_a_cancelled_call_leaves_nothing(c, s, *workers, monkeypatch):
    monkeypatch.setattr(plan, "_STEP_RESIDUES", 1)
    stuck, thaw = asyncio.Event(), asyncio.Event()

    async def stall(comm, message):
        stuck.set()
        await thaw.wait()

    with misbehaving(monkeypatch, workers, stall):
        call = asyncio.ensure_future(private_matmul(np.ones((2, 2000)), np.ones((2000, 2))))
        await stuck.wait()
        assert products_in_progress()
        call.cancel()
        thaw.set()
        await until(lambda: not products_in_progress())


def open_channels(dask_worker):
    return sum(str(op).startswith("ccam_multiply") for op in dask_worker._comms.values())


@pytest.mark.slow
def test_frozen_and_killed_processes_hold_up_nothing(monkeypatch):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (2, 10**6 * 2, 2), np.int16)  # more than the sockets' buffers hold
    expected, write = a.T @ b, tcp.TCP.write
    with process_cluster(4) as client, contextlib.ExitStack() as faults:
        victim = min(client.nthreads())
        with freeze(client, victim):
            assert (dask_ccam.private_matmul(a.T, b, redundancy=1) == expected).all()

        def strike_at_the_first_step(fault):
            pending = [fault]

            async def writing(comm, message, *args, **kwargs):
                if pending and comm.peer_address == victim and steps_in([message]):
                    await asyncio.to_thread(pending.pop())
                return await write(comm, message, *args, **kwargs)

            monkeypatch.setattr(tcp.TCP, "write", writing)
            assert (dask_ccam.private_matmul(a.T, b, redundancy=1) == expected).all()
            assert not pending

        strike_at_the_first_step(lambda: faults.enter_context(freeze(client, victim)))
        faults.close()
        wait_until(lambda: not any(client.run(open_channels).values()))
        strike_at_the_first_step(lambda: kill(client, victim))
        wait_until(lambda: victim not in client.nthreads() and len(client.nthreads()) == 4)
