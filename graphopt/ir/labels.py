"""How one operation relates the axes of its operands and results, labelled as in an einsum.

Cutting every axis of one label into the same number of equal pieces cuts the work into independent pieces.
If no result has the label, the pieces' results are combined by a reduction. If no operand has it, they are
all the same. An axis labelled None is mixed in some other way, or counted by `iota`, and must stay whole.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import jax

from graphopt.ir import ops
from graphopt.ir.graph import Node, Value
from graphopt.ir.reshapes import is_reshape

Labels = Sequence[Hashable]


class Labelling(NamedTuple):
    operands: Sequence[Labels]
    results: Sequence[Labels]
    # What is done along the labels that no result has: "reduce_sum", "reduce_max", "argmin" and so on.
    reduction: str | None = None


_IN_PLACE = ops.ELEMENTWISE | frozenset(
    """
    eq_to igamma igammac le_to lt_to name polygamma pvary reshard stop_gradient threefry2x32 zeta
    """.split()  # noqa: SIM905
)
_WINDOWED = frozenset(
    {"reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_scatter_add"}
)
# The parameter that names the one axis along which each of these mixes elements.
_ALONG = dict.fromkeys(("concatenate", "iota", "sort"), "dimension") | dict.fromkeys(
    ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split", "top_k"), "axis"
)
# These work on so many last axes of their first operand. The axes before are a batch, of every array.
_CORE_RANKS = {"lu_pivots_to_permutation": 1, "tridiagonal_solve": 1} | dict.fromkeys(
    ("cholesky", "eig", "eigh", "geqrf", "householder_product", "lu", "qr", "svd", "triangular_solve"), 2
)
_RANDOM = ops.DRAWS | {"random_unwrap", "random_wrap"}


def labelling(node: Node, *, even_if_empty: bool = False) -> Labelling | None:
    """None for an operation that is unknown or has bodies, which `graphopt.ir.axes` looks into."""
    values = (*node.inputs, *node.outputs)
    if (
        node.effects
        or not node.outputs
        or not all(has_elements(v) or (even_if_empty and v.is_plain_array) for v in values)
    ):
        return None
    op, params, shapes = node.op, node.params, [value.shape for value in node.inputs]
    result = node.outputs[0].shape
    axes = range(len(result))
    if (whole := _whole_axes(node)) is not None:
        kept = _except(axes, whole)
        operands = [_where_equal(kept, shape, result) if shape else [] for shape in shapes]
        return Labelling(operands, [kept] * len(node.outputs))
    if (rank := _batch_rank(node)) is not None:
        batch = result[:rank]
        return Labelling(
            [_leading(v, batch) for v in node.inputs], [_leading(v, batch) for v in node.outputs]
        )
    if op == "broadcast_in_dim":
        kept = params["broadcast_dimensions"]
        return Labelling([_where_equal(kept, shapes[0], [result[axis] for axis in kept])], [axes])
    if op == "transpose":
        return Labelling([axes], [params["permutation"]])
    if op == "stack":
        stacked = params["axis"]
        return Labelling([_without(axes, [stacked])] * len(shapes), [_except(axes, [stacked])])
    if op in ("squeeze", "unstack"):
        gone, axes = params["dimensions"] if op == "squeeze" else [params["axis"]], range(len(shapes[0]))
        return Labelling([_except(axes, gone)], [_without(axes, gone)] * len(node.outputs))
    if op in ops.REDUCTIONS or op in ("argmax", "argmin"):
        axes = range(len(shapes[0]))
        return Labelling([axes], [_without(axes, params["axes"])], op)
    if is_reshape(node):
        before, after = _by_stride(shapes[0]), _by_stride(result)
        return Labelling(
            [[a if a in after else None for a in before]], [[a if a in before else None for a in after]]
        )
    if op == "dot_general":
        return _of_dot(node)
    if op == "conv_general_dilated":
        return _of_convolution(node)
    return _of_indexing(node) if op == "gather" or op in ops.SCATTERS else None


def has_elements(value: Value) -> bool:
    """Whether it is an array, of numbers or of keys, whose size is known and is not 0."""
    is_array = isinstance(value.aval, jax.core.ShapedArray)
    return is_array and all(isinstance(size, int) and size for size in value.shape)


def _batch_rank(node: Node) -> int | None:
    if node.op in _CORE_RANKS:
        return node.inputs[0].ndim - _CORE_RANKS[node.op]
    if node.op == "fft":
        return node.output.ndim - len(node.params["fft_lengths"])
    # Other generators than Threefry draw for a whole batch of keys from the first of them.
    is_threefry = node.op in _RANDOM and "key<fry>" in (str(node.inputs[0].dtype), str(node.output.dtype))
    if is_threefry or node.op == "bitcast_convert_type":
        return min(max(value.ndim for value in node.inputs), node.output.ndim)
    return None


def _leading(value: Value, batch: tuple[int, ...]) -> Labels:
    return [axis if batch[axis : axis + 1] == (size,) else None for axis, size in enumerate(value.shape)]


def _whole_axes(node: Node) -> Collection[int] | None:
    """For an operation that keeps every axis where it is, those along which it moves or mixes elements."""
    op, params, result = node.op, node.params, node.outputs[0]
    if op in _IN_PLACE:
        return ()
    if op in _ALONG:
        return [params.get(_ALONG[op], -1) % result.ndim]
    if op == "rev":
        return list(params["dimensions"])
    if op in ("dynamic_slice", "dynamic_update_slice", "slice", "tile"):
        other = node.inputs[op == "dynamic_update_slice"]
        return [axis for axis in range(result.ndim) if result.shape[axis] != other.shape[axis]]
    if op == "pad":
        return [axis for axis, config in enumerate(params["padding_config"]) if any(config)]
    if op in _WINDOWED:
        steps = [params.get(name) for name in ("window_dimensions", "window_strides", "base_dilation")]
        return [
            axis
            for axis, padding in enumerate(params["padding"])
            if any(padding) or any(each and each[axis] != 1 for each in steps)
        ]
    return None


def _except(axes: Labels, whole: Collection[int]) -> Labels:
    return [None if axis in whole else label for axis, label in enumerate(axes)]


def _without(axes: Labels, gone: Collection[int]) -> Labels:
    return [label for axis, label in enumerate(axes) if axis not in gone]


def _where_equal(axes: Labels, shape: Sequence[int], other: Sequence[int]) -> Labels:
    return [label if size == full else None for label, size, full in zip(axes, shape, other, strict=True)]


def _by_stride(shape: Sequence[int]) -> Labels:
    """Two axes on either side of a reshape are cut alike if as many elements come before each."""
    return [math.prod(shape[:axis]) if size > 1 else None for axis, size in enumerate(shape)]


def _of_dot(node: Node) -> Labelling:
    summed, batch = node.params["dimension_numbers"]
    operands: list[Labels] = []
    result: list[Hashable] = [("batch", k) for k in range(len(batch[0]))]
    for side, value in enumerate(node.inputs):
        shared = {axis: ("batch", k) for k, axis in enumerate(batch[side])}
        shared |= {axis: ("summed", k) for k, axis in enumerate(summed[side])}
        operands.append([shared.get(axis, (side, axis)) for axis in range(value.ndim)])
        result += [(side, axis) for axis in range(value.ndim) if axis not in shared]
    return Labelling(operands, [result], "reduce_sum")


def _of_convolution(node: Node) -> Labelling:
    """A filter gradient is a convolution that sums over the batch as if it were channels."""
    params, rank = node.params, node.output.ndim
    batch = "batch" if params["batch_group_count"] == 1 else None
    summed = "summed" if params["feature_group_count"] == 1 else None
    features = "features" if batch and summed else None
    leading = (batch, summed), (features, summed), (batch, features)
    image, filter_, result = (
        [dict(zip(spec, pair, strict=False)).get(axis) for axis in range(rank)]
        for spec, pair in zip(params["dimension_numbers"], leading, strict=True)
    )
    return Labelling([image, filter_], [result], "reduce_sum")


def _of_indexing(node: Node) -> Labelling:
    # Gathers and scatters list the same five kinds of axes, in the same order.
    window, collapsed, indexed, table_batch, index_batch = node.params["dimension_numbers"]
    table, indices, *updates = node.inputs
    shape = (updates[0] if updates else node.output).shape
    # Of the ways to update one table, only adding can be put together from pieces.
    can_cut = node.op in ("gather", "scatter-add")
    points: Labels = [axis if can_cut or axis in index_batch else None for axis in range(indices.ndim - 1)]
    of_table: dict[int, Hashable] = dict(zip(table_batch, index_batch, strict=True))
    sliced = [axis for axis in range(table.ndim) if axis not in (*collapsed, *table_batch)]
    of_window: dict[int, Hashable] = {}
    for axis, offset in zip(sliced, window, strict=True):
        if axis not in indexed and shape[offset] == table.shape[axis]:
            of_table[axis] = of_window[offset] = "whole", axis
    remaining = iter(points)
    rows = [of_window.get(axis) if axis in window else next(remaining) for axis in range(len(shape))]
    operands: list[Labels] = [[of_table.get(axis) for axis in range(table.ndim)], [*points, None]]
    return (
        Labelling([*operands, rows], operands[:1], "reduce_sum") if updates else Labelling(operands, [rows])
    )
