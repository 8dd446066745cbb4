"""Code a group of output blocks ahead of time, for `lose_blocks`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from dask.typing import Key

from dask_ccam import _events
from dask_ccam._codes import InaccurateDecode
from dask_ccam._codes import blocks as arithmetic
from dask_ccam._codes.scheme import Scheme
from dask_ccam._compat.task_spec import GraphNode
from dask_ccam._products.coding.group import Group
from dask_ccam._products.coding.race import CodedRace, refs
from dask_ccam._products.marks import ProductTask


def static_tasks(group: Group, redundancy: int, name: str, lost: Collection[int]) -> dict[Key, GraphNode]:
    """Tasks to lay over the plain ones, so that the group does without its coded blocks `lost`.

    A target that needs decoding gets a new task under its own key. A static graph cannot ask for more
    once the guard has rejected, so that task also depends on the target's inputs, to recompute it.
    """
    race = CodedRace(group, redundancy, name)
    scheme = race.scheme
    arrived = [block for block in range(scheme.n) if block not in lost]
    if (losses := scheme.n - len(arrived)) > redundancy:
        raise ValueError(f"{losses} blocks of a group are lost, but redundancy={redundancy}")
    tasks = dict(race.tasks())
    for target, key in enumerate(group.targets):
        if scheme.plain(target) == target and target not in lost:
            continue
        chosen = scheme.choose(target, arrived)
        assert chosen is not None
        row, column = divmod(target, len(group.widths))
        operands = refs(race.blocks[b] for b in chosen), refs(group.left[row]), refs(group.right[column])
        mark = race.decode_mark(target, len(chosen))
        tasks[key] = ProductTask.of(key, mark, _decode_or_recompute, scheme, target, chosen, *operands)
    return tasks


def _decode_or_recompute(
    scheme: Scheme,
    target: int,
    arrived: Sequence[int],
    blocks: Sequence[Any],
    lefts: Sequence[Any],
    rights: Sequence[Any],
) -> Any:
    try:
        decoded = arithmetic.decode(scheme, target, arrived, blocks)
    except InaccurateDecode:
        _events.count("recomputed_blocks")
        return arithmetic.finish(scheme, arithmetic.plain_product(scheme, lefts, rights))
    _events.count("decoded_blocks")
    return decoded
