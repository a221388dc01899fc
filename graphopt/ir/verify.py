"""The invariants of a Graph. Strict mode checks them after every rewrite."""

from collections.abc import Iterable
from typing import Any

from graphopt.ir import ops
from graphopt.ir.graph import Graph, Node, Value

_TYPED = ops.MERGEABLE - {"pvary"}


class InvalidGraphError(Exception):
    pass


def same_type(a: Any, b: Any) -> bool:
    """Weak types are ignored: they steer promotion while tracing, which is over."""
    return bool(a.shape == b.shape and a.dtype == b.dtype)


def verify(root: Graph) -> None:
    for graph in root.walk():
        inputs = set(graph.inputs)
        _check(len({node.position for node in graph.nodes}) == len(graph.nodes), "two nodes share a position")
        verify_nodes(graph, graph.nodes)
        for value in {value for node in graph.nodes for value in node.inputs} | set(graph.outputs):
            defined = value in inputs or value.literal is not None or value.producer in graph.nodes
            _check(defined, "{} is used but not defined", value)
        for value in inputs | {value for node in graph.nodes for value in node.outputs}:
            _verify_uses(graph, value)
        for slot, (value, aval) in enumerate(zip(graph.outputs, _result_types(graph), strict=True)):
            _check(slot in value.output_slots, "output {} does not know that it is one", slot)
            _check(
                not value.is_plain_array or same_type(value.aval, aval), "output {} changed its type", slot
            )


def verify_nodes(graph: Graph, nodes: Iterable[Node]) -> None:
    """What can be checked of `nodes` without visiting the rest of the graph."""
    for node in nodes:
        _check(all(value.producer is node for value in node.outputs), "{} does not own its results", node)
        for value in node.inputs:
            _check(node in value.users, "{} is missing from its operand's users", node)
            if value.producer is not None:
                _check(value.producer in graph.nodes, "{} uses the removed {}", node, value.producer)
                _check(value.producer.position < node.position, "{} comes before its operand", node)
        if node.op in _TYPED and all(value.is_plain_array for value in node.inputs):
            _verify_types(node)


def _verify_uses(graph: Graph, value: Value) -> None:
    _check(
        all(user in graph.nodes and value in user.inputs for user in value.users),
        "{} has a stale user",
        value,
    )
    _check(
        all(graph.outputs[slot] is value for slot in value.output_slots), "{} has a stale output slot", value
    )


def _verify_types(node: Node) -> None:
    try:
        with node.context.manager:
            inferred, _ = node.primitive.abstract_eval(*(value.aval for value in node.inputs), **node.params)
    except (TypeError, ValueError) as error:
        raise InvalidGraphError(f"{node} rejects its operands: {error}") from error
    for value, aval in zip(
        node.outputs, inferred if node.primitive.multiple_results else [inferred], strict=True
    ):
        _check(same_type(value.aval, aval), "{} gives {}, not {}", node, aval, value)


def _result_types(graph: Graph) -> list[Any]:
    return [atom.aval for atom in graph.jaxpr.outvars]


def _check(holds: bool, fault: str, *subjects: Any) -> None:
    if not holds:
        raise InvalidGraphError(fault.format(*subjects))
