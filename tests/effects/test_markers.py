"""A marker changes nothing about a function but its verdict, wherever the function is sent."""

import asyncio
import functools
import inspect
import pickle
import sys

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import toolz
from dask._task_spec import Task
from dask.tokenize import tokenize
from dask.utils import funcname

from dask_ccam import once, repeatable
from dask_ccam._effects.identity import classify


@once
def double(x, block_id=None):
    """Twice x."""
    return 2 * x


class Doubler:
    def __call__(self, x):
        return 2 * x

    def plain(self, x):
        return 2 * x

    @once
    def method(self, x):
        return 2 * x

    @classmethod
    @once
    def of_class(cls, x):
        return 2 * x

    @once
    @staticmethod
    def static(x):
        return 2 * x


async def double_later(x):
    return 2 * x


def is_once(func):
    found = classify(Task("key", func, 1))
    return found.verdict == "effects" and found.declared


@pytest.mark.parametrize(
    "func",
    [
        double,
        once(lambda x: 2 * x),
        once(functools.partial(np.multiply, 2)),
        once((2).__mul__),
        once(Doubler()),
        once(Doubler().plain),
        Doubler().method,
        Doubler.of_class,
        Doubler().static,
        functools.partial(once(np.multiply), 2),
        toolz.curry(once(lambda a, b: a * b))(2),
    ],
    ids=lambda func: type(func).__name__,
)
def test_a_marked_function_works_and_travels(func):
    for each in (func, cloudpickle.loads(cloudpickle.dumps(func))):
        assert each(21) == 42 and is_once(each)


def test_the_standard_pickle_takes_it():
    assert pickle.loads(pickle.dumps(double)) is double
    for func in (np.savetxt, abs, np.add):
        copy = pickle.loads(pickle.dumps(once(func)))
        assert is_once(copy) and copy.__wrapped__ is func


def test_a_module_that_is_pickled_by_value():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    try:
        copy = cloudpickle.loads(cloudpickle.dumps(double))
    finally:
        cloudpickle.unregister_pickle_by_value(sys.modules[__name__])
    assert copy is not double and copy(1) == 2 and is_once(copy)


def test_a_scripts_recursive_function():
    scope = {"__name__": "__main__", "once": once}
    exec("@once\ndef total(n): return n and n + total(n - 1)", scope)
    assert cloudpickle.loads(cloudpickle.dumps(scope["total"]))(4) == 10


@pytest.mark.parametrize("func", [double_later, functools.partial(double_later), repeatable(double_later)])
def test_a_coroutine_function_stays_one(func):
    marked = cloudpickle.loads(cloudpickle.dumps(once(func)))
    assert Task("key", marked, 1).is_coro and is_once(marked)
    assert asyncio.run(marked(21)) == 42
    assert not Task("key", double, 1).is_coro


def test_the_function_is_not_changed():
    def plain(x):
        return x

    once(plain)
    assert vars(plain) == {} and not is_once(plain)


def test_name_and_signature_are_kept():
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert list(inspect.signature(double).parameters) == ["x", "block_id"]
    assert funcname(once(functools.partial(np.add, 1))) == "add"
    where = once(lambda x, block_id, block_info: x * block_id[0] + block_info[0]["num-chunks"][0])
    assert da.ones(2, chunks=1).map_blocks(where, dtype=float).compute().tolist() == [2, 3]


def test_tokens_are_deterministic_and_tell_markers_apart():
    def tokens():
        funcs = np.savetxt, once(np.savetxt), repeatable(np.savetxt), once(lambda: 1), double
        return [tokenize(func, ensure_deterministic=True) for func in funcs]

    assert tokens() == tokens() and len(set(tokens())) == 5


@pytest.mark.parametrize("marker", [once, repeatable])
def test_what_is_no_function_is_refused(marker):
    with pytest.raises(TypeError, match="takes a function, not str"):
        marker("export")
    with pytest.raises(TypeError, match="Mark the function first"):
        marker(dask.delayed(abs))
