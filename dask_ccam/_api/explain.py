"""`dask_ccam.explain`."""

from __future__ import annotations

import html
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Any

from dask.array.core import Array

from dask_ccam._api.options import read_settings
from dask_ccam._api.rewrite import EXPRESSION_ARRAYS, unwrap
from dask_ccam._products.client.describe import describe_plan
from dask_ccam._products.client.rewrite import Verdict, judge_all
from dask_ccam._protocol.summary import SelfDescribing, Summary, json_shape


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` returns."""

    products: tuple[Summary, ...]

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
                parts.append(
                    f"<tr><td{left}>{html.escape(label)}</td><td{left}>{html.escape(text)}</td></tr>"
                )
            parts.append("</table>")
        return f"<div>{''.join(parts)}</div>"

    def _headline(self) -> str:
        if not self.products:
            return "No products"
        kinds = Counter(product.kind for product in self.products)
        counts = ", ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in kinds.items())
        coded = sum(product.coded for product in self.products)
        rescued = sum(product.rescue for product in self.products)
        return f"{counts}, {coded} coded, {rescued} rescued"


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
            (Summary(array.name, json_shape(array.shape), str(array.dtype), EXPRESSION_ARRAYS),)
        )
    graph = array.dask
    described = (layer.ccam_summary() for layer in graph.layers.values() if isinstance(layer, SelfDescribing))
    summaries = [summary for summary in described if summary is not None]
    summaries += map(_of_verdict, judge_all(graph, read_settings(lose=False)))
    return Explanation(tuple(summaries))


def _of_verdict(verdict: Verdict) -> Summary:
    found = verdict.found
    if verdict.plan is None:
        return Summary(found.name, json_shape(found.shape), str(found.dtype), verdict.reason)
    planned = describe_plan(found.name, verdict.plan)
    outcome = "as follows" if planned.coded else f"without parity, as {planned.reason}"
    reason = f"it is Dask's own {found.family}; optimize() or enable() would protect it {outcome}"
    return replace(
        planned, shape=json_shape(found.shape), reason=reason, rewritten=False, coded=False, rescue=False
    )
