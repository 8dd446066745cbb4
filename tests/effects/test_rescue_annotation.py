"""`ccam_rescue=False` reaches the scheduler inside the task, whatever the optimisers do."""

import subprocess
import sys

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster
from distributed import wait
from real_graphs import array, bag, tasks_of

import dask_ccam
from dask_ccam._compat.annotations import kept_annotation
from dask_ccam._effects.identity import classify


def exempt(build, *args, rescue=False):
    kept_annotation.acquire()
    with dask.annotate(ccam_rescue=rescue):
        return build(*args)


def count_exempt(tasks):
    return sum(found.verdict == "effects" and found.declared for found in map(classify, tasks))


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda mark: mark(np.negative, array()) + 1, 4),
        (lambda mark: mark(lambda x: x[::-1], array()) + 1, 4),
        (lambda mark: (mark(np.negative, array()) + 1).sum(), 4),
        (lambda mark: dask.optimize(mark(np.negative, array()) + 1)[0], 4),
        (lambda mark: dask.delayed(np.sum)(mark(np.negative, array()) + 1), 4),
        (lambda mark: dask.delayed(np.sum)(list((mark(np.negative, array()) + 1).to_delayed().flat)), 4),
        (lambda mark: mark(array().map_blocks, dask_ccam.repeatable(abs)), 4),
        (lambda mark: mark(bag().map, abs).map(abs).sum(), 4),
        (lambda mark: dask.delayed(sum)(mark(bag().map, abs).map(abs).to_delayed(), []), 4),
    ],
)
def test_it_survives_fusion_and_changes_no_value(build, count):
    with dask.config.set(scheduler="sync"):
        annotated, plain = build(exempt), build(lambda step, *args: step(*args))
        assert count_exempt(tasks_of(annotated).values()) == count
        assert count_exempt(tasks_of(plain).values()) == 0
        np.testing.assert_equal(annotated.compute(), plain.compute())


def test_it_survives_the_fusion_of_delayed_calls():
    with dask.config.set({"optimization.fuse.delayed": True}):
        assert count_exempt(tasks_of(exempt(dask.delayed(abs), -1) + 1).values()) == 1


@pytest.mark.parametrize(("rescue", "count"), [(True, 0), (lambda key: key[1] > 0, 2)])
def test_only_the_tasks_that_say_false(rescue, count):
    assert count_exempt(tasks_of(exempt(np.negative, array(), rescue=rescue) + 1).values()) == count


def test_such_a_task_needs_no_dask_ccam():
    assert b"dask_ccam" not in cloudpickle.dumps(tasks_of(exempt(np.negative, array())))


def test_an_array_built_earlier_and_nothing_on_import():
    script = """
import dask, dask.array as da, dask.array.optimization as optimization
before = optimization.optimize_blockwise
from dask_ccam._compat.annotations import kept_annotation
from dask_ccam._effects.identity import classify
assert optimization.optimize_blockwise is before
with dask.annotate(ccam_rescue=False):
    x = -da.ones(2)
kept_annotation.acquire()
assert any(classify(task).declared for task in dask.optimize(x + 1)[0].dask.values())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@ccam_cluster(workers=1)
async def test_the_scheduler_sees_it(c, s, worker):
    x = da.ones((4, 4), chunks=2)
    future = c.compute(exempt(np.negative, dask_ccam.matmul(x, x)) + 1)
    await wait(future)
    assert count_exempt(ts.run_spec for ts in s.tasks.values()) == 4
    assert (await future == -3).all()
