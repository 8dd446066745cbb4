"""The promoted matrices: encode one once it has been used enough, and drop it when it is a burden."""

from __future__ import annotations

import math
import pickle
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import dask.config
from dask.typing import Key
from dask.utils import format_bytes, parse_bytes
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._products.marks import ProductTerms
from dask_ccam._promotion import policy
from dask_ccam._promotion.operands import ChunkedMatrix
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._resident.memory import step_bytes
from dask_ccam._resident.scheduler.encoding import Encoding
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.scheme import MatrixScheme, auto_redundancy
from dask_ccam._resident.spec import PROMOTED, CodedSpec, count_domains
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.tasks import Note, TaskRecord

THIN = Note[bool]()  # of a task whose work a promotion would take over
LOOK_UP = "ccam_promoted"  # asks for the name and the view of a matrix's encoding


@dataclass(frozen=True)
class Promotion:
    """The encoding of one matrix."""

    name: str
    encoding: Encoding
    reason: str

    @property
    def is_ready(self) -> bool:
        return all(group.code for group in self.encoding.groups)


def _is_users(client: str) -> bool:
    """The plugin's own claims have names of their own."""
    return not client.startswith(("ccam-", "dask-ccam"))


def _is_persisted(ts: TaskState | None) -> bool:
    return bool(ts and any(_is_users(client.client_key) for client in ts.who_wants or ()))


@dataclass(eq=False)
class Promotions(Part, Extension):
    """Counts the products with each persisted matrix, and keeps the encodings of those that had many."""

    residents: ResidentRegistry

    def __post_init__(self) -> None:
        self.by_matrix: dict[ChunkedMatrix, Promotion] = {}
        self._uses: dict[int, deque[policy.Tally]] = {}  # the cluster's, at the latest uses of each matrix
        self._thin_seconds = 0.0
        self._paused_until = self._next_review = 0.0
        self.handlers = {LOOK_UP: self.boundary.handler(self._look_up)}

    def _look_up(self, matrix: bytes) -> bytes:
        found = self.by_matrix.get(pickle.loads(matrix))
        return pickle.dumps((found.name, found.encoding.view) if found and found.is_ready else None)

    def made(self, ts: TaskState, record: TaskRecord, seconds: float) -> None:
        if THIN in record.notes:
            self._thin_seconds += seconds + tuning.LATENCY

    def used(self, matrix: ChunkedMatrix, terms: ProductTerms, job: JobAccount) -> None:
        chunks = [self.scheduler.tasks.get(key) for key in matrix.all_keys()]
        # Dask does not know the type of what was scattered.
        dense = all(ts and ts.who_has and (ts.type or "numpy.ndarray") == "numpy.ndarray" for ts in chunks)
        if matrix in self.by_matrix or not (dense and all(map(_is_persisted, chunks))):
            return
        uses = self._uses.pop(hash(matrix), None) or deque(maxlen=tuning.PROMOTE_AFTER)
        uses.append(policy.Tally(self._thin_seconds, self.history.useful_seconds))
        self._uses[hash(matrix)] = uses
        if len(self._uses) > tuning.HISTORY:
            del self._uses[next(iter(self._uses))]
        if (
            policy.is_worth_it(uses)
            and monotonic() >= self._paused_until
            and (spec := self._plan(matrix, terms.code))
        ):
            self._promote(matrix, spec, len(uses), terms.patience, job)

    def _memory(self) -> list[policy.Memory]:
        workers = self.scheduler.workers.values()
        return [policy.Memory(ws.memory_limit, ws.nbytes, ws.metrics.get("memory", 0)) for ws in workers]

    def _plan(self, matrix: ChunkedMatrix, code: str) -> CodedSpec | None:
        workers = self.residents.store.workers().responsive
        if len(workers) < policy.MIN_WORKERS:
            return None
        redundancy = auto_redundancy(range(count_domains(workers, 1)))
        limit = parse_bytes(dask.config.get("array.chunk-size"))
        stored = matrix.shape[::-1] if matrix.transposed else matrix.shape
        step = step_bytes(self.residents.store.memory(workers).values())
        scheme = MatrixScheme.dense(stored, code, redundancy, workers, limit, step)
        view, row_bytes = scheme.view(matrix.transposed, matrix.dtype), matrix.inner * matrix.dtype.itemsize
        n = min(scheme.n, count_domains(workers, redundancy))
        sizes = matrix.shape[0] * row_bytes, view.stripe_height * row_bytes
        if not policy.has_room(self._memory(), *sizes, max(1, n - redundancy), n):
            return None
        return CodedSpec(code, redundancy, scheme.n, view, matrix.grid())

    def _promote(
        self, matrix: ChunkedMatrix, spec: CodedSpec, uses: int, patience: float, job: JobAccount
    ) -> None:
        first = matrix.keys[0][0]
        source = first[0] if isinstance(first, tuple) else first
        name = f"{PROMOTED}-{self.side.new_name()[:8]}-{source}"
        dataset = self.residents.create(name, spec, client="", patience=patience, job=job)
        assert isinstance(dataset.original, Encoding)
        size = format_bytes(math.prod(matrix.shape) * matrix.dtype.itemsize)
        reason = f"its {size} were multiplied {uses} times, and the workers have room for coded blocks"
        self.by_matrix[matrix] = Promotion(name, dataset.original, reason)
        self.history.note("", f"{source} is promoted: {reason}", job)

    def last_client_leaves(self, tasks: Sequence[TaskState], client: str) -> None:
        """At once: the keys may come back with other contents, or the cluster may be closing."""
        if self.by_matrix and _is_users(client):
            self._drop_with({ts.key for ts in tasks})

    def input_changed(self, ts: TaskState) -> None:
        self._drop_with({ts.key})

    def _drop_with(self, keys: set[Key]) -> None:
        for matrix in [matrix for matrix in self.by_matrix if not keys.isdisjoint(matrix.all_keys())]:
            self._drop(matrix)

    def tick(self) -> None:
        if not self.by_matrix or (now := monotonic()) < self._next_review:
            return
        pressed = policy.is_pressed(self._memory())
        for matrix, promotion in list(self.by_matrix.items()):
            if not all(_is_persisted(self.scheduler.tasks.get(key)) for key in matrix.all_keys()):
                self._drop(matrix)
            elif pressed or any(group.lost for group in promotion.encoding.groups):
                why = "a worker is short of memory" if pressed else "its blocks are lost"
                self.history.note("", f"{promotion.name} is given up: {why}")
                self._paused_until = now + tuning.LONGEST_PAUSE
                self._drop(matrix)
        self._next_review = now + max(tuning.SLOW_TICK, (monotonic() - now) / tuning.UPKEEP_SHARE)

    def _drop(self, matrix: ChunkedMatrix) -> None:
        self._uses.pop(hash(matrix), None)
        self.defer(partial(self.residents.drop, self.by_matrix.pop(matrix).name))

    def describe(self, snapshot: Snapshot) -> None:
        reasons = {promotion.name: promotion.reason for promotion in self.by_matrix.values()}
        for row in snapshot["residents"]:
            if row["name"] in reasons:
                row["kind"], row["note"] = PROMOTED, reasons[row["name"]]

    def clear(self) -> None:
        self.by_matrix.clear()
        self._uses.clear()

    def leftovers(self) -> list[object]:
        return [*self.by_matrix]
