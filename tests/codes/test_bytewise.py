"""The erasure code on bytes, and its kernel."""

from itertools import combinations

import numpy as np
import pytest

from dask_ccam._codes.bytewise import MAX_SHARDS, decode_shard, encode_shard
from dask_ccam._kernels import galois


def product(a, b):
    """Schoolbook multiplication in GF(256)."""
    total = 0
    for bit in range(8):
        total ^= (a << bit) * (b >> bit & 1)
    for bit in range(14, 7, -1):
        total ^= (0x11D << (bit - 8)) * (total >> bit & 1)
    return total


@pytest.fixture(params=["numpy", "numba"])
def kernel(request, monkeypatch):
    monkeypatch.setattr(galois, "_kernel", galois.BackgroundKernel("add_multiple"))
    if request.param == "numba":
        galois._kernel.load(galois._SIGNATURE)


def test_the_kernel_multiplies_every_pair_of_bytes(kernel):
    every = np.arange(256, dtype=np.uint8)
    for weight in range(256):
        np.testing.assert_array_equal(
            galois.mix_bytes([weight], [every], 256), product(np.arange(256), weight)
        )


def test_rows_may_be_short_strided_or_read_only_and_longer_than_a_tile(kernel):
    rng, length = np.random.default_rng(0), galois._TILE + 77
    rows = [
        np.frombuffer(rng.bytes(length + 5), np.uint8),
        rng.integers(0, 256, 2 * length, np.uint8)[::2],
        rng.integers(0, 256, 9, np.uint8),
        np.empty(0, np.uint8),
    ]
    weights, expected = [1, 7, 200, 3], np.zeros(length, int)
    for weight, row in zip(weights, rows):
        expected[: len(row)] ^= product(row[:length].astype(int), weight)
    np.testing.assert_array_equal(galois.mix_bytes(weights, rows, length), expected)


@pytest.mark.parametrize(("k", "parities"), [(1, 3), (2, 2), (3, 5), (6, 2), (8, 3)])
def test_any_k_shards_give_every_original(k, parities):
    rng = np.random.default_rng(k)
    originals = [rng.integers(0, 256, rng.integers(0, 20), np.uint8) for _ in range(k)]
    shards = [*originals, *(encode_shard(originals, k + i) for i in range(parities))]
    for basis in combinations(range(len(shards)), k):
        for lost in set(range(k)).difference(basis):
            found = decode_shard({i: shards[i] for i in basis}, k, lost, len(originals[lost]))
            assert found.tobytes() == originals[lost].tobytes()


def test_the_last_parities_alone_suffice_and_there_are_no_more():
    originals = list(np.random.default_rng(0).integers(0, 256, (8, 30), np.uint8))
    shards = {i: encode_shard(originals, i) for i in range(MAX_SHARDS - 8, MAX_SHARDS)}
    np.testing.assert_array_equal([decode_shard(shards, 8, i, 30) for i in range(8)], originals)
    with pytest.raises(ValueError, match="at most 256 shards"):
        encode_shard(originals, MAX_SHARDS)
    shards.popitem()
    with pytest.raises(ValueError, match="needs 8 shards, but has 7"):
        decode_shard(shards, 8, 0, 30)
