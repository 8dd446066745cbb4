"""`dask_ccam.explain`."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from dask.array.core import Array
from dask.utils import format_bytes

from dask_ccam._api.options import read_settings
from dask_ccam._api.rewrite import EXPRESSION_ARRAYS, unwrap
from dask_ccam._products.client.costs import parity_costs
from dask_ccam._products.client.layer import ProductLayer
from dask_ccam._products.client.plan import Plan
from dask_ccam._products.client.rewrite import Verdict, judge_all
from dask_ccam._protocol.marks import Redundancy


@dataclass(frozen=True)
class ProductSummary:
    """Under a redundancy of "auto", `n` and the extra costs are those of one parity in every group."""

    name: str
    shape: list[int | None]
    dtype: str
    reason: str
    rewritten: bool = False  # it is made of this package's tasks
    coded: bool = False
    rescue: bool = False
    code: str | None = None
    redundancy: Redundancy = 0
    k: int | None = None
    n: int | None = None
    groups: int | None = None
    losses_tolerated: int = 0
    extra_work: float = 0.0  # as a share of the plain product's
    extra_transfer_bytes: int = 0
    extra_memory_bytes: int = 0
    panels: int | None = None  # for each block
    task_memory_bytes: int | None = None

    def rows(self) -> Iterator[tuple[str, str]]:
        yield "result", f"{tuple(self.shape)} {self.dtype}"
        yield "coded", f"{'yes' if self.coded else 'no'}: {self.reason}"
        if self.code is not None:
            auto = self.redundancy == "auto"
            groups = f"{self.groups} group{'' if self.groups == 1 else 's'}"
            yield "code", f"{self.code}, k = {self.k}, n = {self.n}{' with one parity' * auto}, {groups}"
            tolerated = "one for each parity added" if auto else f"{self.losses_tolerated} in each group"
            yield "losses tolerated", tolerated
            when = ", if every group gets a parity" * auto
            yield "extra work", f"{self.extra_work:.0%}{when}"
            yield "extra transfer", f"at most {format_bytes(self.extra_transfer_bytes)}{when}"
            yield "extra memory", f"{format_bytes(self.extra_memory_bytes)} for each group in progress"
        if self.task_memory_bytes is not None:
            yield "rescue", "on" if self.rescue else "off"
            yield "panels", f"{self.panels} for each block"
            yield "largest task", format_bytes(self.task_memory_bytes)


@dataclass(frozen=True, repr=False)
class Explanation:
    products: tuple[ProductSummary, ...]

    def to_dict(self) -> dict[str, Any]:
        """The same facts, ready for JSON."""
        return {"products": [asdict(product) for product in self.products]}

    def __repr__(self) -> str:
        lines = [self._headline()]
        for product in self.products:
            lines += ["", product.name, *(f"  {label:<18}{text}" for label, text in product.rows())]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        left = ' style="text-align: left"'
        parts = [f"<p><strong>{self._headline()}</strong></p>"]
        for product in self.products:
            parts.append(f'<table><tr><th colspan="2"{left}>{html.escape(product.name)}</th></tr>')
            for label, text in product.rows():
                parts.append(f"<tr><td{left}>{label}</td><td{left}>{html.escape(text)}</td></tr>")
            parts.append("</table>")
        return f"<div>{''.join(parts)}</div>"

    def _headline(self) -> str:
        count, coded = len(self.products), sum(product.coded for product in self.products)
        return f"{count} product{'' if count == 1 else 's'}, {coded} coded" if count else "No products"


def explain(x: Any) -> Explanation:
    """For each product in an array's graph: whether it is coded, why, and at what cost.

    Nothing is computed. A product that is still Dask's own is listed with what :func:`optimize`
    would make of it under the present settings.

    Parameters
    ----------
    x
        A Dask array, or an xarray ``DataArray`` that holds one.

    Returns
    -------
    An object with text and HTML reprs, whose ``to_dict()`` is JSON.
    """
    array = unwrap(x, "explain")
    if not isinstance(array, Array):
        return Explanation(
            (ProductSummary(array.name, _shape(array.shape), str(array.dtype), EXPRESSION_ARRAYS),)
        )
    graph = array.dask
    summaries = [
        _of_plan(layer.name, layer.plan) for layer in graph.layers.values() if isinstance(layer, ProductLayer)
    ]
    summaries += map(_of_verdict, judge_all(graph, read_settings(lose=False)))
    return Explanation(tuple(summaries))


def _of_plan(name: str, plan: Plan) -> ProductSummary:
    product = plan.product
    summary = ProductSummary(
        name,
        _shape(tuple(map(sum, product.chunks))),
        str(product.dtype),
        plan.reason,
        rewritten=True,
        rescue=plan.settings.rescue,
        panels=len(plan.panels),
        task_memory_bytes=plan.panel_memory,
    )
    if not plan.redundancy:
        return summary
    auto, parities = plan.redundancy == "auto", plan.settings.parities
    costs = parity_costs(plan, parities)
    k = math.prod(plan.group_shape)
    return replace(
        summary,
        reason="the scheduler adds parities where they pay" if auto else f"the redundancy is {parities}",
        coded=True,
        code=plan.settings.code,
        redundancy=plan.redundancy,
        k=k,
        n=k + parities,
        groups=costs.groups,
        losses_tolerated=0 if auto else parities,
        extra_work=costs.flops / product.flops,
        extra_transfer_bytes=costs.transfer_bytes,
        extra_memory_bytes=costs.memory_bytes,
        task_memory_bytes=plan.group_memory,
    )


def _of_verdict(verdict: Verdict) -> ProductSummary:
    found = verdict.found
    if verdict.plan is None:
        return ProductSummary(found.name, _shape(found.shape), str(found.dtype), verdict.reason)
    planned = _of_plan(found.name, verdict.plan)
    outcome = "as follows" if planned.coded else f"without parity, as {planned.reason}"
    reason = f"it is Dask's own {found.family}; optimize() or enable() would protect it {outcome}"
    return replace(planned, shape=_shape(found.shape), reason=reason, rewritten=False, coded=False)


def _shape(shape: tuple[float, ...]) -> list[int | None]:
    return [None if math.isnan(length) else int(length) for length in shape]
