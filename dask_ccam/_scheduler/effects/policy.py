"""Whether a task may run twice, given what it is and what its like have done."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from dask_ccam._effects.identity import Identity
from dask_ccam._protocol.messages import AskBefore
from dask_ccam._scheduler.tasks import Siblings


@dataclass(frozen=True, slots=True)
class Hazard:
    """Why a task must not run twice."""

    kind: Literal["effects", "shuffle", "fixed"]  # a fixed task is left to Dask altogether
    reason: str
    remedy: str = ""


EXEMPT = Hazard("fixed", "it is annotated with ccam_rescue=False")
SECEDED = Hazard("fixed", "it has seceded, and may have submitted tasks of its own")
SHUFFLE = Hazard("shuffle", "it is part of a peer-to-peer shuffle")


def hazard(identity: Identity, siblings: Siblings) -> Hazard | None:
    name = identity.name or "its function"
    if identity.exempt:
        return EXEMPT
    if identity.verdict == "effects":
        return Hazard("effects", f"{name} is marked with once()" if identity.declared else f"{name} writes")
    if identity.verdict == "shuffle":
        return SHUFFLE
    if identity.declared:
        return None
    unknown, effect = identity.verdict == "unknown", siblings.effect
    if effect and (unknown or effect[0] == "file"):
        reason = f"{name} may have effects: {effect[1]}"
    elif unknown and not siblings.finished:
        reason = f"{name} may have effects: no task like it has finished yet"
    else:
        return SHUFFLE if identity.shuffles else None
    return Hazard("effects", reason, f"mark {name} with dask_ccam.repeatable if it may run twice at once")


def ask_before(identity: Identity, found: Hazard | None) -> AskBefore | None:
    """When the task's worker must ask for a permit. A task that seems pure may still surprise."""
    if found:
        return "start" if found.kind == "effects" else None
    if identity.declared:
        return None
    return "weak" if identity.verdict == "unknown" else "file"
