"""A task is known by the functions that it calls, wherever they hide and whatever they are called."""

import functools
import gc
import operator
import weakref

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.io
import toolz
from dask._task_spec import DataNode, List, Task, TaskRef
from dask.utils import M, apply
from joblib._dask import Batch
from joblib._utils import _TracebackCapturingWrapper
from real_graphs import CALLS, PURE, SHUFFLES, WRITES, array, frame, tasks_of

import dask_ccam
from dask_ccam._effects import identity
from dask_ccam._effects.identity import classify
from dask_ccam._effects.markers import once, repeatable, restartable

pytestmark = pytest.mark.filterwarnings("ignore")
X = TaskRef("x")


def identities(collection, optimize=True):
    return [classify(task) for task in tasks_of(collection, optimize).values()]


def call(func, /, *args, **kwargs):
    return classify(cloudpickle.loads(cloudpickle.dumps(Task("key", func, *args, **kwargs))))


def load_store_sales(x, save=False):
    return x


class Model:
    def __init__(self, save=False):
        self.save = save

    def __call__(self, x):
        return x

    def predict(self, x):
        return x


class Pipeline:
    __slots__ = ("steps",)

    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, x):
        return toolz.pipe(x, *self.steps)


class Source:
    shape, dtype, ndim = (4,), np.dtype(float), 1

    def __getitem__(self, index):
        return np.ones(4)[index]


@pytest.mark.parametrize("name", PURE)
def test_reading_and_arithmetic_are_pure(tmp_path, name):
    collection = PURE[name](tmp_path)
    for optimize in (False, True):
        assert set(identities(collection, optimize)) == {identity.PURE}


START_OVER = {
    "store", "store and load", "to_zarr", "xarray to_zarr", "to_netcdf", "np.save", "to_csv", "to_json",
    "to_parquet", "to_orc", "to_textfiles",
}  # fmt: skip


@pytest.mark.parametrize("name", WRITES)
def test_every_write_is_found(tmp_path, name):
    collection = WRITES[name](tmp_path)
    for optimize in (False, True):
        verdicts = [each.verdict for each in identities(collection, optimize)]
        assert verdicts.count("effects") + verdicts.count("restartable") >= 4
        assert verdicts.count("effects") == 0 if name in START_OVER else verdicts.count("effects") >= 3
        assert "unknown" not in verdicts
        assert name not in START_OVER or not any(each.unknown for each in identities(collection, optimize))


def test_a_file_that_is_appended_to_cannot_start_over(tmp_path):
    parts = frame().to_csv([f"{tmp_path}/{i}.csv" for i in range(4)], mode="a", compute=False)
    assert [each.verdict for each in identities(dask.delayed(parts))].count("effects") == 4


def test_a_users_code_in_a_write_is_named():
    for collection, name in (
        (da.store(array().map_blocks(load_store_sales), np.empty((4, 4)), compute=False), "load_store_sales"),
        (da.store(array(), Source(), compute=False), "Source"),
    ):
        assert [each.unknown for each in identities(collection) if each.verdict == "restartable"] == [
            name
        ] * 4


@pytest.mark.parametrize("name", SHUFFLES)
def test_all_parts_of_a_shuffle_are_found(name):
    found = identities(SHUFFLES[name](None))
    assert {each.verdict for each in found} <= {"shuffle", "pure"}
    assert sum(each.shuffles for each in found) >= 8


def test_a_write_fused_with_a_shuffle_is_both():
    stored = da.store(SHUFFLES["rechunk"](None), np.empty((4, 4)), compute=False)
    assert [each.shuffles for each in identities(stored) if each.verdict == "restartable"] == [True] * 4


@pytest.mark.parametrize("name", CALLS)
def test_a_users_function_is_found_in_every_collection(name):
    def notable(func):
        found = identities(CALLS[name](func))
        return {(each.verdict, each.name, each.declared) for each in found if each != identity.PURE}

    assert notable(load_store_sales) == {("unknown", "load_store_sales", False)}
    assert notable(once(load_store_sales)) == {("effects", "load_store_sales", True)}
    assert notable(restartable(load_store_sales)) == {("restartable", "load_store_sales", True)}
    assert notable(repeatable(load_store_sales)) == {("pure", "load_store_sales", True)}


def logged(func):
    @functools.wraps(func)
    def wrapper(*args):
        return func(*args)

    return wrapper


WRAPPERS = [
    lambda f: Task("key", f, X),
    lambda f: Task("key", functools.partial(f, 1), X),
    lambda f: Task("key", toolz.compose(abs, f, abs), X),
    lambda f: Task("key", toolz.curry(f), X),
    lambda f: Task("key", functools.cache(f), X),
    lambda f: Task("key", np.vectorize(f), X),
    lambda f: Task("key", np.frompyfunc(f, 1, 1), X),
    lambda f: Task("key", apply, f, [1]),
    lambda f: Task("key", sum, List(Task(None, f, X), X)),
    lambda f: Task("key", M.pipe, X, func={"a": [*range(500), f, *range(500)]}),
    lambda f: Task.fuse(Task("x", f, 1), Task("key", abs, X)),
    lambda f: Task("key", _TracebackCapturingWrapper(Batch([(abs, [1], {})])), tasks=[(f, [1], {})] * 100),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_wrappers_are_seen_through(wrap):
    def verdict(func):
        task = wrap(func)
        task.key = ("chunk", 0)
        return classify(task).verdict

    funcs = np.sum, np.savetxt, load_store_sales, once(np.sum), repeatable(np.savetxt)
    assert list(map(verdict, funcs)) == ["pure", "effects", "unknown", "effects", "pure"]


def test_a_users_wrapper_is_not_the_function_whose_name_it_takes():
    assert call(logged(np.sum), X).verdict == "unknown"
    assert call(logged(repeatable(np.sum)), X).verdict == "unknown"
    assert call(logged(np.save), X).verdict == "effects"
    assert call(logged(once(np.sum)), X).declared


publish = once(load_store_sales)


def test_calling_a_function_marked_once_is_an_effect():
    assert call(lambda xs: [publish(x) for x in xs], X).verdict == "effects"


def test_the_outermost_marker_wins():
    assert call(repeatable(once(np.save)), X).verdict == "pure"
    assert call(once(repeatable(abs)), X).verdict == "effects"
    assert call(repeatable(functools.partial(map, load_store_sales)), X).declared
    assert call(repeatable(load_store_sales), Source()).verdict == "pure"
    assert call(repeatable(map), load_store_sales, X).verdict == "unknown"


@pytest.mark.parametrize(
    "func",
    [
        np.ndarray.tofile,
        np.ones(2).tofile,
        pd.DataFrame().to_csv,
        scipy.io.savemat,
        operator.setitem,
        operator.imatmul,
        operator.methodcaller("to_csv", "f", index=False),
        M.to_parquet,
        dask.dataframe.io.sql._to_sql_chunk,
    ],
)
def test_writers(func):
    assert call(func, X).verdict == "effects"


@pytest.mark.parametrize(
    "func",
    [
        Model,
        Model(),
        Model().predict,
        operator.methodcaller("sum"),
        M.sum,
        M.upload,
        [].append,
        open,
        eval,
        np.random.rand,
    ],
)
def test_what_only_calls_a_users_code_is_unknown(func):
    assert call(func, X).verdict == "unknown"


def test_a_users_object_or_computed_function_is_unknown():
    for collection in (
        dask.delayed(Model()).predict(1),
        dask.delayed(Model)()(1),
        dask.delayed(Model)().predict.__call__(1),
        da.from_array(Source(), chunks=2, inline_array=True),
    ):
        *_, last = tasks_of(collection).values()
        assert classify(tasks_of(collection).get(getattr(collection, "key", None), last)).verdict == "unknown"


def test_a_users_object_is_known_by_the_functions_that_it_holds():
    assert call(Pipeline(abs, np.save), X).verdict == "effects"


@pytest.mark.parametrize("scope", [{}, {"__name__": "__main__"}])
def test_a_class_from_a_script_is_a_users(scope):
    exec("class Job:\n    def __call__(self): pass\nclass Rows: pass", scope)
    assert classify(Task("key", scope["Job"])).verdict == "unknown"
    assert classify(Task("key", scope["Job"]())).verdict == "unknown"
    assert classify(Task("key", operator.getitem, scope["Rows"](), 0)).verdict == "unknown"


def test_functions_that_refer_to_each_other():
    def save(x, write=np.save):
        return step(x)

    def step(x):
        return save(x)

    assert [classify(Task("key", func, X)).verdict for func in (save, step)] == ["effects"] * 2


def test_our_own_tasks_are_pure():
    x = da.ones((8, 8), chunks=2)
    for product in (dask_ccam.matmul(x, x + 1, redundancy=1), dask_ccam.matmul(x.T, x)):
        assert set(identities(product)) == {identity.PURE}


def test_trouble_means_unknown():
    class Hostile:
        def __call__(self):
            pass

        def __getattribute__(self, name):
            raise RuntimeError(name)

    cycle = []
    cycle.append(cycle)
    hostile = Task("key", abs)
    hostile.func = Hostile()
    for spec in (hostile, Task("key", len, cycle), Task("key", len, [abs] * 10**5), None):
        assert classify(spec).verdict == "unknown"


def test_large_data_is_unknown_unless_it_is_flat():
    records = [{"a": 1, "b": [2.0, None]}] * 10**6
    assert classify(Task("key", len, records)).verdict == "unknown"
    assert classify(Task("key", sum, [*range(10**5), Source(), *range(10**5)])).verdict == "unknown"
    assert (
        classify(Task("key", len, [*range(10**6)])) == classify(DataNode("key", [np.save])) == identity.PURE
    )


def test_a_function_that_refers_to_itself():
    def factorial(n):
        return n * factorial(n - 1)

    assert call(factorial, 3).verdict == "unknown"


def closing_over(value):
    return lambda x: x + value


def test_no_function_is_kept_alive():
    gc.collect()
    before = len(identity._known)
    funcs = [closing_over(np.ones(1)) for _ in range(50)]
    found = [classify(Task("key", func, X)) for func in funcs]
    alive = weakref.WeakSet(funcs)
    del funcs
    assert not alive and len(set(found)) == 1
    assert len(identity._known) == before
