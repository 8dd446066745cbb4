"""Lay a race into the graph ahead of time, for `lose_blocks`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any

from dask.typing import Key

from dask_ccam import _events
from dask_ccam._codes import InaccurateDecode
from dask_ccam._codes import blocks as arithmetic
from dask_ccam._codes.scheme import Scheme
from dask_ccam._compat.task_spec import GraphNode
from dask_ccam._kernels.foreign import in_type
from dask_ccam._products.coding.group import Group
from dask_ccam._products.coding.race import CodedRace, refs
from dask_ccam._protocol.marks import MarkedTask
from dask_ccam._protocol.race import Race

Call = tuple[Any, ...]  # a function and its arguments


def decoding_tasks(race: Race, arrived: Sequence[int], fallbacks: Mapping[int, Call]) -> dict[Key, GraphNode]:
    """The race's tasks, and for each target that has a fallback a decode under the target's own key.

    A static graph cannot ask for more once the guard has refused, so that task also depends on what the
    fallback needs to recompute the target.
    """
    tasks = dict(race.tasks())
    for target, fallback in fallbacks.items():
        decode = race.decode(key := race.targets[target], target, arrived)
        assert isinstance(decode, MarkedTask)
        calls = *decode.call, *fallback
        tasks[key] = decode.of(key, decode.mark, _decode_or_recompute, len(decode.call), *calls)
    return tasks


def _decode_or_recompute(split: int, *calls: Any) -> Any:
    (decode, *blocks), (recompute, *inputs) = calls[:split], calls[split:]
    try:
        decoded = decode(*blocks)
    except InaccurateDecode:
        _events.count("recomputed_blocks")
        return recompute(*inputs)
    _events.count("decoded_blocks")
    return decoded


def static_tasks(group: Group, redundancy: int, name: str, lost: Collection[int]) -> dict[Key, GraphNode]:
    """Tasks to lay over a product's plain ones, so that the group does without its coded blocks `lost`."""
    race = CodedRace(group, redundancy, name)
    scheme = race.scheme
    arrived = [block for block in range(scheme.n) if block not in lost]
    if (losses := scheme.n - len(arrived)) > redundancy:
        raise ValueError(f"{losses} blocks of a group are lost, but redundancy={redundancy}")
    fallbacks = {
        target: (_recompute, scheme, refs(left), refs(right))
        for target, (left, right) in enumerate(product(group.left, group.right))
        if scheme.plain(target) != target or target in lost
    }
    return decoding_tasks(race, arrived, fallbacks)


def _recompute(scheme: Scheme, lefts: Sequence[Any], rights: Sequence[Any]) -> Any:
    return in_type(arithmetic.plain_product(scheme, lefts, rights), scheme.dtype)
