"""Whether a task may get a second copy, and what its first attempt has to ask for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from dask_ccam import _tuning as tuning
from dask_ccam._effects.identity import Identity


@dataclass(frozen=True, slots=True)
class Hazard:
    """Why a task must not get a second copy."""

    # A write can start over once its first attempt is dead. A fixed task is left to Dask altogether.
    kind: Literal["write", "effects", "shuffle", "fixed"]
    reason: str
    remedy: str = ""


_WROTE = re.compile(
    r"\b(writ|wrote|renam|remov|creat|made the folder|changed /|changed a file|SQLite|sent an HTTP)"
)

EXEMPT = Hazard("fixed", "it is annotated with ccam_rescue=False")
SECEDED = Hazard("fixed", "it has seceded, and may have submitted tasks of its own")
SHUFFLE = Hazard("shuffle", "it is part of a peer-to-peer shuffle")


def hazard(identity: Identity, spoiled: str) -> Hazard | None:
    """`spoiled` is what went wrong with an earlier copy, or the effect that the first attempt has had."""
    name = identity.name or "its function"
    if identity.exempt:
        return EXEMPT
    if identity.verdict == "effects":
        why = "is marked with once()" if identity.declared else "writes, and cannot start over"
        return Hazard("effects", f"{name} {why}")
    if spoiled and identity.unknown:
        remedy = f"mark {identity.unknown} with dask_ccam.restartable if it can start over"
        if not _WROTE.search(spoiled):  # two attempts at one file would mix their bytes
            remedy += ", or with dask_ccam.repeatable if it may run twice at once"
        return Hazard("effects", f"{identity.unknown} is not known to be harmless: {spoiled}", remedy)
    if identity.verdict == "restartable":
        return Hazard("write", f"{name} writes")
    if spoiled:
        return Hazard("effects", f"{name} gets no second copy: {spoiled}")
    return SHUFFLE if identity.shuffles else None


def is_library(identity: Identity) -> bool:
    """Whether it is known to leave its inputs alone, and to give the same result again."""
    return not (identity.unknown or identity.declared or identity.verdict == "effects")


def needs_permit(identity: Identity, peers: int, usual_seconds: float | None) -> bool:
    """Unless it is known to be pure, only a task that asks first can be moved off a silent worker."""
    if identity.verdict in ("pure", "shuffle"):
        return False
    short = usual_seconds is not None and usual_seconds <= tuning.SHORT_TASK
    return identity.verdict != "unknown" or peers < tuning.MANY_TASKS or not short


def receipt_limit(peers: int) -> int:
    return max(tuning.SMALLEST_RECEIPT, min(tuning.RECEIPT, tuning.RECEIPTS_OF_A_LAYER // peers))
