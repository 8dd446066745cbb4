"""Backups of the smallest results: their receipts, kept for as long as jobs run."""

from __future__ import annotations

from collections import deque

from dask_ccam import _tuning as tuning
from dask_ccam._scheduler.tasks import TaskRecord


class KeptReceipts:
    """With the edges of a stencil's chunks among them, a lost chunk needs none of its neighbours again."""

    def __init__(self) -> None:
        self._records: deque[tuple[TaskRecord, int]] = deque()
        self._bytes = 0

    def keep(self, record: TaskRecord) -> None:
        record.keeps_receipt = True
        self._records.append((record, size := len(record.receipt or b"")))
        self._bytes += size
        self.clear(down_to=tuning.KEPT_RECEIPTS)

    def clear(self, down_to: int = 0) -> None:
        """The oldest go first."""
        while self._bytes > down_to:
            record, size = self._records.popleft()
            record.keeps_receipt, record.old_receipt = False, None
            self._bytes -= size
