"""What workers run for persisted collections: compute a stripe's parity, and rebuild a chunk from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any, NoReturn

import numpy as np

from dask_ccam._codes.bytewise import decode_shard, encode_shard
from dask_ccam._resident.packing import Checksum, PackedChunk, checksum, join, pack
from dask_ccam._resident.spec import DataLost


@dataclass(frozen=True)
class ChunkManifest:
    """What turns a chunk's decoded bytes into the chunk, and shows that they are right."""

    skeleton: bytes
    checksums: list[Checksum]


@dataclass(frozen=True)
class ParityBlock:
    """One parity of a stripe of chunks, with the manifest of each."""

    data: np.ndarray
    manifests: list[ChunkManifest]

    def __sizeof__(self) -> int:
        return self.data.nbytes + sum(len(manifest.skeleton) for manifest in self.manifests)


@dataclass(frozen=True)
class ParityBundle:
    """What is stored under one key: a parity of each stripe that one job has coded."""

    blocks: list[ParityBlock]

    def __sizeof__(self) -> int:
        return sum(block.__sizeof__() for block in self.blocks)

    def detached(self) -> ParityBundle:
        """It is no view of anything, and no kernel needs it aligned."""
        return self


def pack_each(*chunks: Any) -> list[PackedChunk]:
    return list(map(pack, chunks))


def encode_bundles(
    packed: list[list[PackedChunk]], stripes: list[list[int]], indices: list[int]
) -> dict[int, ParityBundle]:
    """`stripes` has the places of their chunks among all that are packed."""
    chunks = list(chain.from_iterable(packed))
    coded = [encode_parity([chunks[place] for place in places], indices) for places in stripes]
    return {i: ParityBundle([parities[i] for parities in coded]) for i in indices}


def unbundle(place: int, bundle: ParityBundle) -> ParityBlock:
    return bundle.blocks[place]


def encode_parity(chunks: list[PackedChunk], indices: list[int]) -> dict[int, ParityBlock]:
    manifests = [ChunkManifest(chunk.skeleton, list(map(checksum, chunk.parts))) for chunk in chunks]
    originals = [_concatenate(chunk.parts) for chunk in chunks]
    return {i: ParityBlock(encode_shard(originals, i), manifests) for i in indices}


def rebuild_chunk(indices: list[int], blocks: list[PackedChunk | ParityBlock], target: int) -> Any:
    """Chunk `target` of a stripe, from its blocks of those indices. Chunks that have changed are left out."""
    manifests = next(block.manifests for block in blocks if isinstance(block, ParityBlock))
    k, wanted = len(manifests), manifests[target]
    edges = [0, *accumulate(length for length, _ in wanted.checksums)]
    for trusting in (True, False):  # the result's checksum alone usually shows that all is well
        found = {
            i: block.data if isinstance(block, ParityBlock) else _as_coded(block, manifests[i], trusting)
            for i, block in zip(indices, blocks)
        }
        shards = {i: shard for i, shard in found.items() if shard is not None}
        if len(shards) >= k or not edges[-1]:
            decoded = decode_shard(shards, k, target, edges[-1]) if edges[-1] else np.empty(0, np.uint8)
            parts = [decoded[start:stop] for start, stop in pairwise(edges)]
            if list(map(checksum, parts)) == wanted.checksums:
                return join(wanted.skeleton, parts if len(parts) == 1 else [part.copy() for part in parts])
    raise DataLost(
        "a task has changed other chunks of its stripe in place, so the parity no longer fits them"
    )


def _as_coded(chunk: PackedChunk, manifest: ChunkManifest, trusting: bool) -> np.ndarray | None:
    """The bytes of this chunk that went into the parity, if it still has them."""
    if trusting and len(chunk.parts) == len(manifest.checksums) == 1:
        return chunk.parts[0]
    parts = {checksum(part): part for part in chunk.parts}
    if not parts.keys() >= set(manifest.checksums):
        return None
    return _concatenate([parts[each] for each in manifest.checksums])


def _concatenate(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.uint8), *parts])


def fetch(*chunks: Any) -> bool:
    """Running this leaves a replica of the chunks on the worker."""
    return True


def lost_chunk(message: str) -> NoReturn:
    """The task of a chunk while it is being rebuilt. It runs only if nothing can do that any more."""
    raise DataLost(message)
