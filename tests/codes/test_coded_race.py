import pickle
import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
from coded_groups import Rig, assert_within_bound
from dask.sizeof import sizeof
from dask.utils import key_split

from dask_ccam import _events
from dask_ccam._codes import CODE_NAMES, InaccurateDecode
from dask_ccam._products.coding import group as coded_group
from dask_ccam._products.coding.static import static_tasks


def operands(height, inner, width, dtype=np.float64, stacks=((), ())):
    rng = np.random.default_rng(0)
    shapes = (*stacks[0], height, inner), (*stacks[1], inner, width)
    kind = np.dtype(dtype).kind
    if kind in "iu":
        return [rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, s, dtype, True) for s in shapes]
    if kind == "b":
        return [rng.random(s) < 0.3 for s in shapes]
    return [
        (rng.normal(size=s) + (1j * rng.normal(size=s) if kind == "c" else 0)).astype(dtype) for s in shapes
    ]


def assert_decodes(rig, a, b, lost):
    for target, (rows, columns) in enumerate(rig.places):
        decoded, plain = rig.decode(target, lost), rig.plain(target)
        assert (decoded.shape, decoded.dtype) == (plain.shape, plain.dtype)
        if rig.dtype.kind in "biu":
            np.testing.assert_array_equal(decoded, plain)
        elif rig.dtype == np.float16:
            np.testing.assert_allclose(decoded, plain, rtol=2**-10, atol=1e-4)
        else:
            assert_within_bound(decoded, a[..., rows, :].astype(rig.dtype), b[..., columns].astype(rig.dtype))


@pytest.mark.parametrize("code", CODE_NAMES)
@pytest.mark.parametrize("inner", [[30], [7, 0, 5, 6, 4, 8]])
def test_any_two_blocks_may_be_lost(code, inner):
    widths = [9] if code == "mds" else [5, 4]
    a, b = operands(13, 30, 9)
    rig = Rig(a, b, [6, 7], widths, inner, code=code)
    for lost in combinations(range(len(rig.race.blocks)), 2):
        assert_decodes(rig, a, b, lost)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8", "g", "c8", "c16"])
@pytest.mark.parametrize(
    ("heights", "widths"),
    [([5], [4]), ([5], [3, 1, 4]), ([2, 5, 1], [4]), ([3, 0, 5], [0, 4, 2]), ([0, 0], [2, 2])],
)
def test_types_and_shapes(dtype, heights, widths):
    a, b = operands(sum(heights), 20, sum(widths), np.dtype(dtype))
    for inner in ([20], [9, 11]):
        rig = Rig(a, b, heights, widths, inner)
        for lost in ({0, 1}, {rig.race.k - 1, rig.race.k}):
            assert_decodes(rig, a, b, lost)


@pytest.mark.parametrize("dtype", ["?", "i8", "f8"])
def test_an_empty_inner_axis(dtype):
    a, b = operands(4, 0, 4, np.dtype(dtype))
    assert_decodes(Rig(a, b, [2, 2], [2, 2]), a, b, {0, 3})


@pytest.mark.parametrize("dtype", ["?", "i2", "f4"])
@pytest.mark.parametrize("stacks", [((3,), ()), ((2, 1), (3,)), ((), (1, 2)), ((0,), ())])
def test_stacks_broadcast(dtype, stacks):
    a, b = operands(7, 12, 6, np.dtype(dtype), stacks)
    assert_decodes(Rig(a, b, [3, 4], [4, 2], [5, 7]), a, b, {1, 2})


@pytest.mark.parametrize(
    ("source", "dtype"), [("i1", "i4"), ("i8", "i1"), ("i1", "f8"), ("f8", "f4"), ("f4", "c16"), ("i2", "?")]
)
def test_inputs_are_cast_to_the_type_of_the_product(source, dtype):
    a, b = operands(7, 12, 6, np.dtype(source))
    assert_decodes(Rig(a, b, [3, 4], [4, 2], dtype=dtype), a, b, {0, 2})


@pytest.mark.parametrize("code", ["rkrp", "replication"])
@pytest.mark.parametrize("flip", ["a", "b", "ab"])
def test_chunks_may_arrive_untransposed(code, flip):
    a, b = operands(7, 12, 6)
    assert_decodes(Rig(a, b, [3, 4], [4, 2], [5, 7], flip=flip, code=code), a, b, {0, 2})


@pytest.mark.parametrize("dtype", ["?", "i4", "f8"])
@pytest.mark.parametrize("library", ["scipy", "pydata"])
@pytest.mark.parametrize("redundancy", [2, 4])
def test_a_sparse_side_is_never_densified(dtype, library, redundancy, monkeypatch):
    kind = pytest.importorskip("scipy.sparse").csr_array
    if library == "pydata":
        kind = pytest.importorskip("sparse").COO
    monkeypatch.setattr(kind, "todense", None)
    monkeypatch.setattr(kind, "toarray", None, raising=False)
    a, b = operands(9, 12, 9, np.dtype(dtype))
    a[1::2] = b[:, ::3] = 0
    for side, heights, widths in (("a", [9], [3, 4, 2]), ("b", [3, 4, 2], [9])):
        rig = Rig(a, b, heights, widths, [5, 7], redundancy=redundancy)
        rig.data.update({key: kind(chunk) for key, chunk in rig.data.items() if key[0] == side})
        assert_decodes(rig, a, b, {0, 2})


@pytest.mark.parametrize("dtype", ["?", "i8", "f2", "f4", "f8", "c16"])
def test_cupy_chunks_stay_on_the_device(dtype):
    cupy = pytest.importorskip("cupy")
    if not cupy.is_available():
        pytest.skip("no GPU")
    a, b = operands(13, 30, 9, np.dtype(dtype))
    a[2] = 0
    rig = Rig(a, b, [6, 7], [5, 4], [10, 20])
    expected = rig.plain(0)
    rig.data = {key: cupy.asarray(chunk) for key, chunk in rig.data.items()}
    decoded = rig.decode(0, {0, 3})
    assert isinstance(decoded, cupy.ndarray)
    np.testing.assert_allclose(decoded.get(), expected, atol=0 if dtype in "?i8" else 1e-2)


def test_a_parity_of_one_panel_is_one_task():
    rig = Rig(*operands(9, 8, 6), [3, 3, 3], [3, 3], [4, 4], panel=2)
    race = rig.race
    assert race.blocks == (*race.targets, ("ccam-parity-0f", 0), ("ccam-parity-0f", 1))
    assert set(race.tasks()) == set(race.blocks[6:])
    for task in race.tasks().values():
        assert (task.mark.role, task.mark.shape, task.mark.flops) == ("parity", (3, 3), 2 * 3 * 8 * 3)
        assert len(task.dependencies) == (3 + 2) * 2


def test_no_task_reads_more_than_a_run_of_a_long_inner_axis(monkeypatch):
    monkeypatch.setattr(coded_group, "RUN_BYTES", 0)
    a, b = operands(8, 640, 8)
    rig = Rig(a, b, [4, 4], [4, 4], [16] * 40, panel=4)
    readers = 0
    for task in rig.race.tasks().values():
        if chunks := sorted({key[2] for key in task.dependencies if key[0] in "ab"}):
            assert chunks == [task.mark.inner, task.mark.inner + 1]
            readers += 1
        assert key_split(task.key).startswith(("ccam-parity", "ccam-encode"))
    assert readers == 2 * (20 + 1)
    assert_decodes(rig, a, b, {0, 1})


def test_a_decode_needs_k_blocks_and_takes_the_cheapest():
    race = Rig(*operands(4, 4, 4), [2, 2], [2, 2]).race
    assert race.decode("x", 0, [1, 2, 3]) is None
    task = race.decode("x", 0, [5, 3, 2, 1, 4])
    assert task.key == "x"
    assert task.dependencies == {race.blocks[block] for block in (5, 3, 2, 1)}


@pytest.mark.parametrize(("code", "dtype"), [("polynomial", "f8"), ("rkrp", "f2"), ("rkrp", "?")])
def test_targets_that_cannot_serve_as_blocks_are_held_back(code, dtype):
    race = Rig(*operands(4, 4, 4, np.dtype(dtype)), [2, 2], [2, 2], code=code).race
    assert len(race.blocks) == 6
    assert set(race.blocks) == set(race.tasks())


def test_a_parity_can_be_measured_and_sent():
    a, b = operands(200, 10, 200)
    rig = Rig(a, b, [100, 100], [100, 100])
    key = rig.race.blocks[4]
    assert 80_000 < sizeof(rig.get(key)) < 160_000
    rig.data[key] = pickle.loads(pickle.dumps(rig.get(key)))
    assert_decodes(rig, a, b, {0, 5})


@pytest.mark.parametrize("dtype", ["i8", "f8"])
def test_no_task_writes_to_its_inputs(dtype):
    a, b = operands(8, 8, 8, np.dtype(dtype))
    a[0] = 0
    a.flags.writeable = b.flags.writeable = False
    rig = Rig(a, b, [4, 4], [4, 4], [4, 4])
    for target in range(4):
        rig.plain(target).flags.writeable = False
    assert_decodes(rig, a, b, {0, 1})


def test_building_a_race_does_not_import_numba():
    script = (
        "import sys, numpy as np; from coded_groups import Rig\n"
        "race = Rig(np.eye(4), np.eye(4), [2, 2], [2, 2]).race\n"
        "race.tasks(), race.decode('x', 0, [1, 2, 3, 4, 5])\n"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=__file__.rpartition("test_")[0])


def test_static_tasks_decode_or_recompute():
    a, b = operands(8, 8, 8)
    a[0, 0] = np.nan
    rig = Rig(a, b, [4, 4], [4, 4], redundancy=1)
    for target, total in ((0, "recomputed_blocks"), (3, "decoded_blocks")):
        tasks = static_tasks(rig.group, 1, "0f", {target, 99})
        assert set(tasks) & set(rig.race.targets) == {rig.race.targets[target]}
        token = _events.watch.set(watch := _events.Watch(lambda: False))
        result = rig.run(tasks[rig.race.targets[target]])
        _events.watch.reset(token)
        assert watch.counts == {total: 1}
        np.testing.assert_allclose(result, rig.plain(target))
    with pytest.raises(InaccurateDecode):
        rig.decode(0, {0})
    with pytest.raises(ValueError, match="2 blocks of a group are lost, but redundancy=1"):
        static_tasks(rig.group, 1, "0f", {0, 4})
