"""Rules that schedule a whole function anew, so that it needs fewer temporaries.

They change what every other rule sees, so no local price can judge them. The function is rewritten once
without them, and if that leaves it paying for its memory, once more with them first.
"""

from dataclasses import replace

from graphopt.cost import memory, threads
from graphopt.cost.model import Model
from graphopt.cost.price import Price
from graphopt.cost.program import nbytes
from graphopt.engine.budget import idle_reason
from graphopt.engine.rewriter import Journal, Rewriter
from graphopt.engine.rules import Stage
from graphopt.ir.graph import Graph
from graphopt.report.record import Entry, Estimate


def may_pay(graph: Graph, model: Model, cores: int) -> bool:
    """Whether its temporaries cost it more than one loop over it all would lose of the further cores."""
    made = sum(nbytes(*node.outputs) for node in graph.nodes)
    if model.inside_loop or not memory.faulting_seconds(made, model.rates):
        return False
    price = model.of_graph(graph)
    temporaries = _temporaries(graph, price)
    faulting = temporaries * memory.faulting_seconds(temporaries, model.rates)
    return faulting > 0 and price.seconds - faulting < _seconds_on(cores, price)


def compare(plain: Graph, scheduled: Graph, model: Model, cores: int) -> tuple[Estimate, str | None]:
    """Their times, and why the schedule is not worth having, if it is not.

    It needs no margin in time, since the model counts none of what fewer temporaries gain from the cache.
    """
    before, after = model.of_graph(plain), model.of_graph(scheduled)
    estimate = Estimate(before.seconds, after.seconds)
    if 2 * _temporaries(scheduled, after) > _temporaries(plain, before):
        return estimate, "most of the function's temporaries would still be needed at once"
    if after.seconds >= before.seconds:
        return estimate, "it is not estimated to be faster"
    return estimate, None if _seconds_on(cores, after) < _seconds_on(cores, before) else idle_reason(cores)


def _seconds_on(cores: int, price: Price) -> float:
    return threads.seconds_on(cores, price.seconds, threads.serial_share(price.shares))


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
