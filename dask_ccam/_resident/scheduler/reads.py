"""Choose the race that answers a placeholder, and the encoding that it reads."""

from __future__ import annotations

from collections.abc import Sequence

from dask.typing import Key

from dask_ccam._clock import monotonic
from dask_ccam._protocol.marks import MarkedTask
from dask_ccam._resident.scheduler.dataset import Dataset
from dask_ccam._resident.scheduler.derived import DerivedEncoding
from dask_ccam._resident.scheduler.encoding import Encoding
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.races import ProductRace, ReadRace, ReduceRace, ResidentRace
from dask_ccam._resident.scheduler.replicas import Replicas
from dask_ccam._resident.scheduler.rows import RowBlocks
from dask_ccam._resident.spec import DataLost, EncodingView, ReadRequest


def race_for(
    dataset: Dataset, key: Key, task: MarkedTask, name: str, workers: WorkerSets, plain: bool
) -> ResidentRace:
    """With `plain`, it decodes nothing. Raises `DataLost` or `MemoryError` if the rows cannot be had."""
    request, original = task.arguments[1], dataset.original
    if isinstance(original, Replicas):
        _require(original, range(len(original.groups)), original)
        return ReduceRace(original, key, task, name, workers)
    assert isinstance(original, Encoding)
    if isinstance(request, ReadRequest):
        _require(original, [request.stripe], original)
        return ReadRace(original, key, task, name, workers)
    encoding = _encoding(dataset, original, request.view)
    if encoding is not original and any(encoding.groups[i].lost for i in request.stripes):
        dataset.derived.pop(request.view).close()  # a later product may try again
    _require(encoding, request.stripes, original)
    # A refused decode needs the plain pieces, wherever they are.
    speeds = None if plain or encoding.refusals.is_paused(monotonic()) else dataset.context.store.speeds()
    race = ProductRace(encoding, key, task.mark, name, request, task.arguments[2], workers, speeds)
    if speeds is None:
        race.insist_on_plain()
    return race


def _encoding(dataset: Dataset, original: Encoding, view: EncodingView) -> Encoding:
    if view == original.view:
        return original
    if view not in dataset.derived:
        dataset.derived[view] = DerivedEncoding(original, view)
        dataset.context.wake()
    return dataset.derived[view]


def _require(stored: RowBlocks, needed: Sequence[int], original: RowBlocks) -> None:
    if not any(stored.groups[i].lost for i in needed):
        return
    if shortage := next((group.shortage for group in stored.groups if group.lost and group.shortage), None):
        raise MemoryError(shortage)
    raise DataLost(
        original.describe_loss()
        or f"{stored.context.name} could not be transposed or cast; see the workers' logs"
    )
