from itertools import combinations

import numpy as np
import pytest
from coded_groups import Rig

from dask_ccam._codes import CODE_NAMES, get_code, refusal
from dask_ccam._codes.exact import get_exact_code
from tools.search_rkrp import Patterns, search, worst_amplification

SHAPES = [(rows, columns) for rows in range(1, 17) for columns in range(1, 16 // rows + 1)]


def test_the_textbook_code():
    rng = np.random.default_rng(0)
    a1, a2, b = rng.integers(-9, 9, (3, 4, 4)).astype(float)
    code = get_code("mds", 2, 1, 2)
    blocks = [a1 @ b, a2 @ b, (a1 + a2) @ b, (a1 + 2 * a2) @ b]
    np.testing.assert_array_equal(code.generator, [[1, 0], [0, 1], [1, 1], [1, 2]])
    rig = Rig(np.vstack([a1, a2]), b, [4, 4], [4], code="mds")
    for pair in combinations(range(4), 2):
        by_hand = np.tensordot(code.weights(pair), [blocks[i] for i in pair], 1)
        by_tasks = [rig.decode(target, {0, 1, 2, 3} - set(pair)) for target in (0, 1)]
        np.testing.assert_allclose(by_hand, blocks[:2], atol=1e-12)
        np.testing.assert_allclose(by_tasks, blocks[:2], atol=1e-12)


@pytest.mark.parametrize("redundancy", [1, 2, 3])
def test_every_erasure_pattern_of_the_default_code_decodes(redundancy):
    for rows, columns in SHAPES:
        code = get_code("rkrp", rows, columns, redundancy)
        for arrived in combinations(range(code.n), code.k):
            weights = code.weights(arrived)
            assert abs(weights @ code.generator[list(arrived)] - np.eye(code.k)).max() < 1e-12
            assert np.linalg.norm(weights, axis=1).max() < 400


@pytest.mark.parametrize(
    ("rows", "columns", "limit"), [(2, 4, 15), (4, 2, 15), (4, 4, 100), (16, 1, 25), (31, 1, 70)]
)
def test_worst_amplification_with_two_parities(rows, columns, limit):
    assert worst_amplification(get_code("rkrp", rows, columns, 2), 2) <= limit


def test_amplification_is_the_norm_of_the_weights_for_unit_rows():
    # The lost block is 4 times the unit-norm parity, less the 15 others.
    assert worst_amplification(get_code("rkrp", 4, 4, 1), 1) == pytest.approx(np.sqrt(16 + 15))


@pytest.mark.parametrize("name", CODE_NAMES)
@pytest.mark.parametrize(
    ("rows", "columns", "redundancy"), [(1, 1, 2), (4, 1, 3), (2, 1, 6), (1, 3, 1), (2, 2, 5)]
)
def test_every_code_survives_its_redundancy(name, rows, columns, redundancy):
    if name == "mds":
        rows, columns = rows * columns, 1
    code = get_code(name, rows, columns, redundancy)
    assert code.k == rows * columns
    assert np.array_equal(code.generator[: code.k], np.eye(code.k)) or not code.systematic
    assert code.weights(range(code.k - 1)) is None
    for lost in list(combinations(range(code.n), redundancy))[:500]:
        arrived = [block for block in range(code.n) if block not in lost]
        np.testing.assert_allclose(code.weights(arrived) @ code.generator[arrived], np.eye(code.k), atol=1e-9)


def test_replication_needs_a_copy_of_each_block():
    assert get_code("replication", 2, 1, 2).weights([0, 2, 4]) is None


def test_more_blocks_make_a_decode_more_accurate():
    code = get_code("orthopoly", 2, 2, 2)
    assert code.amplification(range(6)).max() < code.amplification(range(4)).max()


@pytest.mark.parametrize(
    ("rows", "columns", "redundancy"),
    [(4, 4, 1), (4, 4, 2), (3, 3, 3), (2, 4, 3), (7, 1, 3), (1, 8, 3), (3, 2, 4), (2, 3, 5), (1, 2, 9)],
)
def test_every_erasure_pattern_of_the_exact_code_decodes(rows, columns, redundancy):
    code, k = get_exact_code(rows, columns, redundancy), rows * columns
    tiles = code.generator.shape[1]
    plain = np.random.default_rng(0).integers(0, 2**64, (k, tiles), np.uint64)
    blocks = np.vstack([plain, np.einsum("pabt,bt->pa", code.generator, plain)])
    for arrived in combinations(range(k + redundancy), k):
        for target in set(range(k)) - set(arrived):
            decoded = np.einsum("abt,bt->a", code.weights(target, arrived), blocks[list(arrived)])
            np.testing.assert_array_equal(decoded, plain[target])


def test_the_search_finds_codes_as_good_as_the_shipped_ones():
    found = np.hstack(search(3, 2, 2)).ravel()
    amplification = np.exp(Patterns(3, 2, 2).loss(found, 1e5)[0] / 2)
    assert amplification == pytest.approx(worst_amplification(get_code("rkrp", 3, 2, 2), 2), rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("rs", 2, 2, 1, "f8"), "unknown code 'rs'; choose from rkrp"),
        (("mds", 2, 2, 1, "f8"), "one column"),
        (("polynomial", 4, 2, 1, "f8"), "ill-conditioned"),
        (("rkrp", 0, 2, 1, "f8"), "empty"),
        (("rkrp", 2, 2, -1, "f8"), "negative"),
        (("rkrp", 2, 2, 1, "O"), "dtype object"),
    ],
)
def test_refusals_name_their_cause(arguments, reason):
    assert reason in refusal(*arguments)
