"""How a graph layer describes itself to `explain`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from dask.utils import format_bytes

from dask_ccam._protocol.marks import Redundancy


@dataclass(frozen=True)
class Summary:
    """One operation in a graph. Under "auto", `n` and the extra costs are those of one parity a group."""

    name: str
    shape: list[int | None]
    dtype: str
    reason: str  # why it is coded, or why not
    rewritten: bool = False  # it is made of this package's tasks
    coded: bool = False
    rescue: bool = False
    code: str | None = None
    redundancy: Redundancy = 0
    k: int | None = None
    n: int | None = None
    groups: int | None = None
    losses_tolerated: int = 0
    extra_work: float = 0.0  # as a share of the plain operation's
    extra_transfer_bytes: int = 0
    extra_memory_bytes: int = 0
    panels: int | None = None  # for each block
    task_memory_bytes: int | None = None
    kind: str = "product"  # the noun under which the headline counts it
    details: dict[str, str] = field(default_factory=dict)  # further rows, by label

    def rows(self) -> Iterator[tuple[str, str]]:
        """A cost that is 0 has no row."""
        yield "result", f"{tuple(self.shape)} {self.dtype}".strip()
        auto = self.redundancy == "auto"
        yield "coded", f"{('on demand' if auto else 'yes') if self.coded else 'no'}: {self.reason}"
        yield "rescued", "yes" if self.rescue else "no"
        when = ", if every group gets a parity" * auto
        if self.code is not None:
            groups = "" if self.groups is None else f", {self.groups} group{'s' * (self.groups != 1)}"
            yield "code", f"{self.code}, k = {self.k}, n = {self.n}{' with one parity' * auto}{groups}"
            tolerated = f"{self.losses_tolerated}{' in each group' * bool(groups)}"
            yield "losses tolerated", "one for each parity added" if auto else tolerated
        if self.extra_work:
            yield "extra work", f"{self.extra_work:.0%}{when}"
        if self.extra_transfer_bytes:
            yield "extra transfer", f"at most {format_bytes(self.extra_transfer_bytes)}{when}"
        if self.extra_memory_bytes:
            yield "extra memory", f"{format_bytes(self.extra_memory_bytes)} for each group in progress"
        if self.panels is not None:
            yield "panels", f"{self.panels} for each block"
        if self.task_memory_bytes is not None:
            yield "largest task", format_bytes(self.task_memory_bytes)
        yield from self.details.items()


@runtime_checkable
class SelfDescribing(Protocol):
    """A graph layer that `explain` lists."""

    def ccam_summary(self) -> Summary | None:
        """None where the layer has nothing to say."""


def json_shape(shape: Iterable[float]) -> list[int | None]:
    """JSON has no NaN, so an unknown length becomes None."""
    return [None if math.isnan(length) else int(length) for length in shape]
