"""What the client, the scheduler and the workers tell each other about a rechunk."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from dask_ccam._protocol.marks import Mark


class Stretch(NamedTuple):
    """A stretch of one axis of an old chunk, which is `size` long."""

    size: int
    start: int
    stop: int


Region = tuple[Stretch, ...]  # a box inside an old chunk
Slot = tuple[int, int]  # a bundle, and a piece in it


@dataclass(frozen=True)
class RechunkMark(Mark):
    """A new chunk, which the plugin delivers. Its task reads whole old chunks, so it is a last resort."""

    @property
    def decodable(self) -> bool:
        return True


@dataclass(frozen=True)
class Mosaic:
    """How a new chunk is tiled with pieces of old ones."""

    axes: tuple[tuple[Stretch, ...], ...]

    @property
    def grid(self) -> list[int]:
        return [len(spans) for spans in self.axes]

    def regions(self) -> list[Region]:
        return list(product(*self.axes))


class Cut(NamedTuple):
    """What to take from a block: a region of its own, or the bytes at the places of another's region."""

    region: Region
    own: bool
    checked: bool  # a decode reads it, so the block must be as it was when it was coded
    place: int = 0  # of the block in its bundle, if it is a parity


class Recovery(NamedTuple):
    """A piece of chunk `target` of a stripe, as a mix of pieces of k other blocks, by their indices."""

    region: Region
    target: int
    basis: dict[int, Slot]


@dataclass(frozen=True)
class Assembly:
    """Where each piece of a new chunk comes from, in C order."""

    grid: list[int]
    itemsize: int
    pieces: list[Slot | Recovery]


def slices_of(region: Region) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in region)


def chunk_shape(region: Region) -> tuple[int, ...]:
    return tuple(span.size for span in region)


def piece_shape(region: Region) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in region)
