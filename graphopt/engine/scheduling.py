"""Rules that schedule a whole function anew, so that it needs fewer temporaries.

They change what every other rule sees, so no local price can judge them. The function is rewritten once
without them, and if that leaves it paying for its memory, once more with them first.
"""

from dataclasses import replace

from graphopt.cost import memory
from graphopt.cost.model import Model
from graphopt.cost.price import Price
from graphopt.cost.program import nbytes
from graphopt.engine.rewriter import Journal, Rewriter
from graphopt.engine.rules import Stage
from graphopt.ir.graph import Graph
from graphopt.report.record import Entry, Estimate


def pays_for_temporaries(graph: Graph, model: Model) -> bool:
    made = sum(nbytes(*node.outputs) for node in graph.nodes)
    if model.inside_loop or not memory.faulting_seconds(made, model.rates):
        return False
    return memory.faulting_seconds(_temporaries(graph, model.of_graph(graph)), model.rates) > 0


def compare(plain: Graph, scheduled: Graph, model: Model) -> tuple[Estimate, str | None]:
    """Their times, and why the schedule is not worth having, if it is not.

    It needs no margin in time, since the model counts none of what fewer temporaries gain from the cache.
    """
    before, after = model.of_graph(plain), model.of_graph(scheduled)
    estimate = Estimate(before.seconds, after.seconds)
    if 2 * _temporaries(scheduled, after) > _temporaries(plain, before):
        return estimate, "most of the function's temporaries would still be needed at once"
    return estimate, None if after.seconds < before.seconds else "it is not estimated to be faster"


def _temporaries(graph: Graph, price: Price) -> int:
    return price.allocated_bytes - nbytes(*(v for v in set(graph.outputs) if v.producer is not None))


def schedule(graph: Graph, rewriter: Rewriter) -> None:
    """Applies whatever is offered."""
    first = replace(rewriter, stage=Stage.FIRST)
    for node in graph.schedule():
        if node in graph.nodes and (proposal := next(first.proposals(node, candidates=True), None)):
            first.apply(graph, proposal)


def credit(journal: Journal, estimate: Estimate) -> Entry:
    """Gives the entry of the first rewrite the gain of the whole function, and returns it."""
    changes = journal.history.changes
    journal.applied[0] = entry = replace(journal.applied[0], estimate=estimate)
    changes[0] = replace(changes[0], entry=entry)
    return entry
