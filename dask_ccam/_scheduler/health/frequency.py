"""How often tasks meet a straggler."""

from __future__ import annotations

from dataclasses import dataclass

from dask_ccam import _tuning as tuning

PRIOR_PROGRESS = 0.5  # a fault is as likely to strike at any point of a task


@dataclass
class StragglerRate:
    """How often and how late blocks meet a straggler, learned from recent blocks and fading with time."""

    hits: float = 0.0
    lost: float = 0.0  # the sum of those blocks' progress
    blocks: float = 0.0
    updated: float = 0.0

    def _fade(self, now: float) -> float:
        return 0.5 ** (max(0.0, now - self.updated) / tuning.CHANCE_HALF_LIFE)

    def record(self, now: float, hit: bool, progress: float | None = None) -> None:
        fade = self._fade(now) * 0.5 ** (1 / tuning.CHANCE_HALF_LIFE_BLOCKS)
        progress = self.progress(now) if progress is None else min(1.0, max(0.0, progress))
        self.lost = self.lost * fade + hit * progress
        self.hits, self.blocks, self.updated = self.hits * fade + hit, self.blocks * fade + 1, now

    def chance(self, now: float) -> float:
        fade, weight = self._fade(now), tuning.PRIOR_WEIGHT
        return (self.hits * fade + tuning.PRIOR_CHANCE * weight) / (self.blocks * fade + weight)

    def progress(self, now: float) -> float:
        fade = self._fade(now)
        return (self.lost * fade + PRIOR_PROGRESS) / (self.hits * fade + 1)
