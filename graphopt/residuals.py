"""What the backward region recomputes, and is not handed: constants, and matrices that can be streamed.

Under `jax.grad(optimize(f))` whatever the backward pass needs is saved by the forward pass and arrives as
a run-time operand, even an index array that never changes. Here the backward region is made to recompute
such values itself, where rules can see what they hold; JAX then drops the operands as dead code.
A matrix of scores is recomputed likewise, from its thin sources, which are saved instead.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np

from graphopt import compat, overrides, rewrites
from graphopt.compat import Jaxpr
from graphopt.engine.failures import tolerate
from graphopt.engine.options import Options
from graphopt.engine.rewriter import Rewriter
from graphopt.engine.rules import Stage
from graphopt.engine.select import MIN_SPEEDUP, saving_within
from graphopt.engine.target import Target, describe
from graphopt.ir.capture import capture
from graphopt.ir.emit import replay
from graphopt.ir.facts import Facts
from graphopt.ir.graph import Graph, Value
from graphopt.ir.subgraph import Subgraph
from graphopt.ir.walk import ancestors
from graphopt.rewrites.streaming.memory import exceeds_memory
from graphopt.rewrites.streaming.recomputing import recomputation
from graphopt.rewrites.streaming.seeds import is_large


def adjust(
    options: Options,
    forward: Jaxpr,
    tangent: Jaxpr,
    closed_over: Mapping[int, Any],
    computed: Mapping[int, int],
) -> tuple[Jaxpr, Jaxpr]:
    """`computed` has, for each input of `tangent` that `forward` computes, the number of that result."""
    if "all" in overrides.disabled_by_environment():
        return forward, tangent
    try:
        tangent = _recomputing(forward, tangent, closed_over, computed)
        return _without_matrices(forward, tangent, computed, overrides.effective(options)) or (
            forward,
            tangent,
        )
    except Exception as error:
        tolerate(error, "search for residuals to recompute")
        return forward, tangent


def _without_matrices(
    forward: Jaxpr, tangent: Jaxpr, computed: Mapping[int, int], options: Options
) -> tuple[Jaxpr, Jaxpr] | None:
    """The two with a matrix's sources in place of its values, if they are then expected to be faster."""
    if (target := options.target or _likely_target()) is None or not _may_stream(options):
        return None
    graph = capture(forward, faithfully=True)
    again = _recomputation(graph, [graph.outputs[k] for k in computed.values()])
    if again is None:
        return None
    dropped = {k for k in computed.values() if graph.outputs[k] in again.outputs}
    sources = [value for value in again.inputs if value.literal is None]

    def saving_sources(*operands: Any) -> list[Any]:
        known = replay(graph.schedule(), dict(zip(graph.inputs, operands, strict=True)))
        results = (
            np.False_ if k in dropped else known.get(v, v.literal) for k, v in enumerate(graph.outputs)
        )
        return [*results, *(known[value] for value in sources)]

    stored = {value: _snapshot(value.literal) for value in again.inputs if value.literal is not None}

    def recomputing(*operands: Any) -> Any:
        known, rest = (
            replay(again.nodes, stored | dict(zip(sources, operands, strict=False))),
            operands[len(sources) :],
        )
        given = (
            known[graph.outputs[computed[n]]] if computed.get(n) in dropped else x for n, x in enumerate(rest)
        )
        return jex.jaxpr_as_fun(tangent)(*given)

    first = compat.drop_dead_code(jax.make_jaxpr(saving_sources)(*forward.in_avals))
    types = (
        first.out_avals[computed[n]] if n in computed else aval for n, aval in enumerate(tangent.in_avals)
    )
    second = jax.make_jaxpr(recomputing)(*(value.aval for value in sources), *types)
    rewriter = Rewriter(rewrites.catalog(), options, target)
    before, after = (
        sum(_seconds(each, rewriter) for each in pair) for pair in ((forward, tangent), (first, second))
    )
    is_needed = options.select == "always" or exceeds_memory(sum(v.nbytes for v in again.outputs), target)
    return (first, second) if is_needed or MIN_SPEEDUP * after < before else None


def _recomputation(graph: Graph, saved: Sequence[Value]) -> Subgraph | None:
    """Custom derivatives must stay in `graph`, so matrices are found in a copy that opens their calls."""
    if not any(map(is_large, saved)):
        return None
    values = [value for node in graph.schedule() for value in node.outputs]

    def exposing(*operands: Any) -> list[Any]:
        known = replay(graph.schedule(), dict(zip(graph.inputs, operands, strict=True)))
        return [known[value] for value in values]

    opened = capture(jax.make_jaxpr(exposing)(*(value.aval for value in graph.inputs)))
    twins = dict(zip(values, opened.outputs, strict=True))
    opened.set_outputs([twins[value] for value in graph.outputs if value in twins])
    found = recomputation(opened, [twins[value] for value in saved if value in twins], Facts())
    if found is None:
        return None
    inside = set(found.nodes)
    again = {value for value in values if twins[value].producer in inside}
    outputs = [value for value in dict.fromkeys(saved) if value in again]
    return Subgraph.leading_to(outputs, lambda node: not node.effects and not again.isdisjoint(node.outputs))


def _likely_target() -> Target | None:
    """The target is not known until lowering. With several devices, a matrix may be split among them."""
    if jax.device_count() > 1 and not compat.has_named_axes():
        return None
    device = compat.default_device()
    target = describe([compat.lowering_platform(device)], device)
    return target if target.has_cost_model else None


def _may_stream(options: Options) -> bool:
    rules = (
        rule for rule in rewrites.catalog().rules if rule.family == "streaming" and rule.stage is Stage.MAIN
    )
    return any(options.disable.isdisjoint(("all", *r.names)) and options.allows(r.numerics) for r in rules)


def _seconds(jaxpr: Jaxpr, rewriter: Rewriter) -> float:
    graph = capture(jaxpr)
    return rewriter.model.of_graph(graph).seconds - saving_within(graph, rewriter, "streaming")


def _recomputing(
    forward: Jaxpr, tangent: Jaxpr, closed_over: Mapping[int, Any], computed: Mapping[int, int]
) -> Jaxpr:
    graph, facts = capture(forward), Facts()
    constant = {n: graph.outputs[k] for n, k in computed.items() if facts.is_constant(graph.outputs[k])}
    given = {n: const for n, const in closed_over.items() if not compat.is_dynamic(const)}
    if not constant and not given:
        return tangent

    nodes = ancestors(constant.values())
    read = dict.fromkeys([*constant.values(), *(value for node in nodes for value in node.inputs)])
    stored = {value: _snapshot(value.literal) for value in read if value.literal is not None}

    def recomputing(*operands: Any) -> Any:
        arrays = replay(nodes, stored)
        known = given | {n: arrays[value] for n, value in constant.items()}
        return jex.jaxpr_as_fun(tangent)(*(known.get(n, operand) for n, operand in enumerate(operands)))

    return jax.make_jaxpr(recomputing)(*tangent.in_avals)


def _snapshot(constant: Any) -> Any:
    """A pullback is lowered at its first call. By then the user may have changed or deleted an array."""
    if isinstance(constant, jax.Array):
        with jax.core.eval_context(), jax.transfer_guard("allow"):
            return jax.device_put(constant, may_alias=False)
    return constant.copy() if isinstance(constant, np.ndarray) else constant
