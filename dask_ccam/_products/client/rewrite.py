"""Replace Dask's own products in a graph, or at least mark them for rescue."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from dask.highlevelgraph import HighLevelGraph

from dask_ccam._products.client.assemble import GraphDraft, add_contraction
from dask_ccam._products.client.contraction import Contraction
from dask_ccam._products.client.plan import Plan, Settings, plan
from dask_ccam._products.client.recognise import ENDINGS, Found, find_product
from dask_ccam._products.client.rename import Renaming, has_fixed_keys
from dask_ccam._products.client.rescued import RescuedLayer
from dask_ccam._products.client.transposes import read_through_transposes

# About a millisecond of arithmetic, which is what one more task costs the scheduler.
MIN_FLOPS = 1e7


@dataclass(frozen=True)
class Verdict:
    """What the rewrite does with one product: it follows `plan`, or leaves it for `reason`."""

    found: Found
    contraction: Contraction | None = None
    plan: Plan | None = None
    reason: str = ""
    refused: bool = False  # it cannot be rewritten, as opposed to need not be


def judge(found: Found, graph: HighLevelGraph, settings: Settings) -> Verdict:
    if not settings.enabled:
        return Verdict(found, reason="ccam.enabled is false")
    if not settings.rewrites:
        return Verdict(found, reason="ccam.rewrite is false")
    if found.contraction is None:
        return Verdict(found, reason=found.reason, refused=True)
    if settings.redundancy == "auto" and (flops := found.contraction.product.flops) < MIN_FLOPS:
        return Verdict(
            found, reason=f"it is too small to gain ({flops:.2g} flops), and ccam.redundancy is not set"
        )
    contraction = read_through_transposes(found.contraction, graph.layers)
    try:
        return Verdict(found, contraction, plan(contraction.product, settings))
    except MemoryError as error:
        return Verdict(found, reason=str(error), refused=True)


def judge_all(graph: HighLevelGraph, settings: Settings) -> list[Verdict]:
    """For every one of Dask's own products in the graph."""
    names = [name for name in graph.layers if isinstance(name, str) and name.startswith(ENDINGS)]
    verdicts = [judge(found, graph, settings) for name in names if (found := find_product(graph, name))]
    planned = [verdict.found.name for verdict in verdicts if verdict.plan]
    if not planned:
        return verdicts
    dependents = graph.dependents
    fixed = {name for name in _downstream(dependents, planned) if has_fixed_keys(graph.layers[name])}
    reason = "a P2P rechunk follows it, whose keys cannot change; build it under enable() instead"
    return [
        Verdict(verdict.found, reason=reason, refused=True)
        if verdict.plan and fixed and fixed & _downstream(dependents, [verdict.found.name])
        else verdict
        for verdict in verdicts
    ]


def mark_for_rescue(graph: HighLevelGraph, verdicts: Iterable[Verdict], settings: Settings) -> HighLevelGraph:
    """The same keys, with those of these products marked that stay Dask's own. `graph` if there are none."""
    marked = {
        verdict.found.name: RescuedLayer(graph, verdict.found, verdict.reason, settings)
        for verdict in verdicts
        if settings.rescue and not verdict.plan and not is_marked(graph, verdict)
    }
    return HighLevelGraph({**graph.layers, **marked}, graph.dependencies) if marked else graph


def is_marked(graph: HighLevelGraph, verdict: Verdict) -> bool:
    return isinstance(graph.layers[verdict.found.name], RescuedLayer)


def replace_top(graph: HighLevelGraph, verdict: Verdict) -> tuple[HighLevelGraph, str]:
    """The graph and name that stand in for a product on which nothing depends yet."""
    assert verdict.contraction and verdict.plan
    draft = GraphDraft(graph)
    name = add_contraction(draft, verdict.contraction, verdict.plan, verdict.found.annotations)
    draft.discard_unused([verdict.found.name])
    return draft.finish(), name


def replace_all(graph: HighLevelGraph, top: str, verdicts: Iterable[Verdict]) -> tuple[HighLevelGraph, str]:
    """The graph with these products replaced, and the new name of the array `top`."""
    planned = {verdict.found.name: verdict for verdict in verdicts if verdict.plan}
    stale = _downstream(graph.dependents, planned)
    draft = GraphDraft(graph)
    renaming = Renaming(graph.get_all_external_keys)
    for name in graphlib.TopologicalSorter(graph.dependencies).static_order():
        if name in planned:
            verdict = planned[name]
            assert verdict.contraction and verdict.plan
            contraction = verdict.contraction.reading(renaming.names)
            product_plan = replace(verdict.plan, product=contraction.product)
            new_name = add_contraction(draft, contraction, product_plan, verdict.found.annotations)
            renaming.record(name, new_name, graph.layers[name])
        elif name in stale:
            dependencies = sorted(renaming.names.get(each, each) for each in graph.dependencies[name])
            draft.add(*renaming.apply(name, graph.layers[name], tuple(dependencies)), dependencies)
    new_top = renaming.names.get(top, top)
    draft.discard_unused([*stale, *(renaming.names[name] for name in stale)], keep=new_top)
    return draft.finish(), new_top


def _downstream(dependents: Mapping[str, set[str]], names: Iterable[str]) -> set[str]:
    """These layers, and all that depend on them."""
    found = set(names)
    pending = list(found)
    while pending:
        fresh = dependents.get(pending.pop(), set()) - found
        found |= fresh
        pending.extend(fresh)
    return found
