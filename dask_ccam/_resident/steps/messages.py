"""What the client, the scheduler and the workers tell each other of a step."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np
from distributed.protocol import to_serialize

from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._compat.task_spec import Task, TaskRef
from dask_ccam._protocol.blocks import Blocks
from dask_ccam._protocol.snapshot import GroupRow, SpanKind
from dask_ccam._resident.shares import Holding

ROUTE = "ccam_step_route"  # to the scheduler, with the client's diary
RELAY = "ccam_step_relay"  # to the scheduler, for a worker
SHARE = "ccam_step_share"  # to a worker
CANCEL = "ccam_step_cancel"

_LARGE_BUFFER = 2**16

Packed = Sequence[Any]
BlockRef = TaskRef | Task  # a stored key, or what makes a block of it


@dataclass(frozen=True)
class Route:
    """Where the blocks of one encoding are. A block's key is never reused, so an old route cannot mislead."""

    codes: Mapping[int, StripeCode]  # by stripe or partition
    blocks: Mapping[Holding, BlockRef]
    ids: Mapping[str, str]  # of the workers that answer, by their addresses
    speeds: Mapping[str, float]  # of the healthy ones
    plain: bool = False  # the guard keeps refusing to decode

    @property
    def is_lasting(self) -> bool:
        """False if it has chunks of the user's, which a task may change at any time."""
        return all(isinstance(ref, TaskRef) for ref in self.blocks.values())


class Fold(Protocol):
    """The work on one block, which adds to what the earlier ones gave. That is None at first."""

    def __call__(self, total: Any, group: int, block: Any, /) -> Any: ...


def pack(value: object) -> Packed:
    """Dask takes longer to wrap an object than a small share takes. Large buffers are still not copied."""
    large = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_BUFFER:
            return True
        large.append(to_serialize(np.frombuffer(buffer.raw(), np.uint8)))
        return False

    return [cloudpickle.dumps(value, protocol=5, buffer_callback=is_small), *large]


def unpack(packed: Packed) -> Any:
    return pickle.loads(packed[0], buffers=packed[1:])


@dataclass(frozen=True)
class Answer:
    """To one worker's share of a step."""

    value: Any  # None if it was cancelled, or has failed
    blocks: int  # that were done
    seconds: float


@dataclass(frozen=True)
class ShareRow:
    """How one share went."""

    worker: str
    name: str
    kind: SpanKind
    like: str  # shares that have this in common take the same time for a block
    blocks: int
    counted: bool  # their number is known to decide its time
    start: float
    stop: float


@dataclass
class Diary:
    """A client's steps of one job since it last told of them. Times are by its own clock."""

    steps: list[GroupRow] = field(default_factory=list)
    shares: list[ShareRow] = field(default_factory=list)
    refusals: list[tuple[str, Any]] = field(default_factory=list)  # a data set, and the view of it


class StepJob(NamedTuple):
    """What some steps are known as, and the blocks that they were taken in."""

    name: str
    blocks: Blocks
