"""What the scheduler plugin and its agents on the workers say to each other."""

from __future__ import annotations

from typing import Any, Literal, NotRequired, TypedDict

from dask.typing import Key

from dask_ccam import _tuning as tuning

NAME = "ccam"

# Stream operations to a worker
LISTEN = "ccam-listen"
PULSE_NOW = "ccam-pulse-now"
ABANDON = "ccam-abandon"
HANG_UP = "ccam-hang-up"
DISMISS = "ccam-dismiss"
TELL = "ccam-tell"  # a running task something, by way of its `Listener`
MAKE_ROOM = "ccam-make-room"  # for one task, or for second copies and trials, if every thread is taken
LOST = "ccam-lost"  # an attempt has, so it need not keep its slot
GO_ON = "ccam-go-on"  # after HALT
# Stream operations to the scheduler
PULSE = "ccam-pulse"
ADOPTED = "ccam-adopted"
SPOILED = "ccam-spoiled"
CHANGED = "ccam-changed"  # an input no longer has its digest
# Requests to the scheduler
REPORT = "ccam_report"
ALIVE = "ccam_alive"  # on a connection of its own
PERMIT = "ccam_permit"  # to start, or to go on to a write
FAILED = "ccam_failed"  # is its error to be kept back?
EFFECT = "ccam_effect"  # may it go on to have one?
OFFER = "ccam_offer"  # may a second copy's result be filed?
WITNESSED = "ccam_witnessed"
STUCK = "ccam_stuck"
TAKE_DIGESTS = "ccam_take_digests"
# Requests to a worker
AWAIT_END = "ccam_await_end"
DIGEST = "ccam_digest"
STACKS = "ccam_stacks"
HALT = "ccam_halt"  # start no task

LEASE = 5.0  # seconds of pulses that one LISTEN buys
REPEATING = "ccam-rescue"  # the kind of work of a copy or a trial, whose CPU time says nothing of its task
ANY_WORK = ""  # the kind of work of a probe, or of a process that stalled as a whole


class Orders(TypedDict, total=False):
    """Sent with a task, as the annotation NAME."""

    adopt_as: Key  # file the result under this key too
    parts: list[Key]  # the result is a list, whose items are filed under these keys instead
    offer: bool  # ask before filing it
    ask: bool  # for a permit, just before starting
    announce: bool  # and for another, between the user's code and the write
    gate: Literal["first", "each"]  # ask before these of the effects that Python can see
    confine: Literal["whole", "unpacking", "trial"]  # a trial stops short of the task's write
    lasting: list[Key]  # inputs that a confined run must not change
    expect: list[tuple[Key, int | None]]  # the digests that these inputs had before anything read them
    lent: bool  # those inputs are backups, and are made afresh if they have changed
    witness: list[Key]  # report these inputs' digests before starting
    digest: Literal["if cheap", "always"]  # of the result
    receipt: int  # send the result along, if it has at most so many bytes
    keep_outcome: bool  # for AWAIT_END
    instead: bytes  # the pickled outcome of an earlier attempt, which stands for this one


class Findings(TypedDict, total=False):
    """Returned with a task, as the metadata NAME."""

    counts: dict[str, int]
    refused: bool  # it raised InaccurateDecode, and has no result
    confined: bool  # and it had no effect
    steered: bool  # by a TELL, so its time says nothing of its worker
    digest: int
    receipt: bytes  # the pickled result, if it is small and could not be made again


class Pulse(TypedDict):
    """One worker's account of the time since its last pulse."""

    wall: float
    cpu: float
    lag: float  # how late its event loop was for this pulse
    busy: float  # thread seconds spent in tasks
    kind: str  # the prefix of the task that ran longest, or REPEATING if any was
    running: list[tuple[Key, float]]  # with the seconds so far
    cancelled: list[tuple[Key, float]]  # the same for cancelled tasks that still hold a thread
    aside: NotRequired[list[tuple[Key, float]]]  # and for those that have given up their slots
    lost: NotRequired[list[float]]  # the seconds so far of all that have lost to a copy
    strangers: NotRequired[list[Key]]  # those of any kind that came without orders
    unreachable: NotRequired[list[str]]  # the senders of transfers that have failed
    disk_full: NotRequired[bool]  # a shuffle has found it so
    transfers: list[tuple[str, float, float, bool]]  # sender, bytes, seconds, finished
    statuses: NotRequired[list[tuple[Key, Any]]]  # of the running tasks that have a `Listener`


def most_lost(threads: int) -> int:
    """How many attempts that have lost may give up their slots on one worker."""
    return tuning.MAX_LOST * max(threads, 2)
