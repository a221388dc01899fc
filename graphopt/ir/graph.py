"""Graph, Node and Value, and the edits that keep producers and users consistent."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.extend.core as jex
import numpy as np

from graphopt.compat import Jaxpr
from graphopt.ir import ops

if TYPE_CHECKING:
    import networkx as nx

_MAX_COMPARED = 256


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A typed value: a node's result, a graph's input, or a constant."""

    aval: Any
    producer: Node | None = None
    # What a constant holds, exactly as JAX gave it.
    literal: Any = None
    # For a body's input that is the same on every run of the body: the value passed for it.
    outer: Value | None = None
    # Ordered sets, so that every run rewrites alike.
    users: dict[Node, None] = field(default_factory=dict)
    output_slots: list[int] = field(default_factory=list)
    _is_plain: bool | None = field(default=None, init=False)
    _size: int | None = field(default=None, init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.aval.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.aval.shape)

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = math.prod(self.aval.shape)
        return self._size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_used(self) -> bool:
        return bool(self.users or self.output_slots)

    @property
    def is_plain_array(self) -> bool:
        """An array of numbers whose shape is known: no key, reference, token or symbolic size."""
        if self._is_plain is None:
            self._is_plain = (
                isinstance(self.aval, jax.core.ShapedArray)
                and isinstance(self.aval.dtype, np.dtype)
                and self.aval.dtype != jax.dtypes.float0
                and all(isinstance(size, int) for size in self.aval.shape)
            )
        return self._is_plain

    def used_only_by(self, *ops: str) -> Node | None:
        """Its one user, if that is one of `ops` and it is not a result."""
        user = next(iter(self.users)) if len(self.users) == 1 and not self.output_slots else None
        return user if user is not None and user.op in ops else None

    def made_by(self, *ops: str) -> Node | None:
        return self.producer if self.producer is not None and self.producer.op in ops else None

    def __repr__(self) -> str:
        return f"<{self.aval.str_short(short_dtypes=True)}>"


@dataclass(frozen=True, slots=True)
class Step:
    """One rewrite in a node's ancestry."""

    rule: str
    replaced: Hashable
    incidental: bool


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One application of a JAX primitive."""

    primitive: Any
    inputs: list[Value]
    params: Mapping[str, Any]
    source: Any
    context: Any
    # Sorts nodes in program order. A replacement extends the position of what it replaces.
    position: tuple[int, ...]
    effects: frozenset[Any] = frozenset()
    outputs: list[Value] = field(default_factory=list)
    # Nested graphs, under the name of the parameter that held their jaxprs.
    bodies: dict[str, list[Graph]] = field(default_factory=dict)
    lineage: tuple[Step, ...] = ()
    # The primitive's name, which rules and prices read millions of times.
    op: str = field(init=False)

    def __post_init__(self) -> None:
        self.op = self.primitive.name

    @property
    def is_kernel(self) -> bool:
        return holds_kernel(self.op, self.params)

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def __repr__(self) -> str:
        return f"<{self.op} at {self.position}>"


def holds_kernel(op: str, params: Mapping[str, Any]) -> bool:
    """Whether an operation is a Pallas kernel, which Mosaic GPU wraps in a call with a batching rule."""
    pending = list(jex.jaxprs_in_params(params)) if op == "custom_vmap_call" else []
    while pending:
        for eqn in pending.pop().eqns:
            if eqn.primitive.name in ops.KERNELS:
                return True
            pending += jex.jaxprs_in_params(eqn.params)
    return op in ops.KERNELS


class Graph:
    """A function of arrays. Nodes with effects keep their order; the rest follow their data."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.nodes: dict[Node, None] = {}
        self._constants: dict[Hashable, Value] = {}
        self._insertions = 0

    def positions_after(self, position: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        """Unused positions, in order, between `position` and whatever follows it."""
        self._insertions += 1
        prefix = (*position, -self._insertions)
        return ((*prefix, number) for number in itertools.count())

    def constant(self, literal: Any, aval: Any) -> Value:
        # Small constants are told apart by their bits, so that 0.0 is not -0.0; large ones by identity.
        on_host = isinstance(literal, int | float | complex | np.generic | np.ndarray)
        is_small = on_host and np.size(literal) <= _MAX_COMPARED
        key = aval, (np.asarray(literal).tobytes() if is_small else id(literal))
        if key not in self._constants:
            self._constants[key] = Value(aval, literal=literal)
        return self._constants[key]

    def add(self, node: Node, avals: Iterable[Any]) -> list[Value]:
        node.outputs = [Value(aval, node) for aval in avals]
        for value in node.inputs:
            value.users[node] = None
        self.nodes[node] = None
        return node.outputs

    def set_outputs(self, values: Sequence[Value]) -> None:
        for value in self.outputs:
            value.output_slots.clear()
        self.outputs = list(values)
        for slot, value in enumerate(values):
            value.output_slots.append(slot)

    def replace_uses(self, old: Value, new: Value) -> None:
        if old is new:
            return
        for user in old.users:
            user.inputs = [new if value is old else value for value in user.inputs]
            for body in user.bodies.values():
                for value in (value for graph in body for value in graph.inputs if value.outer is old):
                    value.outer = new
        new.users.update(old.users)
        for slot in old.output_slots:
            self.outputs[slot] = new
        new.output_slots += old.output_slots
        old.users, old.output_slots = {}, []

    def interpose(self, value: Value, beside: Node, primitive: Any, params: Mapping[str, Any]) -> None:
        """Sends every use of `value` through an operation that keeps its type, with `beside`'s source."""
        position = next(self.positions_after(value.producer.position if value.producer else (-1,)))
        node = Node(primitive, [], params, beside.source, beside.context, position)
        self.replace_uses(value, self.add(node, [value.aval])[0])
        node.inputs, value.users[node] = [value], None

    def remove_if_dead(self, *nodes: Node) -> None:
        """Removes those of `nodes` that nothing needs, and whatever only they needed."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node not in self.nodes or node.effects or any(value.is_used for value in node.outputs):
                continue
            del self.nodes[node]
            for value in node.inputs:
                value.users.pop(node, None)
                if value.producer is not None:
                    pending.append(value.producer)

    def schedule(self) -> list[Node]:
        """The nodes in an order in which they can run."""
        return sorted(self.nodes, key=lambda node: node.position)

    def walk(self) -> Iterator[Graph]:
        """This graph and every graph nested in it."""
        pending = [self]
        while pending:
            graph = pending.pop()
            yield graph
            pending += [inner for node in graph.nodes for body in node.bodies.values() for inner in body]

    def to_networkx(self) -> nx.DiGraph[Node | Value]:
        """Nodes and values as the vertices of a bipartite graph, with extra edges that order effects."""
        import networkx as nx

        result: nx.DiGraph[Node | Value] = nx.DiGraph()
        result.add_nodes_from([*self.inputs, *self.outputs])
        previous_effect = None
        for node in self.schedule():
            result.add_node(node, op=node.op)
            result.add_edges_from(((value, node) for value in node.inputs), kind="operand")
            result.add_edges_from(((node, value) for value in node.outputs), kind="result")
            if node.effects:
                if previous_effect is not None:
                    result.add_edge(previous_effect, node, kind="effect")
                previous_effect = node
        return result
