"""How often tasks meet a straggler."""

from __future__ import annotations

from dataclasses import dataclass

PRIOR_CHANCE = 0.005
PRIOR_WEIGHT = 10.0
PRIOR_PROGRESS = 0.5
HALF_LIFE_SECONDS = 120.0
HALF_LIFE_BLOCKS = 40.0


@dataclass
class StragglerRate:
    """How often and how late blocks meet a straggler, learned from recent blocks and fading with time."""

    hits: float = 0.0
    lost: float = 0.0  # the sum of those blocks' progress
    blocks: float = 0.0
    updated: float = 0.0

    def _fade(self, now: float) -> float:
        return 0.5 ** (max(0.0, now - self.updated) / HALF_LIFE_SECONDS)

    def record(self, now: float, hit: bool, progress: float | None = None) -> None:
        fade = self._fade(now) * 0.5 ** (1 / HALF_LIFE_BLOCKS)
        progress = self.progress(now) if progress is None else min(1.0, max(0.0, progress))
        self.lost = self.lost * fade + hit * progress
        self.hits, self.blocks, self.updated = self.hits * fade + hit, self.blocks * fade + 1, now

    def chance(self, now: float) -> float:
        fade = self._fade(now)
        return (self.hits * fade + PRIOR_CHANCE * PRIOR_WEIGHT) / (self.blocks * fade + PRIOR_WEIGHT)

    def progress(self, now: float) -> float:
        fade = self._fade(now)
        return (self.lost * fade + PRIOR_PROGRESS) / (self.hits * fade + 1)
