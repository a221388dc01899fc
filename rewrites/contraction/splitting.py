"""XLA cuts a long product with a small result into a power of two of parts, to fill the GPU.

Where that does not divide the sum it pads both operands, and for cuBLAS the padded copies are stored.
"""

import math

import numpy as np
from jax import Array, lax

from graphopt.engine.patterns import Op
from graphopt.engine.rules import Replacement, Site, candidate
from graphopt.rewrites.matmul_cost import Product, xla_dot
from graphopt.rewrites.precision import allows_tf32

# XLA counts tiles of about this side, and wants one for each multiprocessor. Parts are about as deep.
_TILE, _MULTIPROCESSORS = 212, 132
# With fewer parts than this, XLA would cut each one again.
_MIN_PARTS = 5
# XLA pads to 16 bytes in each part, so up to eight parts of a multiple of this need no padding.
_ALIGNED = 32


@candidate(Op("dot_general"), numerics="default")
def split_product_evenly(site: Site) -> Replacement | None:
    """a @ b, long and in full float32  ->  the sum of its equal parts, with neither operand padded"""
    node, target = site.node, site.target
    (summed, batched), precision = node.params["dimension_numbers"], node.params["precision"]
    is_full = isinstance(precision, tuple) and not allows_tf32(precision)
    if target.platform != "cuda" or not is_full or len(summed[0]) != 1 or batched[0]:
        return None
    product = Product.of(node)
    if any(value.dtype != np.float32 for value in (*node.inputs, node.output)) or min(product.sides) < 2:
        return None
    tiles = math.ceil(product.rows / _TILE) * math.ceil(product.columns / _TILE)
    wanted = min(product.depth / _TILE, _MULTIPROCESSORS / tiles)
    near = range(max(_MIN_PARTS, math.ceil(wanted / 1.5)), int(2 * wanted) + 1)
    divisors = [count for count in near if product.depth % count == 0]
    if wanted < _MIN_PARTS or product.depth % _ALIGNED == 0 or not divisors:
        return None
    parts, axes = min(divisors, key=lambda count: abs(count - wanted)), [side[0] for side in summed]

    def build(*operands: Array) -> Array:
        left, right = (
            x.reshape(*x.shape[:axis], parts, -1, *x.shape[axis + 1 :])
            for x, axis in zip(operands, axes, strict=True)
        )
        numbers = ([axes[0] + 1], [axes[1] + 1]), ([axes[0]], [axes[1]])
        # Without the barrier, XLA would join the parts again.
        partial: Array = lax.optimization_barrier(lax.dot_general(left, right, numbers, precision))
        return partial.sum(0)

    seconds = xla_dot.seconds(site)
    padding = target.launch + 2 * sum(value.nbytes for value in node.inputs) / target.bandwidth
    reason = f"the sum of {product.depth:,} terms is cut into {parts} equal parts, so XLA pads nothing"
    return Replacement(build, node.inputs, reason, seconds, original_seconds=seconds + padding)
