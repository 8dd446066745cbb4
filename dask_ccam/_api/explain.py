"""`dask_ccam.explain`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from dask.array.core import Array
from dask.utils import format_bytes

from dask_ccam._api.containers import arrays_in
from dask_ccam._api.options import read_code, read_settings
from dask_ccam._api.planning import current_client
from dask_ccam._api.report import report
from dask_ccam._api.rewrite import EXPRESSION_ARRAYS
from dask_ccam._products.client.describe import describe_plan
from dask_ccam._products.client.rewrite import Verdict, is_marked, judge_all
from dask_ccam._protocol.summary import SelfDescribing, Summary, json_shape
from dask_ccam._resident.spec import PROMOTED
from dask_ccam._views.as_html import facts_table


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
        tables = "".join(facts_table(product.name, product.rows()) for product in self.products)
        return f"<div><p><strong>{self._headline()}</strong></p>{tables}</div>"

    def _headline(self) -> str:
        if not self.products:
            return "No products"
        kinds = Counter(product.kind for product in self.products)
        counts = ", ".join(f"{count} {kind}{'s' * (count != 1)}" for kind, count in kinds.items())
        on_demand = sum(product.coded and product.redundancy == "auto" for product in self.products)
        coded = sum(product.coded for product in self.products) - on_demand
        rescued = sum(product.rescue for product in self.products)
        return f"{counts}, {coded} coded, {f'{on_demand} on demand, ' * bool(on_demand)}{rescued} rescued"


def explain(x: Any) -> Explanation:
    """For each product in an array's graph: whether it is coded and rescued, why, and at what cost.

    Nothing is computed. A product that is still Dask's own is listed with what :func:`optimize`
    would make of it under the present settings.

    Parameters
    ----------
    x
        A Dask array, or an xarray object, tuple, list or dict that holds some.

    Returns
    -------
    An object with text and HTML reprs, whose ``to_dict()`` is JSON.
    """
    summaries = (summary for array in arrays_in(x, "explain") for summary in _summaries(array))
    return Explanation(tuple({summary.name: summary for summary in summaries}.values()))


def _summaries(array: Any) -> Iterator[Summary]:
    if not isinstance(array, Array):
        yield Summary(array.name, json_shape(array.shape), str(array.dtype), EXPRESSION_ARRAYS)
        return
    graph, settings = array.dask, read_settings(lose=False)
    for layer in graph.layers.values():
        if isinstance(layer, SelfDescribing) and (summary := layer.ccam_summary()):
            yield summary
    yield from _promotions(array)
    for verdict in judge_all(graph, settings):
        if not is_marked(graph, verdict):
            yield _of_verdict(verdict, settings.rescue)


def _promotions(array: Array) -> Iterator[Summary]:
    """Only the scheduler knows of these, and an asynchronous client cannot ask it here."""
    client = current_client()
    if client is None or client.asynchronous or client.status != "running":
        return
    persisted = {future.key[0] for future in client.futures_of(array) if isinstance(future.key, tuple)}
    for row in report(client).to_dict()["residents"] if persisted else ():
        if row["kind"] == PROMOTED and (source := row["name"].split("-", 2)[2]) in persisted:
            k, n = row["k"], row["n"]
            yield Summary(
                row["name"],
                row["shape"],
                "",
                f"{source} is promoted: {row['note']}",
                code=read_code(),
                redundancy=n - k,
                k=k,
                n=n,
                losses_tolerated=row["spare"],
                kind="promotion",
                details={"state": row["state"], "extra storage": format_bytes(row["nbytes"])},
                coded=True,
                rescue=True,
            )


def _of_verdict(verdict: Verdict, would_rescue: bool) -> Summary:
    found = verdict.found
    shape = json_shape(found.shape)
    if verdict.plan is None:
        reason = verdict.reason + "; optimize() or enable() would give it rescue" * would_rescue
        return Summary(found.name, shape, str(found.dtype), reason)
    planned = describe_plan(found.name, verdict.plan)
    outcome = "as follows" if planned.coded else f"without parity, as {planned.reason}"
    reason = f"it is Dask's own {found.family}; optimize() or enable() would protect it {outcome}"
    return replace(planned, shape=shape, reason=reason, rewritten=False, coded=False, rescue=False)
