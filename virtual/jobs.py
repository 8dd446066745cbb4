"""Random jobs of every kind. Each starts its storm, runs under `protect()`, and checks its own outcome."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, Future, as_completed, wait
from numpy.testing import assert_allclose, assert_array_equal

import dask_ccam
from virtual.effects import Effect, effect
from virtual.processes import compute, current, use_device
from virtual.storm import MAX_KILLS, Storm

FLOPS = 5e3  # so that blocks of 8 x 8 take as long as real ones

_rows_meta = pd.DataFrame({"key": [0], "row": [0], "text": [""]})[:0]

Job = Callable[[Client, random.Random, Storm], None]


def _work(seconds: float) -> None:
    """A negative time is spent waiting for a device."""
    compute(seconds) if seconds > 0 else use_device(-seconds)


def _seconds(rng: random.Random) -> float:
    return rng.choice([0.02, 0.1, 0.3, 0.8]) * rng.choice([1, 1, -1])


def _mix(seconds: float, number: int, *inputs: int) -> int:
    _work(seconds)
    return hash((number, *inputs))


def _draw(seconds: float) -> float:
    _work(seconds)
    return random.random()


def _echo(seconds: float, value: Any) -> Any:
    _work(seconds)
    return value


def _append(seconds: float, number: int, effects: int, in_python: bool) -> int:
    _work(seconds)
    if number < effects:
        effect(number, in_python)
    _work(seconds)
    return number


_append_once = dask_ccam.once(_append)


@dask_ccam.restartable
def _write(seconds: float, number: int, in_python: bool) -> int:
    attempt = current().pid, random.random()
    for step in range(3):
        effect((number, step, attempt), in_python)
        _work(seconds)
    return number


def _values(rng: random.Random, *shape: int) -> np.ndarray:
    values = np.random.default_rng(rng.getrandbits(32)).random(shape)
    return (100 * values).astype(int) if rng.random() < 0.2 else values


def _load(block: np.ndarray, seconds: float) -> np.ndarray:
    _work(seconds)
    return block.copy()


def _lazy(values: np.ndarray, chunks: Any, rng: random.Random) -> da.Array:
    meta = np.empty((0,) * values.ndim, values.dtype)
    return da.from_array(values, chunks).map_blocks(_load, rng.choice([0.01, 0.1, -0.1]), meta=meta)


def futures(client: Client, rng: random.Random, storm: Storm) -> None:
    seconds, numbers = _seconds(rng), range(rng.randint(1, 24))
    storm.begin(abs(seconds) * len(numbers) / 4)
    results = client.map(_mix, [seconds] * len(numbers), numbers)
    expected = [hash((number,)) for number in numbers]
    if rng.random() < 0.3:
        assert sorted(future.result() for future in as_completed(results)) == sorted(expected)
    else:
        assert client.gather(results, direct=rng.random() < 0.3) == expected


def chains(client: Client, rng: random.Random, storm: Storm) -> None:
    seconds, width, depth = _seconds(rng), rng.randint(1, 6), rng.randint(2, 6)
    level: list[tuple[Any, int]] = []
    for number in range(0, width * depth, width):
        inputs = [rng.sample(level, min(len(level), rng.randint(1, 3))) for _ in range(width)]
        level = [
            (dask.delayed(_mix)(seconds, n, *(t for t, _ in taken)), hash((n, *(v for _, v in taken))))
            for n, taken in enumerate(inputs, number)
        ]
    storm.begin(abs(seconds) * depth)
    if rng.random() < 0.2:
        abandoned = client.compute(dask.delayed(_mix)(seconds, -1, level[0][0]))
        storm.cluster.sleep(rng.uniform(0, 1))
        abandoned.cancel()
    assert dask.compute(*(task for task, _ in level)) == tuple(value for _, value in level)


def draws(client: Client, rng: random.Random, storm: Storm) -> None:
    """All readers of a random result see one value. If its worker dies, even Dask's readers do not."""
    sources = [dask.delayed(_draw)(_seconds(rng)) for _ in range(rng.randint(1, 5))]
    readers = [[dask.delayed(_echo)(_seconds(rng), source) for _ in range(3)] for source in sources]
    storm.begin(1.5, losses=0)
    assert all(len(set(seen)) == 1 for seen in dask.compute(*readers))


def _by_number(effects: list[Effect], number: Callable[[Any], int]) -> dict[int, list[Effect]]:
    found = defaultdict(list)
    for each in effects:
        found[number(each.what)].append(each)
    return found


def _finished(futures: list[Future], storm: Storm) -> set[int]:
    """The numbers of those that a broken device has not failed. Each returns its own."""
    wait(futures)
    numbers = [n for n, future in enumerate(futures) if not storm.explains(future.exception())]
    assert storm.cluster.client.gather([futures[n] for n in numbers]) == numbers
    return set(numbers)


def appends(client: Client, rng: random.Random, storm: Storm) -> None:
    """An effect is repeated only where Dask repeats it, after its worker has died."""
    seconds, count = _seconds(rng), rng.randint(1, 12)
    effects, append = rng.choice([1, count]), rng.choice([_append, _append, _append_once])
    storm.begin(abs(seconds) * count / 2, lasting=False)
    options = {"effects": effects, "in_python": rng.random() < 0.5}
    finished = _finished(client.map(append, [seconds] * count, range(count), **options), storm)
    storm.end()
    storm.cluster.sleep(4 * abs(seconds) + 0.2)  # for an attempt that has lost
    made = _by_number(storm.cluster.effects, int)
    assert finished.intersection(range(effects)) <= made.keys() <= set(range(effects))
    for number, each in made.items():
        assert all(earlier.process in storm.killed for earlier in each[:-1]), f"{number} was repeated"


def writes(client: Client, rng: random.Random, storm: Storm) -> None:
    """An attempt of a write never goes on once another has begun."""
    seconds, count = _seconds(rng), rng.randint(1, 10)
    numbers = client.map(_echo, [0.05] * count, range(count))
    storm.begin(abs(seconds) * count)
    written = client.map(_write, [seconds] * count, numbers, in_python=rng.random() < 0.5)
    finished = _finished(written, storm)
    on_return = len(storm.cluster.effects)
    storm.end()
    storm.cluster.sleep(4 * abs(seconds) + 0.2)
    assert len(storm.cluster.effects) == on_return, "something was written after the job"
    made = _by_number(storm.cluster.effects, lambda what: what[0])
    assert finished <= made.keys()
    for number, each in made.items():
        attempts = [effect.what[2] for effect in each]
        assert attempts == sorted(attempts, key=attempts.index), f"attempts of {number} overlapped"
        assert each[-1].what[1] == 2 or number not in finished, f"{number} is half written"


def products(client: Client, rng: random.Random, storm: Storm) -> None:
    rows, inner, columns = (8 * rng.randint(1, 3) for _ in range(3))
    a, b = _values(rng, rows, inner), _values(rng, inner, columns)
    options: dict[str, Any] = {
        "redundancy": rng.choice(["auto", 0, 1, 2]),
        "code": rng.choice(["rkrp", "rkrp", "orthopoly", "replication"]),
    }
    form = rng.choice(
        [
            lambda times, a, b: times(a, b),
            lambda times, a, b: (times(a, b) + 1).sum(axis=0),
            lambda times, a, b: times(times(a, b), b.T),
            lambda times, a, b: times(a.T, a),
            lambda times, a, b: a @ b,
        ]
    )
    lazy = form(lambda x, y: dask_ccam.matmul(x, y, **options), _lazy(a, 8, rng), _lazy(b, 8, rng))
    storm.begin(1.5)
    assert_allclose(lazy.compute(), form(np.matmul, a, b), rtol=1e-8)


def maps(client: Client, rng: random.Random, storm: Storm) -> None:
    values = _values(rng, 8 * rng.randint(2, 3), 8).astype(float)
    lazy = dask_ccam.map_blocks(
        lambda x: x * x + 1, _lazy(values, 8, rng), degree=2, redundancy=rng.randint(1, 2)
    )
    storm.begin(0.3)
    assert_allclose(lazy.compute(), values * values + 1, rtol=1e-7)


def _stored(client: Client, values: np.ndarray, chunks: Any, rng: random.Random) -> tuple[da.Array, bool]:
    """An array on the workers, and whether it can be computed again."""
    if rng.random() < 0.5:
        return _lazy(values, chunks, rng), True
    local = da.from_array(values, chunks)
    blocks = [[local.blocks[i, j] for j in range(local.numblocks[1])] for i in range(local.numblocks[0])]
    scatter = lambda x: client.scatter(x.compute(scheduler="sync"), hash=False)  # noqa: E731
    return da.block([[da.from_delayed(scatter(x), x.shape, x.dtype) for x in row] for row in blocks]), False


def _begin_losses(storm: Storm, rng: random.Random, redundancy: int, recomputable: bool) -> None:
    """Beyond its redundancy, stored data waits for a silent worker, and is recomputed for a dead one."""
    beyond = recomputable and rng.random() < 0.3
    storm.begin(1.5, losses=MAX_KILLS if beyond else redundancy, lasting=not beyond)


def steps(client: Client, rng: random.Random, storm: Storm) -> None:
    values, redundancy = _values(rng, 8 * rng.randint(3, 8), 24), rng.randint(1, 2)
    source, recomputable = _stored(client, values, (16, -1), rng)
    if rng.random() < 0.2:
        source = dask_ccam.persist(source.rechunk((4, -1)), redundancy=redundancy)
    code = rng.choice(["rkrp", "rkrp", "mds", "orthopoly", "replication"])
    with dask.config.set({"array.chunk-size": rng.choice(["4KiB", "1MiB"])}):
        matrix = dask_ccam.encode(source, redundancy=redundancy, code=code)
    del source
    _begin_losses(storm, rng, redundancy, recomputable)
    for step in range(rng.randint(2, 5)):
        x = _values(rng, 24).astype(values.dtype)
        by_graph = (step + len(code)) % 3 == 0
        assert_allclose(dask.compute(matrix @ x)[0] if by_graph else matrix.matvec(x), values @ x, rtol=1e-8)
        storm.cluster.sleep(rng.choice([0, 0, 0.3, 2]))


def persisted(client: Client, rng: random.Random, storm: Storm) -> None:
    values, redundancy = _values(rng, 8 * rng.randint(1, 4), 16), rng.randint(1, 2)
    source, recomputable = _stored(client, values, 8, rng)
    kept = dask_ccam.persist(source, redundancy=redundancy)
    del source
    wait(kept)
    _begin_losses(storm, rng, redundancy, recomputable)
    for _ in range(rng.randint(1, 3)):
        storm.cluster.sleep(rng.choice([0, 0.3, 2]))
        if rng.random() < 0.3:
            assert_array_equal(dask_ccam.rechunk(kept, (-1, 4)).compute(), values)
        else:
            assert_array_equal(kept.map_blocks(_load, _seconds(rng), meta=values[:0, :0]).compute(), values)


def _any_weather(storm: Storm, rng: random.Random, seconds: float) -> None:
    storm.preempt(seconds) if rng.random() < 0.6 else storm.begin(seconds)


def _blend(seconds: float, in_place: bool, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    total = np.add(first, sum(each[0] for each in others) + 1, out=first if in_place else None)
    _work(seconds)
    return total


def stencils(client: Client, rng: random.Random, storm: Storm) -> None:
    """Its results get copies or parity. A chain may change its own state in place."""
    seconds, size = rng.choice([0.3, -0.3, -0.8]), rng.choice([4_000, 40_000])
    width, depth, in_place = rng.randint(1, 6), rng.randint(3, 8), rng.random() < 0.3
    ring, values = [dask.delayed(np.full)(size, n) for n in range(width)], np.arange(width)
    for _ in range(depth):
        reach = [0] if in_place else [0, 1]
        ring = [
            dask.delayed(_blend)(seconds, in_place, *(ring[(i + j) % width] for j in reach))
            for i in range(width)
        ]
        values = values + 1 + (0 if in_place else np.roll(values, -1))
    _any_weather(storm, rng, abs(seconds) * depth)
    for result, value in zip(dask.compute(*ring, optimize_graph=False), values):
        assert_array_equal(result, np.full(size, value))


def _rows(number: int, seconds: float, kind: str, padding: int) -> pd.DataFrame:
    _work(seconds)
    if kind == "logged":
        effect((number, seconds))
    keys = [random.randrange(50) for _ in range(8)] if kind == "drawn" else np.arange(8) * (number + 1) % 50
    return pd.DataFrame({"key": keys, "row": np.arange(8) + 8 * number, "text": "x" * padding})


def shuffles(client: Client, rng: random.Random, storm: Storm) -> None:
    """The rows and their order are those of a calm run. Rows that are dealt at random all arrive, once."""
    seconds, numbers, kind = (
        _seconds(rng),
        range(rng.randint(2, 8)),
        rng.choice(["rows", "merge", "drawn", "logged", "array"]),
    )
    if kind == "array":
        values = _values(rng, 4 * len(numbers), 12)
        lazy = _lazy(values, (4, -1), rng).rechunk((-1, 3), block_size_limit=1, method="p2p")
        _any_weather(storm, rng, 0.5)
        assert_array_equal(lazy.map_blocks(_load, seconds, meta=values[:0, :0]).compute(), values)
        return

    padding = rng.choice([0, 3000])  # then a partition is too large for a receipt

    def shuffled(seconds: float) -> pd.DataFrame:
        rows = dd.from_map(_rows, numbers, seconds=seconds, kind=kind, padding=padding, meta=_rows_meta)
        if kind == "merge":
            rows = rows.merge(
                rows[["key", "row"]].rename(columns={"row": "other"}),
                on="key",
                shuffle_method="p2p",
                broadcast=False,
            )
        else:
            rows = rows.shuffle("key", shuffle_method="p2p")
        return rows.map_partitions(_load, seconds, meta=rows._meta).compute()

    expected = shuffled(0.001)
    if kind == "drawn":  # after a death, plain Dask too may mix the outputs of two draws
        storm.begin(3 * abs(seconds), losses=0)
        assert sorted(shuffled(seconds).row) == sorted(expected.row)
    elif kind == "logged":
        storm.begin(3 * abs(seconds), losses=0, lasting=False)
        pd.testing.assert_frame_equal(shuffled(seconds), expected)
        assert len(storm.cluster.effects) == 2 * len(numbers), "an input with an effect was read again"
    else:
        _any_weather(storm, rng, 3 * abs(seconds))
        pd.testing.assert_frame_equal(shuffled(seconds), expected)


def _noted(seconds: float, number: int, value: np.ndarray) -> np.ndarray:
    _work(seconds)
    effect(number)
    return value + 1


def notices(client: Client, rng: random.Random, storm: Storm) -> None:
    """With notice, scattered data survives and no task runs twice."""
    seconds, count, depth = _seconds(rng), rng.randint(1, 8), rng.randint(1, 4)
    level = client.scatter([np.full(4_000, n) for n in range(count)], hash=False)
    for step in range(depth):
        level = client.map(_noted, [seconds] * count, range(step * count, (step + 1) * count), level)
    while not all("ccam-steward" in worker.plugins for worker in storm.cluster.workers):
        storm.cluster.sleep(0.01)
    storm.preempt(abs(seconds) * depth, notice=True)
    assert [result[0] for result in client.gather(level)] == [n + depth for n in range(count)]
    assert sorted(each.what for each in storm.cluster.effects) == list(range(count * depth))


JOBS: list[Job] = [
    *(futures, chains, products, steps, persisted, appends, writes, draws, products, maps),
    *(stencils, shuffles, notices),
]
