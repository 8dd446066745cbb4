"""Resident data on worker processes, one of which is frozen."""

import dask.array as da
import numpy as np
import pytest
from cluster_tools import process_cluster
from distributed import wait
from resident_tools import assert_guarantee
from scipy.sparse.linalg import aslinearoperator, cg, eigsh, lsqr, svds
from scipy.special import expit
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import dask_ccam
from dask_ccam.testing import freeze

rng = np.random.default_rng(0)
# Few distinct singular values, so that the solvers take few steps.
LEFT, RIGHT = np.linalg.qr(rng.standard_normal((60, 8)))[0], np.linalg.qr(rng.standard_normal((8, 8)))[0]
TALL = LEFT * [9, 5, 2, 2, 1, 1, 1, 1] @ RIGHT


@pytest.fixture(scope="module")
def client():
    with process_cluster(workers=4) as client:
        yield client


@pytest.fixture
def victim(client):
    return min(client.nthreads())


def test_logistic_regression_reaches_the_coefficients_of_scikit_learn(client, victim):
    x, labels = load_iris(return_X_y=True)
    x, y, strength = (x - x.mean(0)) / x.std(0), (labels == 2).astype(float), 30.0
    expected = LogisticRegression(C=1 / strength, fit_intercept=False, tol=1e-12).fit(x, y).coef_[0]
    parts = dask_ccam.replicate(da.from_array(x, chunks=(25, -1)), y, redundancy=1)
    step = 2 / (2 * strength + np.linalg.norm(x, 2) ** 2 / 4)
    w = np.zeros(4)
    with freeze(client, victim):
        for _ in range(25):
            total = dask_ccam.map_reduce(lambda x, y, w: x.T @ (expit(x @ w) - y), parts, args=(w,))
            w -= step * (total.compute() + strength * w)
    np.testing.assert_allclose(w, expected, atol=1e-6)


def test_solvers_match_scipy_on_the_dense_array(client, victim):
    b, square = rng.standard_normal(60), TALL.T @ TALL
    A, S = dask_ccam.encode(TALL, redundancy=1), dask_ccam.encode(square, redundancy=1)
    before, start = dask_ccam.report().to_dict()["decoded_blocks"], np.ones(8)
    with freeze(client, victim):  # the transposed encoding is yet to be made
        operator = aslinearoperator(A)
        np.testing.assert_allclose(lsqr(operator, b)[0], lsqr(TALL, b)[0], atol=1e-9)
        found, expected = svds(operator, k=2, v0=start), svds(TALL, k=2, v0=start)
        for ours, theirs in zip(found, expected):
            np.testing.assert_allclose(abs(ours), abs(theirs), atol=1e-9)
        np.testing.assert_allclose(cg(S, b[:8], rtol=1e-10)[0], np.linalg.solve(square, b[:8]), atol=1e-8)
        np.testing.assert_allclose(eigsh(aslinearoperator(S), k=1, v0=start)[0], [81])
    assert dask_ccam.report().to_dict()["decoded_blocks"] > before


def test_the_adjoint_of_a_complex_matrix(client):
    a = TALL + 1j * TALL[::-1]
    np.testing.assert_allclose(aslinearoperator(dask_ccam.encode(a)).H @ a, a.conj().T @ a, atol=1e-11)


def test_an_operand_whose_holder_freezes(client):
    A = dask_ccam.encode(TALL, redundancy=1)
    x = da.random.default_rng(0).random((8, 3), chunks=-1)
    value, x = x.compute(scheduler="sync"), x.persist()
    wait(x)
    ((holder,),) = client.who_has(x).values()
    with freeze(client, holder):
        assert_guarantee((A @ x).compute(), TALL, value)


def test_stand_ins_and_reading_back(client):
    A = dask_ccam.encode(np.eye(30), redundancy=1)
    x = np.eye(30)[:, [0, 15, 29]]
    for victim in sorted(client.nthreads())[:2]:
        with freeze(client, victim):
            np.testing.assert_array_equal((A @ x).compute(), x)
            np.testing.assert_array_equal(np.asarray(A), np.eye(30))


def test_encoding_goes_round_a_frozen_worker(client, victim):
    with freeze(client, victim):
        A = dask_ccam.encode(TALL, redundancy=1)
        assert_guarantee((A @ TALL[0]).compute(), TALL, TALL[0])
