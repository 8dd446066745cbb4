"""`enable` and `protect` in blocks that overlap, repeat or nest."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import pytest

import dask_ccam
from dask_ccam import disable, enable, protect
from dask_ccam._protect.client import graph_label

OFF, REWRITING, PROTECTING = (False, False), (True, False), (True, True)
both = pytest.mark.parametrize(("scope", "on"), [(enable, REWRITING), (protect, PROTECTING)])


@pytest.fixture(autouse=True)
def rewrite_small_products():
    with dask.config.set({"ccam.redundancy": 1}):
        yield
    disable()


def state():
    x = da.ones((4, 4), chunks=2)
    return (x @ x).name.startswith("ccam-"), graph_label() is not None


@contextlib.contextmanager
def thread():
    """A function that makes a call on one other thread."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda func, *args: pool.submit(func, *args).result()


@both
@pytest.mark.parametrize("shared", [False, True])
def test_overlapping_threads_each_keep_it_and_the_last_ends_it(scope, on, shared):
    with thread() as first, thread() as second:
        a = first(scope)
        first(a.__enter__)
        b = a if shared else second(scope)
        second(b.__enter__)
        first(a.__exit__)
        assert second(state) == on
        second(b.__exit__)
    assert state() == OFF
    assert dask.config.get("array_plugins", None) is None


def test_a_block_that_only_rewrites_neither_ends_nor_prolongs_protection():
    with thread() as other:
        with protect():
            other((rewriting := other(enable)).__enter__)
        assert state() == REWRITING
        with protect():
            other(rewriting.__exit__)
            assert state() == PROTECTING
    assert state() == OFF


@both
def test_overlapping_asyncio_tasks(scope, on):
    async def job(entered, leave):
        with scope():
            entered.set()
            await leave.wait()
            return state()

    async def main():
        first, second, last = asyncio.Event(), asyncio.Event(), asyncio.Event()
        jobs = [asyncio.create_task(job(first, second)), asyncio.create_task(job(second, last))]
        await jobs[0]
        last.set()
        return await asyncio.gather(*jobs)

    assert asyncio.run(main()) == [on, on]
    assert state() == OFF


@both
def test_many_threads_at_once(scope, on):
    start = threading.Barrier(4)

    def job(_):
        start.wait()
        seen = set()
        for _ in range(10):
            with scope():
                seen.add(state())
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(job, range(4))) == [{on}] * 4
    assert state() == OFF


@both
def test_one_object_can_be_entered_again_and_inside_itself(scope, on):
    reused = scope()
    for _ in range(2):
        with reused:
            with reused:
                assert state() == on
            assert state() == on
        assert state() == OFF


@both
def test_a_bare_call_outlasts_later_blocks(scope, on):
    scope()
    with scope():
        pass
    assert state() == on
    with thread() as other:
        other(disable)
    assert state() == OFF


@both
def test_a_bare_call_outlasts_the_block_of_another_thread(scope, on):
    with thread() as other, scope():
        other(scope)
    assert state() == on


@both
def test_a_block_undoes_what_was_called_inside_it(scope, on):
    with scope():
        scope()
    assert state() == OFF
    scope()
    with scope():
        disable()
        assert state() == OFF
    assert state() == on


@both
def test_disable_leaves_the_block_of_another_thread_in_force(scope, on):
    with thread() as other, scope():
        other(scope)
        other(disable)
        assert state() == on
    assert state() == OFF


def test_each_entry_asks_for_digests_once(monkeypatch):
    asked = []
    monkeypatch.setattr("dask_ccam._api.protect.take_digests", lambda: asked.append(True))
    reused = protect()
    for entries in (1, 2):
        with reused:
            assert len(asked) == entries


def test_an_interrupted_start_leaves_nothing_on(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr("dask_ccam._api.protect.ensure_installed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        dask_ccam.protect()
    assert state() == OFF
