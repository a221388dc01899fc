"""The normal form of a separable convolution: depthwise, any per-channel elementwise work, pointwise.

Reshapes may come anywhere between the two, as `vmap` leaves them, so the intermediate is thought of as a
flat array of shape (outer, channels, inner).
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from graphopt.ir import ops
from graphopt.ir.facts import Facts
from graphopt.ir.graph import Node, Value
from graphopt.ir.reshapes import is_reshape
from graphopt.ir.subgraph import Subgraph
from graphopt.rewrites.broadcast.view import Run, merged, operand_view
from graphopt.rewrites.convolution.form import Convolution, arrange
from graphopt.rewrites.precision import as_parameter, has_algorithm, precision_of

MAX_CHAIN = 64


@dataclass(frozen=True)
class Pointwise:
    """A product over one axis of `activations` with a matrix, spelled as a convolution or as a dot."""

    activations: Value
    axis: int
    matrix: Value
    precision: Any
    # The matrix as (channels, features).
    as_matrix: Callable[[Array], Array]
    # The result, from an array like `activations` with features along `axis`.
    as_result: Callable[[Array], Array]

    @property
    def features(self) -> int:
        return self.matrix.size // self.activations.shape[self.axis]

    @property
    def split(self) -> tuple[int, int, int]:
        return _around(self.activations.shape, self.axis)


@dataclass(frozen=True)
class Chain:
    """Elementwise work on the depthwise result, whose other operands are the same at every pixel."""

    source: Value
    subgraph: Subgraph
    # What each such operand is a view of: a scalar, or one number for each channel.
    bases: dict[Value, Value]

    @property
    def nodes(self) -> Sequence[Node]:
        return self.subgraph.nodes

    @property
    def operands(self) -> list[Value]:
        return [base for base in dict.fromkeys(self.bases.values()) if not _is_literal_scalar(base)]

    @property
    def arithmetic(self) -> list[Node]:
        return [node for node in self.nodes if not is_reshape(node)]

    def __call__(self, tile: Array, *operands: Array) -> Array:
        """Applies the chain to an array of any shape, given `operands` broadcast to that shape."""
        given = dict(zip(self.operands, operands, strict=True))
        arrays = {self.source: tile}
        for value, base in self.bases.items():
            arrays[value] = given[base] if base in given else jnp.full(tile.shape, base.literal, base.dtype)
        result: Array = self.subgraph.on_elements(*(arrays[value] for value in self.subgraph.inputs))[0]
        return result


@dataclass(frozen=True)
class Separable:
    ROOTS: ClassVar[frozenset[str]] = frozenset({"conv_general_dilated", "dot_general"})

    depthwise: Convolution
    chain: Chain
    pointwise: Pointwise
    result: Value

    @classmethod
    def read(cls, value: Value, facts: Facts) -> Self | None:
        for pointwise in _read_pointwise(value, facts):
            if not facts.follows_from(pointwise.activations, "conv_general_dilated"):
                continue
            chain = _read_chain(pointwise, facts)
            depthwise = None if chain is None else Convolution.read(chain.source, facts)
            if chain is None or depthwise is None or not depthwise.is_depthwise:
                continue
            if depthwise.groups == 1 or not depthwise.axes:
                continue
            if _around(chain.source.shape, depthwise.result_layout.index("g")) == pointwise.split:
                return cls(depthwise, chain, pointwise, value)
        return None

    @property
    def operands(self) -> list[Value]:
        return [*self.depthwise.operands, self.pointwise.matrix, *self.chain.operands]

    @property
    def is_private(self) -> bool:
        """Whether nothing else needs the intermediate values, as a backward pass does."""
        inside = {*self.chain.nodes, self.result.producer}
        values = [self.chain.source, *(node.output for node in self.chain.nodes)]
        return all(not value.output_slots and inside.issuperset(value.users) for value in values)

    @property
    def steps(self) -> Hashable:
        """Everything after the depthwise step, but for which arrays it takes."""
        chain, last = self.chain, self.result.producer
        nodes = [*chain.nodes, *([last] if last else [])]
        known = [chain.source, self.pointwise.matrix, *chain.operands, *(node.output for node in nodes)]

        def name(value: Value) -> Hashable:
            base = chain.bases.get(value, value)
            return known.index(base) if base in known else np.asarray(base.literal).tobytes(), value.aval

        return tuple((node.op, repr(node.params), *map(name, node.inputs)) for node in nodes)

    def finish(self, product: Array) -> Array:
        """The result, from anything that reshapes to (outer, features, inner)."""
        shape = list(self.pointwise.activations.shape)
        shape[self.pointwise.axis] = self.pointwise.features
        return self.pointwise.as_result(product.reshape(shape)).astype(self.result.dtype)


def _around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _is_literal_scalar(value: Value) -> bool:
    return value.literal is not None and not value.shape


def _read_pointwise(value: Value, facts: Facts) -> list[Pointwise]:
    if (node := value.made_by("dot_general")) is not None:
        (summed, batched) = node.params["dimension_numbers"]
        sides = [side for side in (0, 1) if node.inputs[1 - side].ndim == 2]
        is_plain = len(summed[0]) == 1 and not batched[0] and node.inputs[0].dtype == node.inputs[1].dtype
        return [_dot(node, side) for side in sides] if is_plain and not has_algorithm(node) else []
    conv = Convolution.read(value, facts)
    if conv is None or not conv.is_pointwise:
        return []
    have = conv.image_layout.replace("gi", "o")
    return [
        Pointwise(
            conv.image,
            have.index("o"),
            conv.filter,
            conv.precision,
            as_matrix=lambda filter_: conv.filter_as(filter_, "io"),
            as_result=lambda product: arrange(product, have, conv.result_layout.replace("g", "")),
        )
    ]


def _dot(node: Node, side: int) -> Pointwise:
    summed = node.params["dimension_numbers"][0]
    axis, matrix_axis = summed[side][0], summed[1 - side][0]
    return Pointwise(
        node.inputs[side],
        axis,
        node.inputs[1 - side],
        as_parameter(precision_of(node)),
        as_matrix=lambda matrix: matrix.T if matrix_axis else matrix,
        as_result=lambda product: jnp.moveaxis(product, axis, 0 if side else -1),
    )


def _read_chain(pointwise: Pointwise, facts: Facts) -> Chain | None:
    outer, channels, inner = pointwise.split
    size = outer * channels * inner
    uniform = merged([Run(size, True)]), merged([Run(outer, True), Run(channels, False), Run(inner, True)])

    def base_of(operand: Value, shape: tuple[int, ...]) -> Value | None:
        view = operand_view(operand, shape, facts)
        return view.base if view.runs in uniform and view.base.size < size else None

    def admits(node: Node) -> bool:
        is_step = (node.op in ops.ELEMENTWISE or is_reshape(node)) and node.output.size == size
        return is_step and base_of(node.output, node.output.shape) is None

    subgraph = Subgraph.leading_to([pointwise.activations], admits, MAX_CHAIN)
    sources = [v for v in subgraph.inputs if v.made_by("conv_general_dilated") and v.size == size]
    if len(sources) != 1:
        return None
    bases, others = {}, set(subgraph.inputs) - set(sources)
    for node in subgraph.nodes:
        for operand in filter(others.__contains__, node.inputs):
            if is_reshape(node) or (base := base_of(operand, node.output.shape)) is None:
                return None
            bases[operand] = base
    return Chain(sources[0], subgraph, bases)
