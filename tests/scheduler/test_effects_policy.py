"""What is known of a task decides whether it gets a copy, and what its first attempt asks for."""

import pickle

import pytest

from dask_ccam import _tuning as tuning
from dask_ccam._effects.identity import PURE, Identity
from dask_ccam._scheduler.effects import policy
from dask_ccam._worker.attempt import receipt_for

UNKNOWN = Identity("unknown", "f", "f")
WRITE = Identity("restartable", "store")
FUSED = Identity("restartable", "store", "f")
ONCE = Identity("effects", "f", declared=True)
REPEATABLE = Identity("pure", "f", declared=True)


@pytest.mark.parametrize(
    ("identity", "untried", "spoiled"),
    [
        (PURE, None, "effects"),
        (REPEATABLE, None, "effects"),
        (UNKNOWN, None, "effects"),
        (WRITE, "write", "write"),
        (FUSED, "write", "effects"),
        (ONCE, "effects", "effects"),
        (Identity("unknown", "f", "f", shuffles=True), "shuffle", "effects"),
    ],
)
def test_hazards(identity, untried, spoiled):
    assert [getattr(policy.hazard(identity, why), "kind", None) for why in ("", "it wrote")] == [
        untried,
        spoiled,
    ]


def test_only_many_short_tasks_of_unknown_code_go_without_a_permit():
    assert not any(policy.needs_permit(identity, 1, None) for identity in (PURE, REPEATABLE))
    assert all(policy.needs_permit(identity, 10**6, 1e-6) for identity in (WRITE, FUSED, ONCE))
    assert all(policy.needs_permit(UNKNOWN, *task) for task in [(9, 1e-6), (10**6, None), (10**6, 1.0)])
    assert not policy.needs_permit(UNKNOWN, 10**6, 1e-3)


class Rows:
    """Its `sizeof` is that of an empty object."""

    pickled = 0

    def __init__(self, count):
        self.rows = [Rows(0) for _ in range(count)]

    def __getstate__(self):
        Rows.pickled += 1
        return vars(self)


def test_a_large_object_is_not_pickled_whole_for_a_receipt():
    assert len(pickle.loads(receipt_for(Rows(3), tuning.RECEIPT)).rows) == 3
    assert receipt_for(Rows(10**5), tuning.RECEIPT) is None
    assert Rows.pickled < 10**4
    assert policy.receipt_limit(10) == tuning.RECEIPT > 10 * policy.receipt_limit(10**5)
