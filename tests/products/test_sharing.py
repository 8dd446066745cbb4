"""Idle workers do the last rows of a late panel."""

import types
from unittest import mock

import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, totals, until
from distributed import get_worker, wait
from holding import Hold, frozen, role
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_ccam
from dask_ccam import _events
from dask_ccam import _tuning as tuning
from dask_ccam._kernels import STRIPS, blas, strips
from dask_ccam._kernels.strips import has_strips
from dask_ccam._products.scheduler.shares import Volunteer, shares
from dask_ccam._products.worker import multiply, multiply_strips
from dask_ccam._scheduler.tasks import mark_of
from virtual.threads import Event

FLOAT = np.dtype(float)


@pytest.fixture(autouse=True)
def small_panels(monkeypatch):
    monkeypatch.setattr(strips, "_MIN_ROWS", STRIPS)
    monkeypatch.setattr(strips, "_MIN_MULTIPLICATIONS", 1)


def panel(rows=21, dtype=FLOAT, transposed=(False, False), seed=0):
    """The arguments of a panel of three pairs, and its value."""
    rng = np.random.default_rng(seed)
    lefts = [rng.random((rows, depth)).astype(dtype) for depth in (5, 0, 7, 3)]
    rights = [rng.random((depth, 6)).astype(dtype) for depth in (5, 0, 7, 3)]
    stored = [[x.T.copy() for x in side] if t else side for side, t in zip((lefts, rights), transposed)]
    return (*stored, dtype, dtype, transposed), sum(a @ b for a, b in zip(lefts, rights))


def helped(arguments, events):
    """Multiply, calling `events[n](watch)` at checkpoint n. Also returns the rows of each BLAS call."""
    calls, rows = iter(range(10**6)), []

    def cancelled():
        if watch.listener:
            events.get(next(calls), lambda _: None)(watch)
        return False

    def gemm(out, *args, **kwargs):
        rows.append(len(out))
        blas.gemm(out, *args, **kwargs)

    token = _events.watch.set(watch := _events.Watch(cancelled))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strips, "blas", types.SimpleNamespace(**vars(blas) | {"gemm": gemm}))
        try:
            return multiply(*arguments), rows
        finally:
            _events.watch.reset(token)


def promise(parts):
    return lambda watch: watch.listener.told(("helper", parts))


def deliver(gift):
    def arrive(watch):
        watch.listener.told(("helper", ()))
        watch.listener.fetched({"helper": gift, "another result": None})

    return arrive


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    rows=st.integers(STRIPS, 40),
    dtype=st.sampled_from("fdFD"),
    transposed=st.tuples(st.booleans(), st.booleans()),
    events=st.dictionaries(
        st.integers(0, 14), st.tuples(st.booleans(), st.integers(0, 7), st.integers(1, 8))
    ),
)
def test_the_block_is_right_whenever_help_is_promised_or_comes(rows, dtype, transposed, events):
    arguments, expected = panel(rows, np.dtype(dtype), transposed)
    actions = {}
    for when, (arrives, start, count) in events.items():
        parts = range(start, min(STRIPS, start + count))
        actions[when] = deliver(multiply_strips(parts, *arguments)) if arrives else promise(parts)
    block, _ = helped(arguments, actions)
    assert block.dtype == expected.dtype
    np.testing.assert_allclose(block, expected, rtol=20 * np.finfo(dtype).eps)


def test_without_help_the_work_is_two_halves():
    assert helped(panel(rows=24)[0], {})[1] == [12] * 6


def test_delivered_rows_are_not_computed():
    arguments, _ = panel(rows=24)
    gift = multiply_strips(range(5, 8), *arguments)
    assert helped(arguments, {0: deliver(gift)})[1] == [12] * 3 + [3] * 3


def test_rows_made_from_other_inputs_are_turned_down():
    arguments, expected = panel()
    gift = multiply_strips(range(4, 8), *panel(seed=1)[0])
    np.testing.assert_allclose(helped(arguments, {0: deliver(gift)})[0], expected)


def test_only_plain_float_matrices_have_strips():
    x, y = np.ones((16, 16)), np.ones((16, 16))
    assert has_strips([(x, y)], FLOAT)
    assert not has_strips([(x.T, x)], FLOAT)
    assert not has_strips([(x, y)], np.dtype(int))
    assert not has_strips([(x[None], y)], FLOAT)
    assert not has_strips([(np.ma.array(x), y)], FLOAT)
    assert not has_strips([(x, y), (x[1:], y)], FLOAT)


@pytest.mark.parametrize(
    ("left", "volunteers", "expected"),
    [
        ([2.0] * 8, [Volunteer(0, 2)], [4]),
        ([2.0] * 8, [Volunteer(0, 1)], [5]),
        ([2.0] * 8, [Volunteer(0, 1), Volunteer(0, 2)], [4, 2]),
        ([2.0] * 8, [Volunteer(15, 1)], [0]),  # the inputs would come too late
        ([0.0] * 4 + [0.3] * 4, [Volunteer(0, 1)], [0]),  # nearly done
        ([2.0] * 8, [], []),
    ],
)
def test_shares_fit_the_speeds(left, volunteers, expected):
    assert shares(left, volunteers, panel_seconds=8) == expected


@pytest.fixture
def stall(monkeypatch):
    """Stop a panel in its first BLAS call, until it has a gift or `stall.over` is set."""
    state = types.SimpleNamespace(over=Event(), owner=None, rows=0)

    def gemm(out, *args, **kwargs):
        state.owner = get_worker()
        state.rows += len(out)
        while not (_events.watch.get().listener.gifts or state.over.wait(0.01)):
            pass
        state.over.set()
        blas.gemm(out, *args, **kwargs)

    monkeypatch.setattr(strips, "blas", types.SimpleNamespace(**vars(blas) | {"gemm": gemm}))
    monkeypatch.setattr(tuning, "FIRST_GUESS_FLOPS", 1e4)
    yield state
    state.over.set()


def one_block(redundancy="auto"):
    a, b = np.random.default_rng(0).random((2, 64, 64))
    return dask_ccam.matmul(da.from_array(a), da.from_array(b), redundancy=redundancy), a @ b


async def start(c, stall, workers, redundancy="auto"):
    """The stalled product, its value, and the workers that are idle."""
    product, expected = one_block(redundancy)
    product = c.persist(product)
    await until(lambda: stall.owner)
    return product, expected, [worker for worker in workers if worker is not stall.owner]


def bystander(idle):
    return next(worker for worker in idle if not worker.data)


@ccam_cluster(workers=4)
async def test_an_idle_worker_does_the_last_rows(c, s, *workers, stall):
    product, expected, idle = await start(c, stall, workers)
    with mock.patch.object(plugin_of(s).costs, "learn") as learn, frozen(bystander(idle)):
        await wait(product)
    marks = [mark_of(call.args[0]) for call in learn.mock_calls]
    assert "panel" not in [mark.role for mark in marks if mark]  # its time is not a usual one
    np.testing.assert_allclose(await c.compute(product), expected)
    assert stall.rows < 64
    assert any("gave" in event["message"] for event in totals(s)["events"])


@ccam_cluster(workers=4)
async def test_a_panel_does_not_wait_for_its_helpers(c, s, *workers, stall):
    product, expected, idle = await start(c, stall, workers)
    with Hold(idle, role("help")) as hold, frozen(bystander(idle)):
        await until(lambda: hold.held)
        stall.over.set()
        await wait(product)
    np.testing.assert_allclose(await c.compute(product), expected)
    assert stall.rows == 64


@ccam_cluster(workers=4)
async def test_cancelling_a_panel_ends_its_helpers(c, s, *workers, stall):
    product, _, idle = await start(c, stall, workers)
    with Hold(idle, role("help")) as hold, frozen(bystander(idle)):
        await until(lambda: hold.held)
        await c.cancel(product)
        await until(lambda: not s.tasks)
        stall.over.set()


@ccam_cluster(workers=4)
async def test_no_help_changes_a_bit_under_redundancy_0(c, s, *workers, stall):
    product, _, idle = await start(c, stall, workers, redundancy=0)
    plugin = plugin_of(s)
    with frozen(bystander(idle)):
        await until(lambda: plugin.adapter.sidelined and plugin.agents.states[stall.owner.address].statuses)
        for extension in plugin.extensions * 2:
            extension.tick()
        assert not [key for key in s.tasks if "help" in str(key)]
        stall.over.set()
        await wait(product)
    assert stall.rows == 64
