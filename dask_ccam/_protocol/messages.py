"""What the scheduler plugin and its agents on the workers say to each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from dask.typing import Key

NAME = "ccam"

# Stream operations to a worker
LISTEN = "ccam-listen"
ABANDON = "ccam-abandon"
HANG_UP = "ccam-hang-up"
DISMISS = "ccam-dismiss"
PROMISE = "ccam-promise"
# Stream operations to the scheduler
PULSE = "ccam-pulse"
ADOPTED = "ccam-adopted"
# Requests to the scheduler
REPORT = "ccam_report"
ALIVE = "ccam_alive"  # on a connection of its own
PERMIT = "ccam_permit"
STUCK = "ccam_stuck"
# Requests to a worker
AWAIT_END = "ccam_await_end"
PERMIT_AGE = "ccam_permit_age"

# A finished task's metadata: the first effect that it was seen to have, or None. Absent if unwatched.
EVIDENCE = "ccam-effect"

LEASE = 5.0  # seconds of pulses that one LISTEN buys
ANY_WORK = ""  # the kind of work of a probe, or of a process that stalled as a whole

Effect = tuple[str, str]  # "file" or "weak", and what happened
AskBefore = Literal["start", "weak", "file"]  # the task itself, any effect, or only one on a file


class Orders(TypedDict, total=False):
    """Sent with a task, as the annotation NAME."""

    adopt_as: Key  # file the result under this key too
    parts: list[Key]  # the result is a list, whose items are filed under these keys instead
    witness: list[Key]  # fingerprint these inputs
    witness_result: bool
    ask_before: AskBefore
    receipt: bool  # send the result along, if it is small


class Findings(TypedDict, total=False):
    """Returned with a task, as the metadata NAME."""

    counts: dict[str, int]
    refused: bool  # it raised InaccurateDecode, and has no result
    inputs: list[tuple[Key, int]]
    result: int
    receipt: bytes  # the pickled result, if it is small and could not be made again


class Pulse(TypedDict):
    """One worker's account of the time since its last pulse."""

    wall: float
    cpu: float
    lag: float  # how late its event loop was for this pulse
    busy: float  # thread seconds spent in tasks
    kind: str  # the prefix of the task that ran longest
    running: list[tuple[Key, float]]  # with the seconds so far
    cancelled: list[tuple[Key, float]]  # the same for cancelled tasks that still hold a thread
    transfers: list[tuple[str, float, float, bool]]  # sender, bytes, seconds, finished
    left: NotRequired[list[tuple[Key, Sequence[float]]]]  # of each part, for tasks that can take help
