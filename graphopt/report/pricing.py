"""Prices what the selector had no need to: rules that always apply, and operations left as written."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from graphopt.compat import Jaxpr
from graphopt.cost import control
from graphopt.cost.model import COSTLY, Model, predict
from graphopt.cost.rates import Rates
from graphopt.ir import ops
from graphopt.ir.graph import Graph, Node
from graphopt.report.folding import grouped
from graphopt.report.history import Change
from graphopt.report.record import Estimate, Remainder, Whole

# Below this, a difference between two estimates says more about the model than about the rewrite.
_LEAST_SPEEDUP = 1.5


@dataclass(frozen=True)
class Pricing:
    # None for a target that has no cost model.
    model: Model | None

    @property
    def modelled(self) -> Collection[str]:
        """The operations with a model of their own. The others are priced by the memory they touch."""
        return COSTLY if self.model else ()

    def seconds(self, nodes: Iterable[Node]) -> float | None:
        """By themselves. The nodes need not be in a graph any longer."""
        ordered = list(nodes)
        read = {value for node in ordered for value in node.inputs}
        results = [value for node in ordered for value in node.outputs if value not in read]
        return self.model.of(ordered, results).seconds if self.model else None

    def shares(self, graph: Graph, runs: float = 1) -> Iterator[tuple[Node, float]]:
        """Each node's part of the time of `graph`, at every depth. A loop keeps what its body leaves over."""
        if self.model is None:
            return
        for node, seconds in self.model.of_graph(graph).shares.items():
            bodies = [body for held in node.bodies.values() for body in held]
            inside = Pricing(
                replace(self.model, inside_loop=self.model.inside_loop or node.op in control.LOOPS)
            )
            parts = [part for body in bodies for part in inside.shares(body, runs * control.trips(node))]
            total = sum(each for _, each in parts)
            scale = min(1.0, runs * seconds / total) if total else 0.0
            yield from ((inner, scale * each) for inner, each in parts)
            yield node, runs * seconds - scale * total

    def gain(self, change: Change) -> Estimate | None:
        """None unless the rewrite removed a costly operation, and the model knows all that it added."""
        known = {*self.modelled, *ops.FUSIBLE, *ops.REDUCTIONS}
        if not any(node.op in self.modelled for node in change.removed):
            return None
        if any(node.bodies or node.op not in known for node in (*change.removed, *change.added)):
            return None
        before, after = self.seconds(change.removed), self.seconds(change.added)
        if self.model is None or before is None or after is None:
            return None
        # What it added may since have been fused or rewritten, which is not its own gain.
        after = max(
            after, 2 * sum(value.nbytes for value in change.root.outputs) / self.model.rates.bandwidth
        )
        return Estimate(before, after) if before > _LEAST_SPEEDUP * after else None


UNPRICED = Pricing(None)


def whole(original: Jaxpr, rewritten: Jaxpr, rates: Rates, times: Estimate | None = None) -> Whole:
    before = predict(original, rates)
    after = before if rewritten is original else predict(rewritten, rates)
    measured = (times.before, times.before if rewritten is original else times.after) if times else ()
    return Whole(before.seconds, after.seconds, before.peak_bytes, after.peak_bytes, *measured)


def by_line_and_kind(remaining: Iterable[Remainder]) -> list[Remainder]:
    totals = (
        replace(same[0], count=sum(each.count for each in same), seconds=sum(each.seconds for each in same))
        for same in grouped(remaining, lambda each: (each.file, each.line, each.op))
    )
    return sorted(totals, key=lambda each: -each.seconds)
