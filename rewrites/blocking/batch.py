"""Finds a batch: an axis that much of a program never mixes, and at most sums over at the end."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp

from graphopt import compat
from graphopt.ir import ops
from graphopt.ir.axes import Axis
from graphopt.ir.graph import Node, Value
from graphopt.ir.labels import labelling
from graphopt.ir.reshapes import is_reshape, long_axes
from graphopt.ir.walk import ancestors
from graphopt.rewrites.arithmetic.random_bits import is_one_stream
from graphopt.rewrites.precision import has_algorithm

# How many axes are followed, and how many of the stages along each are weighed.
_MAX_AXES, _MAX_STAGES = 4, 3
# An axis that gives this many blocks is as good as any longer one.
_AMPLE = 16
# The ends of `associative_scan` slice, add and join arrays that have no elements.
_MAY_BE_EMPTY = ops.ELEMENTWISE | {"broadcast_in_dim", "concatenate", "pad", "slice", "split"}


class Cut(NamedTuple):
    """Where the batch lies in each operand and result of a node. Without it, every block has the whole."""

    operands: list[Axis | None]
    results: list[Axis | None]


@dataclass(frozen=True)
class Batch:
    """Nodes that can run as one loop over blocks: nothing that they need is computed from their results."""

    length: int
    # In program order.
    cuts: Mapping[Node, Cut]

    def axis_of(self, result: Value) -> Axis | None:
        assert result.producer is not None
        return self.cuts[result.producer].results[result.producer.outputs.index(result)]

    def is_sum(self, result: Value) -> bool:
        """Whether each block has only a share of it. A barrier passes on whole what lacks the batch."""
        return self.axis_of(result) is None and result.made_by("optimization_barrier") is None

    def is_at_hand(self, value: Value, axis: Axis | None) -> bool:
        """Whether a block computes the very part of `value` that is cut along `axis`."""
        return value.producer in self.cuts and not self.is_sum(value) and self.axis_of(value) == axis

    @cached_property
    def sources(self) -> list[tuple[Value, Axis | None]]:
        """What the blocks read and do not compute, and how each is cut."""
        read = (
            pair for node, cut in self.cuts.items() for pair in zip(node.inputs, cut.operands, strict=True)
        )
        return [pair for pair in dict.fromkeys(read) if not self.is_at_hand(*pair)]

    @cached_property
    def outputs(self) -> list[Value]:
        results = (value for node in self.cuts for value in node.outputs)
        return [v for v in results if v.output_slots or not self.cuts.keys() >= v.users.keys()]

    @property
    def promise(self) -> float:
        """A rough count of the bytes that blocks would keep from being made whole."""
        made = sum(value.nbytes for node in self.cuts for value in node.outputs)
        return (made - 2 * sum(value.nbytes for value in self.outputs)) * (1 - 1 / min(self.length, _AMPLE))


def best_batch(nodes: Sequence[Node]) -> Batch | None:
    stages = (stage for seed, axis in _seeds(nodes) for stage in _stages(_followed(seed, axis)))
    return max(stages, key=lambda stage: stage.promise, default=None)


def dimension_with(value: Value, axis: Axis) -> int | None:
    """The dimension of which `axis` is the whole or a factor."""
    for dimension in long_axes(value):
        outer, size = Axis.of(value, dimension)
        if outer * size and axis.outer % outer == 0 and outer * size % (axis.outer * axis.size) == 0:
            return dimension
    return None


def counted_dimensions(node: Node, axis: Axis) -> range:
    """For a result that follows from where its elements lie along `axis`: all the dimensions that count."""
    if not (node.op == "iota" or is_one_stream(node)) or not 0 < node.output.size < 2**31:
        return range(0)
    dimension = dimension_with(node.output, axis)
    if node.op == "iota":
        is_along = dimension == node.params["dimension"] and node.output.dtype.kind != "c"
        return range(node.params["dimension"], node.params["dimension"] + is_along)
    return range(0 if dimension is None else node.output.ndim)


def _seeds(nodes: Sequence[Node]) -> list[tuple[Value, Axis]]:
    """The axes that the most bytes share, each with the largest value that has it."""
    values = (value for node in nodes for value in node.outputs if value.is_plain_array and value.size)
    shared, largest = Counter[Axis](), dict[Axis, Value]()
    for value in sorted(values, key=lambda value: -value.nbytes):
        for axis in (Axis.of(value, dimension) for dimension in long_axes(value)):
            shared[axis] += value.nbytes
            largest.setdefault(axis, value)
    return [(largest[axis], axis) for axis, _ in shared.most_common(_MAX_AXES)]


def _followed(seed: Value, seed_axis: Axis) -> Batch:
    """Every node that the axis reaches and that can be cut along it, though some may wait on others' sums."""
    cuts: dict[Node, Cut] = {}
    pending, seen = deque([(seed, seed_axis)]), {(seed, seed_axis)}
    while pending:
        value, axis = pending.popleft()
        for node in (value.producer, *value.users):
            if node is None or (node in cuts and node.op != "optimization_barrier"):
                continue
            if (cut := _cut(node, value, axis, cuts.get(node))) is not None:
                cuts[node] = cut
                pairs = zip((*node.inputs, *node.outputs), (*cut.operands, *cut.results), strict=True)
                new = dict.fromkeys((v, each) for v, each in pairs if each and (v, each) not in seen)
                seen.update(new)
                pending += new
    return Batch(seed_axis.size, dict(sorted(cuts.items(), key=lambda item: item[0].position)))


def _cut(node: Node, value: Value, axis: Axis, so_far: Cut | None) -> Cut | None:
    """The cut in which `value`, an operand or a result, has `axis`."""
    values = [*node.inputs, *node.outputs]
    slot, count = values.index(value), len(node.inputs)
    counts = counted_dimensions(node, axis)
    if compat.is_annotated(node.context) or not all(map(_is_ordinary, node.outputs if counts else values)):
        return None
    if counts:
        return Cut([None] * count, [axis])
    if node.op == "optimization_barrier":
        passed: list[Axis | None] = so_far.operands if so_far else [None] * count
        passed[slot % count] = passed[slot % count] or axis
        return Cut(passed, passed)
    if not all(each.size for each in values) and (node.op not in _MAY_BE_EMPTY or is_reshape(node)):
        return None
    if is_reshape(node):
        return Cut([axis], [axis]) if all(dimension_with(v, axis) is not None for v in values) else None
    if (found := labelling(node, even_if_empty=True)) is None or (
        dimension := dimension_with(value, axis)
    ) is None:
        return None
    labels = [list(each) for each in (*found.operands, *found.results)]
    if (label := labels[slot][dimension]) is None:
        return None
    within = axis.outer // Axis.of(value, dimension).outer
    axes = [
        Axis(Axis.of(each, own.index(label)).outer * within, axis.size) if label in own else None
        for each, own in zip(values, labels, strict=True)
    ]
    if any(each and not each.outer for each in axes):
        return None
    can_add = found.reduction == "reduce_sum" and not has_algorithm(node) and _adds_up(node)
    return Cut(axes[:count], axes[count:]) if can_add or all(axes[count:]) else None


def _is_ordinary(value: Value) -> bool:
    if not value.is_plain_array:
        return False
    # The loop's own arrays would be typed with no mesh.
    return not compat.varying_axes(value.aval) and not value.aval.sharding.mesh.explicit_axes


def _adds_up(node: Node) -> bool:
    """An integer product is no sum of its shares if it saturates, or truncates a sum of floats."""
    total = node.outputs[0]
    if jnp.issubdtype(total.dtype, jnp.inexact):
        return total.dtype.itemsize >= 2
    return total.dtype.itemsize >= 4 and not any(jnp.issubdtype(v.dtype, jnp.inexact) for v in node.inputs)


def _stages(whole: Batch) -> Iterator[Batch]:
    """A node's stage is the number of times that all the blocks must be done before it can start."""
    stages: dict[Node, int] = {}
    weights = Counter[int]()
    for node in ancestors(value for each in whole.cuts for value in each.outputs):
        cut = whole.cuts.get(node)
        stages[node] = 0
        for slot, value in enumerate(node.inputs):
            if value.producer is not None:
                waits = value.producer in whole.cuts and not (
                    cut and whole.is_at_hand(value, cut.operands[slot])
                )
                stages[node] = max(stages[node], stages[value.producer] + waits)
        weights[stages[node]] += sum(value.nbytes for value in node.outputs) if cut else 0
    for last, _ in weights.most_common(_MAX_STAGES):
        # Earlier stages join it, but for what has to be whole before it starts.
        ready = Batch(whole.length, {node: cut for node, cut in whole.cuts.items() if stages[node] <= last})
        before = set(ancestors(value for value, _ in ready.sources))
        if cuts := {node: cut for node, cut in ready.cuts.items() if node not in before}:
            yield Batch(whole.length, cuts)
