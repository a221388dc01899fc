"""Some nodes of a graph as a function of their own, with several inputs and several outputs."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp

from graphopt.ir.emit import Apply, reapply, rebind, replay
from graphopt.ir.graph import Node, Value
from graphopt.ir.reshapes import is_reshape
from graphopt.ir.walk import can_replace_together

# The parameter in which each of these spells out sizes: of its result, or for a gather, of its table.
_SIZES = {
    "broadcast_in_dim": "shape",
    "dynamic_slice": "slice_sizes",
    "gather": "slice_sizes",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


@dataclass(frozen=True)
class Subgraph:
    """A rule replaces one with `Replacement(build, subgraph.inputs, reason, replaces=subgraph.outputs)`."""

    # In program order.
    nodes: Sequence[Node]
    # All that is read and not computed here, constants too, in the order of first use.
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    @classmethod
    def of(cls, nodes: Iterable[Node], outputs: Sequence[Value] | None = None) -> Self:
        """By default the outputs are all the results that anything else uses."""
        inside = set(nodes)
        ordered = sorted(inside, key=lambda node: node.position)
        if outputs is None:
            results = (value for node in ordered for value in node.outputs)
            outputs = [v for v in results if v.output_slots or not inside.issuperset(v.users)]
        read = dict.fromkeys([*(value for node in ordered for value in node.inputs), *outputs])
        return cls(ordered, [value for value in read if value.producer not in inside], outputs)

    @classmethod
    def leading_to(
        cls, outputs: Sequence[Value], admits: Callable[[Node], bool], limit: float = math.inf
    ) -> Self:
        """Grows up from `outputs` through admitted nodes, to at most `limit` of them."""
        start = (value.producer for value in outputs)
        return cls.of(_grown(start, _producers, admits, limit), outputs)

    @classmethod
    def around(cls, node: Node, admits: Callable[[Node], bool], limit: float = math.inf) -> Self:
        """Grows both up and down from `node`."""
        return cls.of(_grown([node], _neighbours, admits, limit))

    def can_be_cut_out(self) -> bool:
        """Whether it can run as one operation: no path leaves it and comes back, and no effect would move.

        The search stays between its first output and its last input.
        """
        computed = [value for value in self.outputs if value not in self.inputs]
        is_pure = not any(node.effects for node in self.nodes)
        return is_pure and (not computed or can_replace_together(computed, self.inputs))

    def __call__(self, *arrays: Any, apply: Apply = rebind) -> list[Any]:
        """The outputs, from an array for each input. `apply` runs one node."""
        known = replay(self.nodes, dict(zip(self.inputs, arrays, strict=True)), apply)
        return [known[value] for value in self.outputs]

    def on_tiles(self, *tiles: Any, shape_of: Callable[[Value], Sequence[int]]) -> list[Any]:
        """The same on one tile of each value, cut along axes that no node mixes."""
        return self(
            *tiles, apply=lambda node, arrays: apply_to_tiles(node, arrays, shape_of(node.outputs[0]))
        )

    def on_elements(self, *arrays: Any) -> list[Any]:
        """For elementwise work and reshapes: the same on scalars, or any arrays that broadcast together."""
        return self(*jnp.broadcast_arrays(*arrays), apply=_apply_to_elements)


def apply_to_tiles(
    node: Node, tiles: Sequence[Any], shape: Sequence[int], **changed_params: Any
) -> Sequence[Any]:
    """`node` on tiles of its operands, which give a tile of this `shape` of its first result."""
    params = {name: None for name in node.params if name.endswith("sharding")}
    sizes = {}
    if (name := _SIZES.get(node.op)) is not None:
        tile, sized = (jnp.shape(tiles[0]), node.inputs[0]) if node.op == "gather" else (shape, node.output)
        triples = zip(node.params[name], tile, sized.shape, strict=True)
        sizes[name] = tuple(size if part == whole else min(size, part) for size, part, whole in triples)
    results: Any = reapply(node, *tiles, **params, **sizes, **changed_params)
    return list(results) if node.primitive.multiple_results else [results]


def _apply_to_elements(node: Node, arrays: Sequence[Any]) -> Sequence[Any]:
    return arrays if is_reshape(node) else [reapply(node, *arrays)]


def _producers(node: Node) -> list[Node | None]:
    return [value.producer for value in node.inputs]


def _neighbours(node: Node) -> list[Node | None]:
    return [*_producers(node), *(user for value in node.outputs for user in value.users)]


def _grown(
    start: Iterable[Node | None],
    further: Callable[[Node], list[Node | None]],
    admits: Callable[[Node], bool],
    limit: float,
) -> set[Node]:
    found: set[Node] = set()
    pending = list(start)
    while pending and len(found) < limit:
        if (node := pending.pop()) is not None and node not in found and admits(node):
            found.add(node)
            pending += further(node)
    return found
