"""What workers run for a rechunk: cut pieces where the blocks are, and join them into a new chunk."""

from __future__ import annotations

import io
import math
import pickle
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from dask.array.chunk import getitem
from dask.array.core import concatenate_shaped
from dask.sizeof import sizeof

from dask_ccam._codes import InaccurateDecode
from dask_ccam._codes.bytewise import decode_shard
from dask_ccam._rechunk.spec import (
    Assembly,
    Cut,
    Mosaic,
    Recovery,
    Region,
    chunk_shape,
    piece_shape,
    slices_of,
)
from dask_ccam._resident.packing import Checksum, checksum, raw_bytes
from dask_ccam._resident.parity import ChunkManifest, ParityBundle

_LONGEST_SKELETON = 2**16  # of a plain array, whose dtype may have many fields

_checksums: dict[int, tuple[weakref.ref[np.ndarray], str, Checksum]] = {}


class ChunkFacts(NamedTuple):
    """What tells a plain chunk from any other."""

    dtype: np.dtype
    shape: tuple[int, ...]
    checksum: Checksum


class Piece(NamedTuple):
    """A part of a block. That of a plain chunk travels as bytes, since a pickle may swap them."""

    data: Any
    layout: tuple[np.dtype, tuple[int, ...]] | None = None  # if the data is to be viewed so
    facts: ChunkFacts | None = None  # of the whole chunk as it is now
    stripe: Sequence[ChunkFacts | None] = ()  # of each chunk that went into a parity


@dataclass(frozen=True)
class CutPieces:
    """What one worker sends for one new chunk."""

    pieces: list[Piece]

    def __sizeof__(self) -> int:
        return sum(sizeof(piece.data) for piece in self.pieces)


def join_chunks(mosaic: Mosaic, *chunks: Any) -> Any:
    """A new chunk from whole old ones, for when there is no plugin to deliver it."""
    pieces = [chunk[slices_of(region)] for chunk, region in zip(chunks, mosaic.regions())]
    return concatenate_shaped(pieces, mosaic.grid)


def cut_pieces(cuts: Sequence[Cut], itemsize: int, epoch: str, *blocks: Any) -> CutPieces:
    """A chunk's checksum is taken once in an `epoch`."""
    return CutPieces([_cut(block, cut, itemsize, epoch) for block, cut in zip(blocks, cuts)])


def join_pieces(assembly: Assembly, *bundles: CutPieces) -> Any:
    arrays = []
    for source in assembly.pieces:
        if isinstance(source, Recovery):
            basis = {i: bundles[bundle].pieces[place] for i, (bundle, place) in source.basis.items()}
            piece = _recover(source, basis, assembly.itemsize)
        else:
            piece = bundles[source[0]].pieces[source[1]]
        arrays.append(
            np.ndarray(piece.layout[1], piece.layout[0], piece.data) if piece.layout else piece.data
        )
    return concatenate_shaped(arrays, assembly.grid)


def _cut(block: Any, cut: Cut, itemsize: int, epoch: str) -> Piece:
    if isinstance(block, ParityBundle) and not cut.own:
        block = block.blocks[cut.place]
        stripe = list(map(_facts_when_coded, block.manifests))
        return Piece(_bytes_at(block.data, cut.region, itemsize), stripe=stripe)
    if type(block) is not np.ndarray or block.dtype.hasobject:
        return Piece(getitem(block, slices_of(cut.region)) if cut.own else None)
    shape = chunk_shape(cut.region)
    alike = (block.ndim, block.shape[1:], block.itemsize) == (len(shape), shape[1:], itemsize)
    facts = None
    if cut.checked and (not cut.own or (alike and len(block) == shape[0])):
        facts = ChunkFacts(block.dtype, block.shape, _checksum_in(epoch, block))
    if cut.own or alike:
        part = block[slices_of(cut.region)]
        return Piece(raw_bytes(part), (part.dtype, part.shape), facts)
    return Piece(_bytes_at(raw_bytes(block), cut.region, itemsize), facts=facts)


def _bytes_at(data: np.ndarray, region: Region, itemsize: int) -> np.ndarray:
    """The bytes where another chunk has this region. Short data ends in zeros, which may be left out."""
    row_shape, (rows, *box) = (*chunk_shape(region)[1:], itemsize), slices_of(region)
    row_bytes = math.prod(row_shape)
    data = data[rows.start * row_bytes : rows.stop * row_bytes]
    whole = len(data) - len(data) % row_bytes
    parts = [data[:whole]]
    if whole < len(data):
        parts.append(np.pad(data[whole:], (0, whole + row_bytes - len(data))))
    return np.concatenate([part.reshape(-1, *row_shape)[:, *box] for part in parts]).ravel()


def _checksum_in(epoch: str, chunk: np.ndarray) -> Checksum:
    identity = id(chunk)
    if (known := _checksums.get(identity)) is None or known[0]() is not chunk or known[1] != epoch:
        reference = weakref.ref(chunk, lambda _: _checksums.pop(identity, None))
        known = _checksums[identity] = reference, epoch, checksum(raw_bytes(chunk))
    return known[2]


class _Part(NamedTuple):
    """What a skeleton says of a part that it leaves out."""

    reference: tuple[Any, ...]


class _SkeletonReader(pickle.Unpickler):
    """Reads a skeleton without its parts."""

    def persistent_load(self, reference: tuple[Any, ...]) -> _Part:
        return _Part(reference)


@lru_cache(maxsize=256)
def _plain_layout(skeleton: bytes) -> tuple[np.dtype, tuple[int, ...]] | None:
    try:
        found = _SkeletonReader(io.BytesIO(skeleton)).load()
    except Exception:  # an object that cannot do without its parts
        return None
    return found.reference[2:4] if isinstance(found, _Part) and found.reference[1] == "array" else None


def _facts_when_coded(manifest: ChunkManifest) -> ChunkFacts | None:
    plain = len(manifest.checksums) == 1 and len(manifest.skeleton) <= _LONGEST_SKELETON
    layout = _plain_layout(manifest.skeleton) if plain else None
    return ChunkFacts(*layout, manifest.checksums[0]) if layout else None


def _recover(recovery: Recovery, basis: dict[int, Piece], itemsize: int) -> Piece:
    stripe, region = basis[max(basis)].stripe, recovery.region
    lost = stripe[recovery.target]
    if lost is None or (lost.shape, lost.dtype.itemsize) != (chunk_shape(region), itemsize):
        raise InaccurateDecode("the chunk is not the plain array that was declared")
    if any(piece.facts is None or piece.facts != stripe[i] for i, piece in basis.items() if i < len(stripe)):
        raise InaccurateDecode("another chunk of the stripe is no plain array, or was changed in place")
    shards, shape = {i: piece.data for i, piece in basis.items()}, piece_shape(region)
    data = decode_shard(shards, len(stripe), recovery.target, math.prod(shape) * itemsize)
    return Piece(data, (lost.dtype, shape))
