"""What one element of each fusible operation costs inside a loop, its operands being at hand."""

import math

from graphopt import compat
from graphopt.cost import indexing, reductions
from graphopt.cost.program import nbytes, size
from graphopt.cost.rates import Rates
from graphopt.ir import ops
from graphopt.ir.affine import fill_of
from graphopt.ir.facts import Facts
from graphopt.ir.graph import Node
from graphopt.ir.reshapes import is_reshape

# Elementwise too, though no rule moves them.
POINTWISE = frozenset({"bitcast_convert_type", "eq_to", "le_to", "lt_to", "igamma", "polygamma", "zeta"})

# In units of one `exp`.
_TRANSCENDENTAL = {
    **dict.fromkeys(("exp", "exp2", "tanh", "sqrt", "rsqrt"), 1),
    **dict.fromkeys(("erf", "erfc", "expm1", "log", "log1p", "logistic"), 2),
    **dict.fromkeys(("acosh", "asinh", "atanh", "cosh", "sinh", "erf_inv", "bessel_i0e", "bessel_i1e"), 5),
    **dict.fromkeys(("digamma", "igamma", "lgamma", "polygamma", "zeta"), 15),
}
# A CPU calls the C library for each element of these.
SCALAR = {
    **dict.fromkeys(("sin", "cos"), 2),
    **dict.fromkeys(("acospi", "asinpi", "atan2pi", "atanpi", "cospi", "sinpi", "tanpi"), 4),
    **dict.fromkeys(("acos", "asin", "atan", "atan2", "cbrt", "pow", "tan"), 4),
    # From 3 ns to 19, as the quotient grows.
    "rem": 4,
}
# XLA has a cheaper way to these constant powers.
PLAIN_POWERS = 0, 1, 2, 3, -1
# These compare floats as integers, which they first have to make.
_TOTAL_ORDER = frozenset({"eq_to", "le_to", "lt_to"})
_UNPAIRED = frozenset({"and", "eq", "ge", "gt", "le", "lt", "max", "min", "ne", "or", "select_n", "xor"})
SINES = frozenset({"cos", "cospi", "sin", "sinpi"})
# XLA's CPU back end stores these rather than compute an element twice.
NOT_REPEATED = frozenset({*_TRANSCENDENTAL, *SCALAR, "gather"}) - SINES
# The bytes that memory delivers at a time.
_LINE = 32
_NEAREST_CACHE, _PAGE = 2**15, 2**12
# A CPU starts a loop, and a new line of its cache, for each run of neighbours that it moves together.
_STEPS_A_RUN = 2


def seconds_each(node: Node, rates: Rates) -> float:
    if node.op == "gather":
        return indexing.gather_each(node, rates)
    if node.op in reductions.OPS:
        return reductions.seconds(node, rates, has_broadcasts=False) / max(1, node.output.size)
    if node.op in ops.ELEMENTWISE or node.op in POINTWISE:
        return _arithmetic(node, rates) * _width(node, rates)
    return _index_steps(node, rates) / rates.scalar_steps + _wasted_bytes(node) / rates.cache_bandwidth


def _arithmetic(node: Node, rates: Rates) -> float:
    if node.op == "pow" and fill_of(node.inputs[1], Facts()) in PLAIN_POWERS:
        return 1 / rates.multiply_adds
    if node.op in SCALAR:
        is_vectorised = not rates.is_cpu or (node.op in SINES and compat.CPU_VECTORISES_SINES)
        return SCALAR[node.op] / (rates.transcendentals if is_vectorised else rates.scalar_steps)
    if node.op in _TRANSCENDENTAL:
        return _TRANSCENDENTAL[node.op] / rates.transcendentals
    if node.op in _TOTAL_ORDER:
        return (24 if rates.is_cpu else 4) / rates.multiply_adds
    is_integer = node.output.dtype.kind in "iu"
    if node.op == "div" and (node.inputs[1].literal is None or (rates.is_cpu and is_integer)):
        return 4 / rates.multiply_adds
    # A multiplication and an addition make one multiply-add. Dividing by a constant float is multiplying.
    return (1 if rates.is_cpu and node.op in _UNPAIRED else 0.5) / rates.multiply_adds


def _width(node: Node, rates: Rates) -> float:
    """How many float32 operations one of this type is worth."""
    dtype = (node.inputs[-1] if node.inputs else node.output).dtype
    if dtype.kind == "c":
        return dtype.itemsize / 2
    if dtype.kind == "f" and dtype.itemsize == 8:
        return max(2.0, rates.matmul_highest / rates.matmul_double)
    # A CPU widens and rounds half types at every step.
    return 3 if rates.is_cpu and dtype.kind in "fV" and dtype.itemsize < 4 else 1


def _index_steps(node: Node, rates: Rates) -> float:
    """Moving elements is free, unless it stops neighbours from being handled together."""
    result = node.outputs[0]
    if node.op == "transpose":
        return _transposing_steps(node, rates)
    if node.op == "pad":
        config = node.params["padding_config"]
        has_holes = any(interior for _, _, interior in config)
        if not rates.is_cpu:
            return 0.3 if has_holes else 0.1 if config and any(config[-1]) else 0.02
        padded = max((axis for axis, amounts in enumerate(config) if any(amounts)), default=0)
        return max(0.02, (3.2 if has_holes else 1) * _steps_in_runs(result.shape[padded + 1 :]))
    if node.op in ("concatenate", "stack"):
        axis = node.params.get("dimension", node.params.get("axis", 0))
        run = math.prod(result.shape[axis:]) / max(1, len(node.inputs))
        levels = math.log2(max(1, len(node.inputs)))
        # Any branch at all keeps a GPU's thread from loading vectors.
        return levels / max(10, run) if rates.is_cpu else max(0.4 * min(levels, 1), 0.1 * levels)
    if node.op == "dynamic_slice" and rates.is_cpu and 1 < (run := _run(node)) < size(result):
        return _STEPS_A_RUN / run
    return 0.15 if rates.is_cpu and stride(node) > 1 and result.size > 1 else 0.0


def _run(node: Node) -> int:
    """How many neighbouring elements of a slice lie next to each other in its operand."""
    if not node.output.is_plain_array:
        return 1
    whole, part = node.inputs[0].shape, node.output.shape
    cut = max((axis for axis in range(len(part)) if part[axis] != whole[axis]), default=0)
    return max(1, math.prod(part[cut:]))


def _steps_in_runs(run: tuple[int, ...]) -> float:
    """On a CPU, where the trailing axes `run` stay together. Short rows are unrolled."""
    lengths = [length for length in run if length > 1]
    return 0.25 if not lengths else _STEPS_A_RUN / math.prod(lengths) if lengths[-1] >= 8 else 0.0


def _transposing_steps(node: Node, rates: Rates) -> float:
    (operand,), result = node.inputs, node.output
    order = [axis for axis in node.params["permutation"] if operand.shape[axis] != 1]
    last_moved = max((old for old, new in zip(sorted(order), order, strict=True) if old != new), default=None)
    if last_moved is None:
        return 0.0
    if last_moved != max(order):
        return _steps_in_runs(operand.shape[last_moved + 1 :]) if rates.is_cpu else 0.0
    if not rates.is_cpu:  # half types are moved one at a time, and so no sooner than float32
        return 1.3 if result.dtype.itemsize < 4 else 0.3
    # Rows that lie a whole number of pages apart fall in the same sets of a CPU's cache. Only a transpose
    # that stands alone is done in blocks.
    apart = math.prod(operand.shape[order[-1] + 1 :]) * result.dtype.itemsize
    is_alone = result.output_slots or all(_is_for_a_library(user) for user in result.users)
    return 3.0 if apart % _PAGE == 0 and not is_alone else 0.3


def _is_for_a_library(user: Node) -> bool:
    if is_reshape(user) or (user.op == "slice" and user.output.size == user.inputs[0].size):
        return all(map(_is_for_a_library, user.output.users)) and user.output.is_used
    return user.op in ("conv_general_dilated", "dot_general")


def stride(node: Node) -> int:
    """How far apart in its operand a slice's neighbouring elements lie."""
    if node.op not in ("slice", "dynamic_slice", "split", "unstack") or not node.inputs[0].is_plain_array:
        return 1
    whole, part = node.inputs[0].shape, node.outputs[0].shape
    if node.op == "unstack":
        return whole[-1] if node.params["axis"] == len(part) else 1
    last = max((axis for axis, size in enumerate(part) if size > 1), default=None)
    if last is None:
        return 1
    strides = node.params.get("strides")
    return math.prod(whole[last + 1 :]) * (int(strides[last]) if strides else 1)


def _wasted_bytes(node: Node) -> int:
    """What a strided read brings in from the cache and does not use."""
    if not node.inputs or nbytes(node.inputs[0]) <= _NEAREST_CACHE:
        return 0
    itemsize = node.outputs[0].dtype.itemsize
    return max(0, min(_LINE, stride(node) * itemsize) - itemsize)
