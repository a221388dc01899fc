"""Runs a batch as a loop over its blocks, which adds up the sums and fills in the other results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphopt.engine.splice import replaying
from graphopt.ir.axes import Axis
from graphopt.ir.graph import Node, Value
from graphopt.ir.subgraph import apply_to_tiles
from graphopt.rewrites.arithmetic.random_bits import bits_at
from graphopt.rewrites.blocking.batch import Batch, counted_dimensions, dimension_with
from graphopt.rewrites.precision import accumulator

Results = dict[Value, Array]


@dataclass(frozen=True)
class BlockLoop:
    batch: Batch
    size: int

    @property
    def operands(self) -> list[Value]:
        """Numbers stay in the loop's body, where XLA can simplify by them."""
        values = dict.fromkeys(value for value, _ in self.batch.sources)
        return [value for value in values if value.ndim or value.literal is None]

    def __call__(self, *arrays: Array) -> list[Array]:
        batch, given = self.batch, dict(zip(self.operands, arrays, strict=True))
        built = [value for value in batch.outputs if batch.axis_of(value) or batch.is_sum(value)]

        def add_block(start: Array | int, size: int, carried: list[Array]) -> list[Array]:
            results = dict(zip(built, carried, strict=True))
            self._run(given, start, size, results)
            return list(results.values())

        carried = [self._initial(value, given) for value in built]
        count, rest = divmod(batch.length, self.size)
        carried = lax.fori_loop(0, count, lambda k, c: add_block(k * self.size, self.size, c), carried)
        if rest:
            carried = add_block(batch.length - rest, rest, carried)
        known = given | {value: x.astype(value.dtype) for value, x in zip(built, carried, strict=True)}
        return [known.get(value, value.literal) for value in map(self._behind_barriers, batch.outputs)]

    def _initial(self, value: Value, given: Mapping[Value, Array]) -> Array:
        if self.batch.is_sum(value) and (scatter := value.made_by("scatter-add")):
            table = self._behind_barriers(scatter.inputs[0])
            return jnp.asarray(given.get(table, table.literal))
        return jnp.zeros(value.shape, accumulator(value.dtype) if self.batch.is_sum(value) else value.dtype)

    def _behind_barriers(self, value: Value) -> Value:
        batch = self.batch
        while (barrier := value.producer) in batch.cuts and batch.is_at_hand(value, None):
            assert barrier is not None
            value = barrier.inputs[barrier.outputs.index(value)]
        return value

    def _run(self, given: Mapping[Value, Array], start: Array | int, size: int, results: Results) -> None:
        known: dict[tuple[Value, Axis | None], Any] = {}
        for value, axis in self.batch.sources:
            whole = given.get(value, value.literal)
            known[value, axis] = whole if axis is None else _read(whole, value, axis, start, size)
        for number, (node, cut) in enumerate(self.batch.cuts.items()):
            tiles, first = (
                [known[pair] for pair in zip(node.inputs, cut.operands, strict=True)],
                node.outputs[0],
            )
            with replaying(number), node.context.manager:
                if self.batch.is_sum(first):
                    results[first] = _added(results[first], node, tiles)
                    continue
                computed = _on_block(node, tiles, cut.results[0], start, size)
            for value, axis, tile in zip(node.outputs, cut.results, computed, strict=True):
                known[value, axis] = tile
                if axis is not None and value in results:
                    results[value] = _written(results[value], tile, value, axis, start, size)


def _on_block(
    node: Node, tiles: Sequence[Array], axis: Axis | None, start: Array | int, size: int
) -> Sequence[Array]:
    result = node.outputs[0]
    if axis is None or not (counted := counted_dimensions(node, axis)):
        return apply_to_tiles(node, tiles, _block_shape(result, axis, size))
    (dimension, whole), (_, shape) = _factored(result, axis, axis.size), _factored(result, axis, size)
    end = counted.stop + len(shape) - result.ndim
    positions = jnp.asarray(start, np.int32) * math.prod(whole[dimension + 1 : end])
    for each in range(counted.start, end):
        positions += lax.broadcasted_iota(np.int32, shape, each) * math.prod(whole[each + 1 : end])
    block = positions.astype(result.dtype) if node.op == "iota" else bits_at(node, tiles[0], positions)
    return [block.reshape(_block_shape(result, axis, size))]


def _added(total: Array, node: Node, tiles: Sequence[Array]) -> Array:
    if node.op == "scatter-add":
        added: Array = apply_to_tiles(node, [total, *tiles[1:]], total.shape)[0]
        return added
    wider = {}
    if total.dtype != node.output.dtype:  # a share must not be rounded before it is added
        tiles = [tile.astype(total.dtype) for tile in tiles]
        wider = {name: total.dtype for name in node.params if name == "preferred_element_type"}
    (share,) = apply_to_tiles(node, tiles, total.shape, **wider)
    return lax.add(total, share)


def _factored(value: Value, axis: Axis, size: int) -> tuple[int, tuple[int, ...]]:
    """Which dimension the batch is, in a shape that gives it one of its own of this size."""
    dimension = dimension_with(value, axis)
    assert dimension is not None
    outer, length = Axis.of(value, dimension)
    within = axis.outer // outer
    before, after = ([n] * (n > 1) for n in (within, length // within // axis.size))
    return dimension + len(before), (
        *value.shape[:dimension],
        *before,
        size,
        *after,
        *value.shape[dimension + 1 :],
    )


def _block_shape(value: Value, axis: Axis | None, size: int) -> list[int]:
    if axis is None:
        return list(value.shape)
    dimension = dimension_with(value, axis)
    return [n // axis.size * size if k == dimension else n for k, n in enumerate(value.shape)]


def _read(whole: Array, value: Value, axis: Axis, start: Array | int, size: int) -> Array:
    dimension, shape = _factored(value, axis, axis.size)
    block = lax.dynamic_slice_in_dim(
        whole.reshape(shape), start, size, dimension, allow_negative_indices=False
    )
    return block.reshape(_block_shape(value, axis, size))


def _written(whole: Array, tile: Array, value: Value, axis: Axis, start: Array | int, size: int) -> Array:
    dimension, shape = _factored(value, axis, axis.size)
    block = tile.reshape(_factored(value, axis, size)[1])
    written = lax.dynamic_update_slice_in_dim(
        whole.reshape(shape), block, start, dimension, allow_negative_indices=False
    )
    return written.reshape(value.shape)
