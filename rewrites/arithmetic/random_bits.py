"""JAX's random numbers, whose 20 rounds a CPU runs as a loop that copies its arrays at every step."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphopt import compat
from graphopt.cost.fused import VECTOR
from graphopt.engine.patterns import Op
from graphopt.engine.rules import Replacement, Site, candidate, require
from graphopt.ir import ops
from graphopt.ir.graph import Node
from graphopt.kernels.threefry import threefry

_OPERATIONS: dict[str, Callable[[Any, Any], Array]] = {
    "add": lax.add,
    "or": lax.bitwise_or,
    "shift_left": lax.shift_left,
    "shift_right_logical": lax.shift_right_logical,
    "xor": lax.bitwise_xor,
}


@candidate(Op(ops.DRAWS), numerics="strict")
def unroll_random_bits(site: Site) -> Replacement | None:
    """threefry(key, counter), a loop over its rounds  ->  the rounds written out"""
    node, keys = site.node, site.node.inputs[0]
    shape = node.output.shape
    if str(keys.dtype) != "key<fry>" or not all(isinstance(size, int) and size for size in shape):
        return None
    require(compat.is_threefry_partitionable(node.context), "jax_threefry_partitionable is off")
    require(math.prod(shape) < 2**31, "it draws too many numbers to count in one word")

    def build(key: Array, *data: Array) -> Array:
        words = jax.random.key_data(key)
        if data:
            words, counts = jnp.broadcast_to(words, (*shape, 2)), jnp.broadcast_to(data[0], shape)
            first, second = words.reshape(-1, 2).T
            return _finished(node, *_hashed(first, second, counts.astype("uint32").ravel()))
        count = math.prod(node.params["shape"])
        first, second = lax.optimization_barrier(tuple(words.reshape(-1, 2).T))
        # Vectors run along the last axis, so that is the keys' if each has few numbers to draw.
        along = int(count >= VECTOR or count > keys.size)
        counts = jnp.expand_dims(lax.iota("uint32", count), 1 - along)
        high, low = _hashed(jnp.expand_dims(first, along), jnp.expand_dims(second, along), counts)
        return _finished(node, high, low, is_turned=not along)

    reason = "one vectorised loop gives the same bits, and keeps its state in registers"
    return Replacement(build, node.inputs, reason, at_least=site.on_cpu_only, template=node.op)


def is_one_stream(node: Node) -> bool:
    """Whether it draws bits of which each depends only on one key and on its own position."""
    if node.op != "random_bits" or node.inputs[0].shape or str(node.inputs[0].dtype) != "key<fry>":
        return False
    return compat.is_threefry_partitionable(node.context)


def bits_at(node: Node, key: Array, positions: Array) -> Array:
    """Those elements, in row-major order, of a result that `is_one_stream`."""
    first, second = jax.random.key_data(key)
    bits = _as_bits(node, *_hashed(first, second, positions.astype("uint32")))
    stored: Array = lax.optimization_barrier(bits)
    return stored


def _as_bits(node: Node, high: Array, low: Array) -> Array:
    dtype = node.output.dtype
    return high.astype(dtype) << 32 | low.astype(dtype) if dtype.itemsize == 8 else (high ^ low).astype(dtype)


def _hashed(first: Array, second: Array, counts: Array) -> list[Array]:
    def emit(op: str, a: Array, b: Array | int) -> Array:
        return _OPERATIONS[op](a, np.uint32(b) if isinstance(b, int) else b)

    first, second, counts = jnp.broadcast_arrays(first, second, counts)
    return threefry(emit, first, second, jnp.zeros_like(counts), counts)


def _finished(node: Node, high: Array, low: Array, *, is_turned: bool = False) -> Array:
    """Stored, or each reader would run all the rounds again."""
    result = node.output
    parts = [_as_bits(node, high, low)] if node.op == "random_bits" else [high, low]
    stored = lax.optimization_barrier(parts)
    parts = [(part.T if is_turned else part).reshape(result.shape) for part in stored]
    drawn: Array = (
        jax.random.wrap_key_data(jnp.stack(parts, -1), impl="threefry2x32") if parts[1:] else parts[0]
    )
    return drawn
