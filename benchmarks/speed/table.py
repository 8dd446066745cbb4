"""How a result reads."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    """One measure, of which less is better. The target is a bound on `ours / theirs`."""

    work: str
    ours: float
    peer: str
    theirs: float
    at_most: float | None
    unit: str = "s"
    excused: bool = False  # the target has an alternative, on another line, which is met

    @property
    def met(self) -> bool:
        return self.at_most is None or self.ours <= self.at_most * self.theirs

    def __str__(self) -> str:
        target = "" if self.at_most is None else f"{self.at_most:.3g}"
        verdict = target and ("met" if self.met else "other met" if self.excused else "MISSED")
        ours, theirs = (f"{value:.4g} {self.unit}" for value in (self.ours, self.theirs))
        return _format(self.work, ours, self.peer, theirs, f"{self.ours / self.theirs:.3f}", target, verdict)


def _format(*cells: str) -> str:
    return "{:<46} {:>11}  {:<22} {:>11} {:>7} {:>8}  {}".format(*cells).rstrip()


HEADER = _format("Work", "dask_ccam", "Peer", "", "Ratio", "At most", "")
