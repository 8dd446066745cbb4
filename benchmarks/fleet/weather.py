"""The faults of a fleet, real or virtual, and when they strike."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from benchmarks.harness.faults import Fault

BROKEN = -1.0  # in place of a device's speed
STALL_FACTOR = 20
KILL_EVERY = 5.0  # seconds
STUCK = 3  # calm times, after which a run is given up
WEATHERS = {
    "calm": "All well",
    "sick": "One device 10x slower",
    "uneven": "Half at half speed",
    "tail": "2% of attempts stall",
    "hang": "One hangs",
    "broken": "One fails",
    "paused": "One paused",
    "freeze": "One frozen",
    "spot": "One killed every 5 s",
}


class Hosts(Protocol):
    """Numbered workers, each with a device."""

    size: int

    def busy(self) -> Sequence[int]: ...
    def set_speed(self, worker: int, speed: float) -> None: ...
    def set_stall_chance(self, chance: float) -> None: ...
    def pause(self, worker: int) -> None: ...
    def freeze(self, worker: int) -> None: ...
    def kill(self, worker: int) -> None: ...


def forecast(hosts: Hosts, weather: str, calm: float, rng: random.Random) -> list[Fault]:
    def strike(fault: Callable[[int], None]) -> Callable[[], None]:
        return lambda: fault(rng.choice(hosts.busy() or range(hosts.size)))

    midway = calm * rng.uniform(0.3, 0.6)
    kills = range(math.floor(STUCK * calm / KILL_EVERY))
    faults: dict[str, list[Fault]] = {
        "calm": [],
        "sick": [(0.3, strike(partial(hosts.set_speed, speed=0.1)))],
        "uneven": [(0.0, partial(hosts.set_speed, worker, 0.5)) for worker in range(0, hosts.size, 2)],
        "tail": [(0.0, partial(hosts.set_stall_chance, 0.02))],
        "hang": [(midway, strike(partial(hosts.set_speed, speed=0.0)))],
        "broken": [(midway, strike(partial(hosts.set_speed, speed=BROKEN)))],
        "paused": [(midway, strike(hosts.pause))],
        "freeze": [(midway, strike(hosts.freeze))],
        "spot": [((number + 0.8) * KILL_EVERY, strike(hosts.kill)) for number in kills],
    }
    return faults[weather]
