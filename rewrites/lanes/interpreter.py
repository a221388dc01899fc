"""Runs the nodes of a batched program on the tiles of one lane."""

import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from graphopt.engine.rules import require
from graphopt.ir import movement, ops
from graphopt.ir.graph import Graph, Node, Value
from graphopt.rewrites.lanes import arithmetic, control, indexing, linalg, pairs
from graphopt.rewrites.lanes.expressions import (
    BOOL,
    INDEX,
    Expression,
    apply,
    constant,
    convert,
    parameter,
    select,
)
from graphopt.rewrites.lanes.layout import ADDITIVE, Layout, added_operands
from graphopt.rewrites.lanes.tiles import (
    MAX_SCALARS,
    Scalars,
    Tile,
    as_scalars,
    constants,
    each,
    filled,
    tabulate,
)

MAX_WORK = 60_000
"""Operations on scalars before any are folded. It bounds the time to read a program."""

_READS, _WRITES = frozenset({"dynamic_slice", "gather"}), ops.SCATTERS | {"dynamic_update_slice"}
_MOVES = frozenset({*movement.MOVES, "split", "unstack"})
# These treat the two parts of a complex number or a key alike.
_PARTWISE = ADDITIVE | _READS | {"cumsum", "dynamic_update_slice", "scatter", "scatter-add", "select_n"}
STRAIGHT = (
    ops.ELEMENTWISE
    | ops.REDUCTIONS
    | _MOVES
    | _READS
    | _WRITES
    | {
        *arithmetic.RUNNING,
        *linalg.ALGORITHMS,
        "argmax",
        "argmin",
        "bitcast_convert_type",
        "dot_general",
        "iota",
    }
)
_IDENTITIES = frozenset({"optimization_barrier", "pvary"})
_CALLS = frozenset({"checkpoint", "remat2"})
OPS = STRAIGHT | _IDENTITIES | _CALLS | pairs.RANDOM | {*control.OPS, "empty2", "threefry2x32"}

Parts = Sequence[Tile]
"""One tile, or two for complex numbers and keys."""


def work(node: Node, layout: Layout) -> int:
    """About how many operations on scalars `node` takes."""
    sizes = [min(layout.tile_size(value), MAX_SCALARS) for value in (*node.inputs, *node.outputs)]
    if node.op == "dot_general":
        return 2 * sizes[-1] * arithmetic.terms(node, layout.tile(node.inputs[0]))
    if node.op in linalg.ALGORITHMS:
        return 2 * max(sizes) * node.inputs[0].shape[-1]
    if node.op in ("gather", *ops.SCATTERS):
        return sizes[1] * min(sizes[0], 4 * indexing.MAX_SELECTED)
    return 1 if node.op in _MOVES else max(sizes)


class Interpreter:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.coordinates = [parameter(INDEX) for _ in layout.axes]
        self._work = 0

    def run(self, nodes: Iterable[Node], known: dict[Value, Parts], goals: Sequence[Value]) -> list[Parts]:
        def read(value: Value) -> Parts:
            return known[value] if value in known else self._literal(value)

        for node in nodes:
            self._work += work(node, self.layout)
            require(self._work <= MAX_WORK, f"a lane would take over {MAX_WORK:,} operations")
            operands = [read(value) for value in node.inputs]
            for position in added_operands(node):
                operands[position] = self.as_share(operands[position], node.inputs[position], node.outputs[0])
            known.update(zip(node.outputs, self._node(node, operands), strict=True))
        return [read(value) for value in goals]

    def call(self, graph: Graph, operands: Sequence[Parts]) -> list[Parts]:
        return self.run(graph.schedule(), dict(zip(graph.inputs, operands, strict=True)), graph.outputs)

    def as_share(self, parts: Parts, source: Value, target: Value) -> Parts:
        """What is added once to a sum over the lanes goes to the first of them."""
        for axis, coordinate in zip(self.layout.axes, self.coordinates, strict=True):
            if target in axis.sums and source not in axis.sums and source not in axis.within:
                is_first = apply("eq", coordinate, 0)
                zero = constant(0, pairs.part_types(source)[0])
                parts = [each(select, is_first, zero, as_scalars(part)) for part in parts]
        return parts

    def positions(self, value: Value, dimensions: range) -> Scalars:
        """The row-major index of each element among those that differ from it only along `dimensions`."""
        require(value.size < 2**31, "an array has 2^31 elements or more")
        factors = self.layout.factors(value)
        start, offsets, stride = constant(0, INDEX), np.zeros((), int), 1
        for size, dimension, lane_axis in reversed(factors):
            step = stride if dimension in dimensions else 0
            if lane_axis is None:
                offsets = np.add.outer(step * np.arange(size), offsets)
            else:
                start += self.coordinates[lane_axis] * step
            stride *= size if step else 1
        return each(Expression.__add__, start, constants(offsets.reshape(self.layout.tile(value)), INDEX))

    def _literal(self, value: Value) -> Parts:
        if value.literal is None:  # NumPy would make a NaN of it
            raise LookupError(f"a lane reads {value}, which it was not given")
        is_known = value.is_plain_array and not isinstance(value.literal, jax.core.Tracer)
        require(
            is_known and self.layout.tile(value) == value.shape,
            "a loop's body holds a constant for each lane",
        )
        return pairs.written_out(np.asarray(value.literal, value.dtype))

    def _node(self, node: Node, operands: list[Parts]) -> Sequence[Parts]:
        op = node.op
        if op in _IDENTITIES:
            return operands
        if op in control.OPS:
            return control.OPS[op](self, node, operands)
        if op in _CALLS:
            return self.call(node.bodies["jaxpr"][0], operands)
        if (call := self.layout.opened(node)) is not None:
            return self.call(call.graph, [operands[node.inputs.index(value)] for value in call.operands])
        counts = [len(pairs.part_types(value)) for value in (*node.inputs, *node.outputs)]
        if op in _PARTWISE or op == "empty2" or (max(counts) == 1 and op != "threefry2x32"):
            by_part = (self._part(node, [x[n % len(x)] for x in operands], n) for n in range(counts[-1]))
            return list(zip(*by_part, strict=True))
        scalars = [[as_scalars(part) for part in parts] for parts in operands]
        if op == "threefry2x32":
            return [[half] for half in pairs.threefry(*(parts[0] for parts in scalars))]
        if op in pairs.RANDOM:
            return [pairs.of_keys(node, scalars, self.positions)]
        is_complex = all(value.is_plain_array for value in node.inputs) and op in (
            *ops.ELEMENTWISE,
            "dot_general",
        )
        require(is_complex, f"a lane has no {op} of complex numbers or of keys")
        return [pairs.of_complex(node, *scalars)]

    def _part(self, node: Node, operands: list[Tile], number: int) -> Sequence[Tile]:
        op, tile = node.op, self.layout.tile(node.outputs[0])
        if op in _READS or op in _WRITES:
            return [_indexed(node, operands[0], list(map(as_scalars, operands[1:])), tile, number)]
        if op == "slice" and not node.params["strides"] and math.prod(operands[0].shape) > MAX_SCALARS:
            return [indexing.window(operands[0], list(constants(node.params["start_indices"], INDEX)), tile)]
        xs = list(map(as_scalars, operands))
        if op == "broadcast_in_dim" and math.prod(tile) > MAX_SCALARS and xs[0].size == 1:
            return [filled(xs[0].item(), tile)]
        require(
            math.prod(tile) <= MAX_SCALARS,
            f"a lane would compute on an array of {math.prod(tile):,} elements",
        )
        if op in _MOVES:
            return _moved(node, xs, tile)
        if op in linalg.ALGORITHMS:
            return linalg.factorise(node, xs)
        if op == "iota":
            dimension = node.params["dimension"]
            counts = self.positions(node.output, range(dimension, dimension + 1))
            return [each(lambda count: convert(count, node.output.dtype), counts)]
        if op == "empty2":
            return [tabulate((), lambda _: constant(0, pairs.part_types(node.output)[0]))]
        require(op in STRAIGHT, f"a lane has no {op}")
        return [arithmetic.compute(node, *xs)]


def _moved(node: Node, xs: list[Scalars], tile: tuple[int, ...]) -> list[Scalars]:
    params = dict(node.params)
    if node.op == "split":
        # The axis is whole in every lane.
        return np.split(xs[0], np.cumsum(params["sizes"])[:-1], params["axis"])
    if node.op == "unstack":
        return [np.moveaxis(xs[0], params["axis"], 0)[row, ...] for row in range(len(node.outputs))]
    params |= {name: tile for name in ("shape", "new_sizes") if name in params}
    return [np.asarray(movement.MOVES[node.op](xs, params), object).reshape(tile)]


def _indexed(node: Node, table: Tile, xs: list[Scalars], tile: tuple[int, ...], number: int) -> Tile:
    if node.op == "dynamic_slice":
        return indexing.window(table, [x.item() for x in xs], tile)
    if node.op == "dynamic_update_slice":
        return indexing.updated(table, [x.item() for x in xs[1:]], xs[0], constant(True, BOOL), None)
    if node.op != "gather":
        return indexing.scatter(node, table, *xs)
    fill = node.params["fill_value"]
    require(fill is None or node.output.is_plain_array, "a lookup of keys fills in those that are missing")
    is_complex = fill is not None and node.output.dtype.kind == "c"
    return indexing.gather(node, table, xs[0], (np.real, np.imag)[number](fill) if is_complex else fill)
