"""See through transposed operands, so that `x.T @ x` reads the chunks of `x` and nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer

from dask_ccam._products.client.contraction import Contraction, Factor


def read_through_transposes(contraction: Contraction, layers: Mapping[str, Layer]) -> Contraction:
    """The same contraction, on the arrays that its operands are transposes of."""
    left, right = (_origin(factor, layers) for factor in (contraction.left, contraction.right))
    return replace(contraction, left=left, right=right)


def _origin(factor: Factor, layers: Mapping[str, Layer]) -> Factor:
    operand = factor.operand
    layer = layers.get(operand.name)
    # An annotated step has been told where or how to run, so it stays.
    if type(layer) is not Blockwise or layer.annotations or layer.io_deps or len(layer.indices) != 1:
        return factor
    source, indices = layer.indices[0]
    if not isinstance(source, str) or source not in layers or indices is None:
        return factor
    if layer.output != operand.name or sorted(indices) != sorted(layer.output_indices):
        return factor
    axes = tuple(map(indices.index, layer.output_indices))
    transposes = layer.task.func is np.transpose and layer.task.kwargs == {"axes": axes}
    # `cov` conjugates whatever it is given.
    conjugates_reals = (
        layer.task.func is np.conjugate
        and not layer.task.kwargs
        and indices == layer.output_indices
        and operand.dtype.kind == "f"
        and str((layers[source].collection_annotations or {}).get("dtype")) == str(operand.dtype)
    )
    if not (transposes or conjugates_reals):
        return factor
    order = [layer.output_indices.index(index) for index in indices]
    operand = replace(operand, name=source, chunks=tuple(operand.chunks[axis] for axis in order))
    return _origin(Factor(operand, tuple(factor.labels[axis] for axis in order)), layers)
