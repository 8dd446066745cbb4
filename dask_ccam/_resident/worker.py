"""What workers run for resident data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from scipy.sparse import block_array, csr_array, issparse

from dask_ccam._codes.storage import Block, encode_stripe
from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._codes.storage_product import Partial, decode_product, multiply_block
from dask_ccam._events import checkpoint
from dask_ccam._resident.parity import ParityBundle
from dask_ccam._resident.spec import DataLost, ProductRequest, ReduceRequest
from dask_ccam._worker.fingerprint import fingerprint

_DENSE = (np.ndarray, np.memmap)


def placeholder(*_: object) -> NoReturn:
    raise RuntimeError(
        "Resident data can only be computed by the cluster that holds it, with dask_ccam installed there. "
        "This task was run by another scheduler, or after uninstall()."
    )


def export(block: Any) -> Any:
    """The block under a key of its own. Fetching the resident key would leave a replica of it behind."""
    return block


def cut(chunk: Any, rows: slice, columns: slice, transposed: bool, dtype: np.dtype) -> Any:
    if issparse(chunk):
        # A copy, because SciPy sorts and merges the entries of what it converts in place.
        return csr_array(chunk.T if transposed else chunk, copy=True)[rows, columns].astype(dtype)
    _require_dense(chunk, "the array to encode")
    part = (chunk.T if transposed else chunk)[rows, columns]
    return part.astype(dtype, order="C", copy=part.size < chunk.size)


def assemble(parts: list[list[Any]], shape: tuple[int, int]) -> Any:
    if len(parts) == len(parts[0]) == 1:
        stripe = parts[0][0]
    elif any(issparse(part) for row in parts for part in row):
        stripe = block_array([list(map(csr_array, row)) for row in parts], format="csr")
    else:
        stripe = np.block(parts)
    if stripe.shape != shape:
        raise ValueError(f"the array's chunks do not have their declared sizes: {stripe.shape} for {shape}")
    return stripe


def encode(stripe: np.ndarray, code: StripeCode, indices: list[int]) -> dict[int, Block]:
    return dict(zip(indices, encode_stripe(stripe, code, indices)))


def chunk_as_block(chunk: np.ndarray, index: int, dtype: np.dtype, digest: int | None) -> Block:
    if digest is not None and fingerprint(chunk) != digest:
        raise DataLost("a task has changed a persisted chunk in place, which an encoded matrix shares")
    return Block(index, np.require(np.asarray(chunk), dtype, ["C", "A"]))


def store_block(block: Block | ParityBundle) -> Block | ParityBundle:
    return block.detached()


def store_partition(arrays: Sequence[np.ndarray], height: int) -> tuple[np.ndarray, ...]:
    for array in arrays:
        if array.shape[0] != height:
            raise ValueError(f"a chunk has {array.shape[0]} rows, but {height} were declared")
    return tuple(array.copy() for array in arrays)


def _require_dense(chunk: object, what: str) -> None:
    """Dask takes an array's word for the type of its chunks, and readers of netCDF return masked ones."""
    if isinstance(chunk, np.ma.MaskedArray):
        raise TypeError(f"{what} has masked chunks. Fill it first, as with dask.array.ma.filled(x, 0).")
    if type(chunk) not in _DENSE:
        raise TypeError(f"{what} needs chunks that are NumPy arrays, not {type(chunk).__name__}")


@dataclass(frozen=True)
class Message:
    """One worker's share of a product: (stripe, its block times x) for each block that it holds."""

    partials: list[tuple[int, Partial]]

    def __sizeof__(self) -> int:
        return sum(partial.values.nbytes for _, partial in self.partials)


def join_operand(chunks: list[np.ndarray], transposed: bool) -> np.ndarray:
    """The other operand of a product, from its chunks along the inner axis."""
    for chunk in chunks:
        _require_dense(chunk, "the other operand")
    return np.concatenate([chunk.T if transposed else chunk for chunk in chunks])


def multiply(stripes: list[int], blocks: list[Block], x: np.ndarray, dtype: np.dtype) -> Message:
    _require_dense(x, "the other operand")
    x = np.require(np.asarray(x), requirements="A").reshape(len(x), -1)
    partials = []
    for stripe, block in zip(stripes, blocks):
        checkpoint()
        partials.append((stripe, multiply_block(block, x, dtype)))
    return Message(partials)


def multiply_one_more(
    x: np.ndarray, dtype: np.dtype, done: Message | None, stripe: int, block: Block
) -> Message:
    return Message([*(done.partials if done else ()), *multiply([stripe], [block], x, dtype).partials])


def decode(
    messages: list[Message],
    request: ProductRequest,
    bases: dict[int, tuple[StripeCode, list[int]]],
    shape: tuple[int, ...],
) -> np.ndarray | list[np.ndarray]:
    partials = {(s, partial.index): partial for message in messages for s, partial in message.partials}
    spans = request.view.stripes[request.stripes.start : request.stripes.stop]
    top, columns = spans[0].start, messages[0].partials[0][1].values.shape[1]
    out = np.empty((spans[-1].stop - top, columns), request.dtype)
    for stripe, span in zip(request.stripes, spans):
        code, basis = bases[stripe]
        decode_product([partials[stripe, i] for i in basis], code, out[span.start - top : span.stop - top])
    if request.parts:
        parts = (out[rows.start - top : rows.stop - top] for rows in request.parts)
        return [(part.T if request.flip else part).copy() for part in parts]
    return (out.T if request.flip else out).reshape(shape)


def map_partitions(
    request: ReduceRequest, partitions: list[tuple[np.ndarray, ...]], *args: Any
) -> np.ndarray:
    def results() -> Iterator[np.ndarray]:
        for partition in partitions:
            checkpoint()
            value = request.func(*map(_read_only, partition), *map(_read_only, args))
            result = np.asarray(np.ma.filled(value, 0))
            if request.shape not in (None, result.shape):
                raise ValueError(
                    f"map_reduce expected func to return the shape {request.shape} for every partition, "
                    f"but got {result.shape}"
                )
            yield result

    return add_up(results(), request.dtype)


def map_one_more(
    request: ReduceRequest,
    args: Sequence[Any],
    total: np.ndarray | None,
    _: int,
    partition: tuple[np.ndarray, ...],
) -> np.ndarray:
    term = map_partitions(request, [partition], *args)
    return term if total is None else add_up([total, term], request.dtype)


def _read_only(value: Any) -> Any:
    """A function that changed its partition would make the copies differ."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def add_up(terms: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    total = None
    for term in terms:
        if total is None:
            total = term.astype(dtype, casting="same_kind")
        elif term.shape != total.shape:
            raise ValueError(f"map_reduce cannot add results of shapes {total.shape} and {term.shape}")
        elif dtype.names:
            for name in dtype.names:
                total[name] += term[name]
        else:
            np.add(total, term, out=total, dtype=dtype)
    assert total is not None
    return total
