"""Tracing a replacement, and putting it in the place of what it replaces."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax

from graphopt import compat
from graphopt.engine.rules import Replacement
from graphopt.ir.capture import capture
from graphopt.ir.emit import as_varying
from graphopt.ir.graph import Graph, Node, Step, Value
from graphopt.ir.verify import same_type
from graphopt.ir.walk import computed_after, first_position, moved_up, turns

_REPLAY = "graphopt replay "


def to_jaxpr(replacement: Replacement, root: Node, replaced: Sequence[Value]) -> compat.Jaxpr:
    def build(*arrays: Any) -> list[Any]:
        built = replacement(*arrays)
        results = built if isinstance(built, tuple | list) else [built]
        if len(results) != len(replaced):
            raise TypeError(f"the replacement gives {len(results)} results in place of {len(replaced)}")
        # Inside shard_map, a result must vary over exactly the mesh axes that the original did.
        return [
            as_varying(result, compat.varying_axes(value.aval))
            for result, value in zip(results, replaced, strict=True)
        ]

    # The user's settings have had their effect on the program, and must have none on a rule's code.
    with (
        root.context.manager,
        jax.default_matmul_precision(None),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        return jax.make_jaxpr(build)(*(value.aval.update(weak_type=False) for value in replacement.operands))


def trace(
    replacement: Replacement,
    root: Node,
    replaced: Sequence[Value],
    step: Step,
    jaxpr: compat.Jaxpr | None = None,
) -> Graph:
    """The replacement as a graph of its own, whose inputs know the values that they stand for."""
    fragment = capture(to_jaxpr(replacement, root, replaced) if jaxpr is None else jaxpr)
    for new, old in zip(fragment.outputs, replaced, strict=True):
        if not same_type(new.aval, old.aval):
            raise TypeError(f"the replacement gives {new}, where the original gives {old}")
    for inner, outer in zip(fragment.inputs, replacement.operands, strict=True):
        inner.outer = outer
    # What a rule replays, as from the body of a loop, keeps its own line.
    bodies = [graph for held in root.bodies.values() for body in held for graph in body.walk()]
    nested = {_origin(node): node.source for graph in bodies for node in graph.nodes}
    lineage = (*root.lineage, step)
    for graph in fragment.walk():
        for node in graph.nodes:
            if replacement.replays and _replay_number(node) is not None:
                continue
            if replacement.replays:  # each of those has all its own scopes already
                node.source, node.lineage = compat.unscoped(root.source), lineage
                continue
            has_left_body = graph is fragment and _origin(node) in nested
            source = nested.get(_origin(node), root.source)
            node.source = compat.called_from(source, root.source) if has_left_body else source
            node.lineage = lineage
    return fragment


def replaying(number: int) -> AbstractContextManager[Any]:
    """What is traced under it does the work of that one of `Replacement.replays`."""
    return jax.named_scope(f"{_REPLAY}{number}")


def adopt_replays(fragment: Graph, replacement: Replacement) -> dict[Node, Node]:
    """Gives each replay the line and the lineage of the node whose work it does, and says which that is."""
    nodes = (node for graph in fragment.walk() for node in graph.nodes if replacement.replays)
    originals = {node: replacement.replays[k] for node in nodes if (k := _replay_number(node)) is not None}
    for node, original in originals.items():
        node.source, node.lineage = original.source, original.lineage
    return originals


def _replay_number(node: Node) -> int | None:
    _, found, number = str(node.source.name_stack).rpartition(_REPLAY)
    return int(number.partition("/")[0]) if found else None


def _origin(node: Node) -> tuple[int, str]:
    """A backward operation has the traceback of its forward one, and differs in its name stack."""
    return id(node.source.traceback), str(node.source.name_stack)


def splice(graph: Graph, replaced: Sequence[Value], fragment: Graph, *, in_turn: bool = False) -> list[Node]:
    """Moves the nodes of `fragment` into `graph` in the place of `replaced`, and returns them."""
    moved: dict[Value, Value] = {inner: inner.outer for inner in fragment.inputs if inner.outer is not None}

    def value_of(inner: Value) -> Value:
        return moved[inner] if inner.literal is None else graph.constant(inner.literal, inner.aval)

    if in_turn:
        nodes = []
        for position, turn in turns(replaced, fragment.outputs):
            nodes += turn
            for node, later in zip(
                [*moved_up(position, turn), *turn], graph.positions_after(position), strict=False
            ):
                node.position = later
    else:
        first, nodes = first_position(replaced), fragment.schedule()
        moving = [*computed_after(first, moved.values()), *nodes]
        for node, later in zip(moving, graph.positions_after(first), strict=False):
            node.position = later
    for node in nodes:
        node.inputs = [value_of(value) for value in node.inputs]
        results = node.outputs
        moved.update(zip(results, graph.add(node, [value.aval for value in results]), strict=True))
        for value in (value for bodies in node.bodies.values() for body in bodies for value in body.inputs):
            value.outer = value.outer and value_of(value.outer)
    for old, new in zip(replaced, fragment.outputs, strict=True):
        graph.replace_uses(old, value_of(new))
    graph.remove_if_dead(*(value.producer for value in replaced if value.producer is not None), *nodes)
    return [node for node in nodes if node in graph.nodes]
