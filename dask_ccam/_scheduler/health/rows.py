"""What the report says of each worker."""

from __future__ import annotations

import statistics

from dask_ccam._protocol.snapshot import Latency, WorkerRow
from dask_ccam._scheduler.health.profiles import Profile, Profiles


def _latency(profile: Profile) -> Latency:
    times = sorted(profile.latencies)
    if not times:
        return Latency(count=profile.tasks, median=None, p95=None, max=None)
    p95 = times[int(0.95 * len(times))]
    return Latency(count=profile.tasks, median=statistics.median(times), p95=p95, max=times[-1])


def worker_rows(profiles: Profiles) -> dict[str, WorkerRow]:
    bandwidths = profiles.links.bandwidths()
    return {
        address: WorkerRow(
            name=profile.name,
            state=profile.state,
            reason=profile.reason,
            speed=0.0 if profile.state == "unresponsive" else profile.speed,
            silence=profile.silence,
            bandwidth=bandwidths.get(address),
            latency=_latency(profile),
            rescued_tasks=profile.rescued_tasks,
        )
        for address, profile in profiles.workers.items()
    }
