"""The planner: a pure function from a product and the user's settings to panels and groups."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from dask.utils import format_bytes

from dask_ccam._codes import refusal
from dask_ccam._products.client.product import Block, Product
from dask_ccam._protocol.marks import Redundancy

MAX_PANEL_LENGTH = 32
MAX_GROUP_BLOCKS = 8
# Few blocks are cut into more panels, until a product has this many tasks to spread over the workers.
_ENOUGH_TASKS = 16
# Moving less than this between workers costs less than scheduling another task.
_NEGLIGIBLE_BYTES = 2**20
# A decode holds a whole group, so large blocks get smaller groups.
GROUP_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Settings:
    """What the user has chosen, as read on the client when an array is built."""

    code: str = "rkrp"
    redundancy: Redundancy = "auto"
    rescue: bool = True
    enabled: bool = True
    panel_bytes: int = 64 * 2**20
    task_bytes: int | None = None
    lost: tuple[int, ...] = ()  # by testing.lose_blocks
    rewrites: bool = field(default=True, compare=False, repr=False)  # Dask's own products
    promotes: bool = field(default=False, compare=False, repr=False)  # see `ProductTerms`
    patience: float = field(default=0.0, compare=False, repr=False)  # likewise
    arrival: object = field(default=None, compare=False, repr=False)  # see `Terms`

    @property
    def parities(self) -> int:
        """The parities that a group must have room for."""
        return 1 if self.redundancy == "auto" else self.redundancy


@dataclass(frozen=True)
class PlannedGroup:
    """The indices of a rectangle of output blocks that is coded together."""

    stack: Block
    rows: range
    columns: range

    @property
    def k(self) -> int:
        return len(self.rows) * len(self.columns)

    @property
    def blocks(self) -> list[list[Block]]:
        return [[(*self.stack, i, j) for j in self.columns] for i in self.rows]


@dataclass(frozen=True)
class Plan:
    """How a product is cut into panels and groups."""

    product: Product
    settings: Settings
    panel_length: int  # in inner chunks, at most
    group_shape: tuple[int, int]
    redundancy: Redundancy  # 0 where the product cannot be coded
    reason: str  # why it cannot, or ""
    mirrored: bool  # blocks below the diagonal are the transposes of those above it

    @property
    def panels(self) -> list[tuple[int, ...]]:
        """The inner chunks of each panel, the same for every block and as even as can be."""
        inner = self.product.inner
        count = math.ceil(len(inner) / self.panel_length)
        bounds = [len(inner) * panel // count for panel in range(count + 1)]
        return [inner[start:stop] for start, stop in itertools.pairwise(bounds)]

    @property
    def lost(self) -> tuple[int, ...]:
        return self.settings.lost if self.redundancy else ()

    @property
    def panel_memory(self) -> int:
        return _panel_memory(self.product, max(map(len, self.panels)))

    @property
    def group_memory(self) -> int:
        return _group_memory(self.product, self.group_shape, max(map(len, self.panels)))

    def sums_triangles(self, block: Block) -> bool:
        """Whether the block is symmetric, and its partial sums are worth halving for their transfers."""
        product = self.product
        if not product.symmetric or block[0] != block[1] or len(product.inner) <= self.panel_length:
            return False
        size = product.chunks[0][block[0]] ** 2 * product.partial_dtype.itemsize  # NaN if unknown
        return product.left.kind == "numpy" and product.dtype != object and size >= _NEGLIGIBLE_BYTES

    def group_of(self, block: Block) -> PlannedGroup:
        rows, columns = (
            range(start := index - index % size, min(start + size, count))
            for index, size, count in zip(block[-2:], self.group_shape, self.product.grid[-2:])
        )
        return PlannedGroup(block[:-2], rows, columns)

    def groups(self) -> Iterator[PlannedGroup]:
        steps = (1,) * (len(self.product.grid) - 2) + self.group_shape
        corners = itertools.product(*(range(0, n, step) for n, step in zip(self.product.grid, steps)))
        return map(self.group_of, corners)


def plan(product: Product, settings: Settings) -> Plan:
    """Raises MemoryError if not even the smallest tasks fit in `settings.task_bytes`."""
    if settings.task_bytes is not None:
        require_room(product, settings.task_bytes, "ccam.task-memory")
    # A promised redundancy needs whole rectangles of blocks, which mirroring would cut.
    mirrored = (
        product.symmetric
        and product.left.kind in ("numpy", "cupy")
        and product.dtype != object
        and product.grid[-1] > 1
        and settings.redundancy in ("auto", 0)
    )
    blocks = product.grid[-1] * (product.grid[-1] + 1) // 2 if mirrored else math.prod(product.grid)
    length = _panel_length(product, settings, blocks)
    shape, reason = (1, 1), _why_uncodable(product, settings)
    if not reason:
        shape, reason = _group_shape(product, settings, length)
    return Plan(product, settings, length, shape, 0 if reason else settings.redundancy, reason, mirrored)


def smallest_task(product: Product) -> int:
    """The bytes that multiplying one pair of chunks takes."""
    left, right = _dense_chunk_bytes(product)
    both_sparse = product.left.kind == product.right.kind == "sparse"
    return left + right + (0 if both_sparse else product.block_bytes)


def require_room(product: Product, limit: int, limit_name: str) -> None:
    if (need := smallest_task(product)) > limit:
        left, right = _dense_chunk_bytes(product)
        raise MemoryError(
            f"The smallest task of this product holds {format_bytes(need)} (chunks of {format_bytes(left)} "
            f"and {format_bytes(right)}, a result of {format_bytes(need - left - right)}), but {limit_name} "
            f"is {format_bytes(limit)}. Use smaller chunks."
        )


def _dense_chunk_bytes(product: Product) -> tuple[int, int]:
    """A sparse chunk's size is unknown, and no ground for a refusal."""
    left, right = product.chunk_bytes
    return (0 if product.left.kind == "sparse" else left, 0 if product.right.kind == "sparse" else right)


def _panel_memory(product: Product, length: int) -> int:
    pair = sum(_dense_chunk_bytes(product))
    return smallest_task(product) + (length - 1) * pair


def _group_memory(product: Product, shape: tuple[int, int], length: int) -> int:
    """The largest of a decode and the encodes of one panel, each with its result."""
    left, right = _dense_chunk_bytes(product)
    rows, columns = shape
    decode = (rows * columns + 1) * product.block_bytes
    return max(decode, (rows + 1) * left, (columns + 1) * right, _panel_memory(product, length))


def _panel_length(product: Product, settings: Settings, blocks: int) -> int:
    chunk, pair = max(product.chunk_bytes), max(sum(product.chunk_bytes), 1)
    if chunk >= max(_NEGLIGIBLE_BYTES, 8 * product.block_bytes):
        return 1  # the partial results are far cheaper to move than the chunks are to gather
    # Each further panel costs a partial result, so a panel may always hold as much as two of those.
    budget = max(settings.panel_bytes, 2 * product.block_bytes)
    by_tasks = math.ceil(len(product.inner) / math.ceil(_ENOUGH_TASKS / max(blocks, 1)))
    length = max(1, min(MAX_PANEL_LENGTH, budget // pair, by_tasks))
    while length > 1 and settings.task_bytes and _panel_memory(product, length) > settings.task_bytes:
        length -= 1
    return length


def _why_uncodable(product: Product, settings: Settings) -> str:
    operands = product.left, product.right
    kinds = {operand.kind for operand in operands}
    if not settings.enabled:
        return "ccam.enabled is false"
    if settings.redundancy == 0:
        return "the redundancy is 0"
    if not product.flops:
        return "it is empty"
    if any(operand.has_unknown_chunks for operand in operands):
        return "its chunk sizes are unknown"
    if any(dtype.kind not in "biufc" for dtype in (product.dtype, product.left.dtype, product.right.dtype)):
        return "its chunks hold objects"
    if foreign := kinds - {"numpy", "cupy", "sparse"}:
        return f"it has {min(foreign)} chunks"
    if kinds == {"sparse"}:
        return "both operands are sparse, and mixing sparse chunks would fill them in"
    if settings.redundancy == "auto" and settings.rescue and product.grid[-2:] == (1, 1):
        return "a parity of a single block is a copy of it, and rescue makes one when it is needed"
    return ""


def _group_shape(product: Product, settings: Settings, length: int) -> tuple[tuple[int, int], str]:
    """The shape that gives the fewest groups, and so the fewest parities; or why there is none."""
    height, width = product.grid[-2:]
    # Sparse chunks are never mixed, so only the dense side is coded.
    most_rows = 1 if product.left.kind == "sparse" else min(height, MAX_GROUP_BLOCKS)
    most_columns = 1 if product.right.kind == "sparse" else min(width, MAX_GROUP_BLOCKS)
    shapes = [
        (rows, columns)
        for rows in range(1, most_rows + 1)
        for columns in range(1, min(most_columns, MAX_GROUP_BLOCKS // rows) + 1)
    ]

    def cost(shape: tuple[int, int]) -> tuple[int, int, int]:
        rows, columns = shape
        return math.ceil(height / rows) * math.ceil(width / columns), rows * columns, rows + columns

    reason = ""
    for rows, columns in sorted(shapes, key=cost):
        need = _group_memory(product, (rows, columns), length)
        if settings.task_bytes is None:
            if rows * columns > 2 and need > GROUP_BYTES:
                continue
        elif need > settings.task_bytes:
            limit = format_bytes(settings.task_bytes)
            reason = f"coding it takes tasks of {format_bytes(need)}, but ccam.task-memory is {limit}"
            continue
        edges = itertools.product({rows, height % rows or rows}, {columns, width % columns or columns})
        refusals = (refusal(settings.code, *edge, settings.parities, product.dtype) for edge in sorted(edges))
        if not (reason := next(filter(None, refusals), "")):
            return (rows, columns), ""
    return (1, 1), reason
