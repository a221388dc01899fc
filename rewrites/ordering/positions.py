"""The position of an extreme, which a CPU finds one element at a time."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphopt.engine.patterns import Op, Var
from graphopt.engine.rules import Replacement, Site, candidate, require
from graphopt.ir.emit import stored
from graphopt.ir.graph import Value
from graphopt.rewrites.precision import HALF_TYPES, accumulator

# Up to here float32 counts exactly.
_MAX_LENGTH = 2**24


@candidate(Op(["argmax", "argmin"], Var("x")), numerics="strict")
def position_of_extreme(x: Value, site: Site) -> Replacement | None:
    """argmax(x)  ->  min(where(x == max(x), arange(n), n))"""
    if x.dtype not in ("float32", "float64", *HALF_TYPES):
        return None
    require(not site.facts.is_constant(x), "XLA may fold it, and then does not flush subnormal numbers")
    node, (axis,) = site.node, site.node.params["axes"]
    require(x.shape[axis] <= _MAX_LENGTH, "its axis is too long to count in float32")
    length = np.float32(x.shape[axis])

    def build(array: Array) -> Array:
        # Computed a second time, an element might be rounded otherwise, and so not equal the extreme.
        keys = stored(array.astype(accumulator(x.dtype)))
        # Unless it is stored, the library that reduces also writes out its broadcast.
        if node.op == "argmax":
            is_best = keys >= stored(keys.max(axis, keepdims=True))
        else:
            is_best = keys <= stored(keys.min(axis, keepdims=True))
        # Only reductions of floats are vectorised. A NaN beats every number, so it ranks below zero.
        positions = lax.broadcasted_iota(np.float32, x.shape, axis)
        ranks = jnp.where(keys != keys, positions - length, jnp.where(is_best, positions, length - 1))
        first = ranks.min(axis)
        return jnp.where(first < 0, first + length, first).astype(node.output.dtype)

    reason = "two plain reductions are vectorised, and one that carries positions is not"
    return Replacement(build, [x], reason, at_least=site.on_cpu_only)
