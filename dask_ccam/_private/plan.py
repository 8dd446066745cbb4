"""Who may hold a share, and how a private product is cut. Nothing here sees the data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from dask_ccam._codes.secret_sharing import MAX_SHARES, Shape, SharingCode, codes_within, duration
from dask_ccam._protocol.marks import Redundancy

_STEP_RESIDUES = 2**20  # sent at a time, unless that is too shallow for BLAS
_MIN_DEPTH = 384


@dataclass(frozen=True)
class Parties:
    """The workers, least busy first, each with its party. A party never holds two shares."""

    of_worker: Mapping[str, str]
    are_hosts: bool
    memory_limit: int | None

    @classmethod
    def among(cls, workers: Mapping[str, Mapping[str, Any]]) -> Parties:
        """`workers` is what `Client.scheduler_info` says of them."""
        staying = {
            address: info for address, info in workers.items() if info["status"] in ("running", "paused")
        }

        def load(address: str) -> tuple[bool, int]:
            info = staying[address]
            return info["status"] == "paused", info["metrics"].get("task_counts", {}).get("executing", 0)

        are_hosts = len({info["host"] for info in workers.values()}) > 1
        return cls(
            {
                address: staying[address]["host"] if are_hosts else address
                for address in sorted(staying, key=load)
            },
            are_hosts,
            min((info["memory_limit"] for info in staying.values() if info["memory_limit"]), default=None),
        )

    def __len__(self) -> int:
        return len(set(self.of_worker.values()))

    def candidates(self, shares: int) -> dict[str, str]:
        """Whom to ask: two workers to a party and two parties to a share, to pass over a silent one."""
        asked: dict[str, list[str]] = {}
        for address, party in self.of_worker.items():
            asked.setdefault(party, []).append(address)
        return {address: party for party in list(asked)[: 2 * shares] for address in asked[party][:2]}

    def spares(self, colluding: int, redundancy: Redundancy) -> int:
        """Settle the redundancy, and refuse a cluster that is too small for it."""
        least = 2 * colluding + 1
        spares = int(len(self) > least) if redundancy == "auto" else redundancy
        wish = f"colluding={colluding} with redundancy={spares} needs at least {least + spares}"
        if least + spares > MAX_SHARES:
            raise ValueError(f"{wish} workers, and a private product uses at most {MAX_SHARES}")
        if len(self) >= least + spares:
            return spares
        if self.are_hosts:
            raise ValueError(
                f"{wish} hosts, as the workers of one host count together; the cluster has {len(self)}"
            )
        raise ValueError(
            f"{wish} workers; the cluster has {len(self)}. client.wait_for_workers() waits for more."
        )


@dataclass(frozen=True)
class PrivatePlan:
    """A code for one shape of product. Shares are sent in steps along the inner axis, prime by prime."""

    code: SharingCode
    shape: Shape
    spares: int

    @classmethod
    def fastest(cls, shape: Shape, parties: Parties, colluding: int, spares: int) -> PrivatePlan:
        codes = codes_within(min(len(parties), MAX_SHARES) - spares, colluding)
        plans = [cls(code, shape, spares) for code in codes]
        limit = parties.memory_limit
        if not (fitting := [plan for plan in plans if not limit or plan.worker_bytes <= limit / 2]):
            least = min(plan.worker_bytes for plan in plans)
            raise MemoryError(
                f"This product needs {format_bytes(least)} on each worker, "
                f"over half of the memory limit of {format_bytes(limit or 0)}. "
                "Add workers, or multiply fewer rows at a time."
            )
        return min(fitting, key=lambda plan: duration(plan.code, shape, spares))

    @property
    def shares(self) -> int:
        return self.code.needed + self.spares

    @property
    def block_shape(self) -> Shape:
        return self.code.block_shape(self.shape)

    @property
    def depth(self) -> int:
        """How much of a block's inner axis one step holds."""
        rows, inner, columns = self.block_shape
        steps = -(-inner // max(_MIN_DEPTH, _STEP_RESIDUES // (rows + columns)))
        return -(-inner // steps)

    @property
    def worker_bytes(self) -> int:
        rows, _, columns = self.block_shape
        return 20 * (rows * columns + (rows + columns) * self.depth)
