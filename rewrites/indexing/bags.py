"""Rows that are gathered, weighted and summed, as in an embedding bag, are summed as they are read."""

import functools
import operator
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from graphopt.engine.patterns import Op
from graphopt.engine.rules import Replacement, Site, candidate, require
from graphopt.ir.labels import labelling
from graphopt.rewrites.indexing.blockwise import Blockwise
from graphopt.rewrites.indexing.effort import finished, only_if
from graphopt.rewrites.precision import accumulator, has_algorithm

# A longer bag is summed by a loop, this many rows at a time.
MAX_UNROLLED = 32
# A product with more terms than this for each gathered element is better left to a library.
MAX_REUSE = 4
MIN_SIZE = 2**16


@candidate(Op(["dot_general", "reduce_sum"]), numerics="default")
def gathered_rows_summed(site: Site) -> Replacement | None:
    """einsum("nkd,nk->nd", x[i], w)  ->  x[i[:, 0]] * w[:, :1] + x[i[:, 1]] * w[:, 1:2] + ..."""
    node, result, labels = site.node, site.node.output, labelling(site.node)
    if labels is None or result.dtype == bool:
        return None
    if not any(site.facts.follows_from(value, "gather") for value in node.inputs):
        return None
    sizes = dict(zip(labels.operands[0], node.inputs[0].shape, strict=True))
    summed = [label for label, size in sizes.items() if label not in labels.results[0] and size > 1]
    if len(summed) != 1 or not result.ndim:
        return None
    length, pairs = sizes[summed[0]], zip(node.inputs, labels.operands, strict=True)
    work = Blockwise.leading_to([(value, list(own).index(summed[0])) for value, own in pairs])
    # The bag's axis must run along the indices, and not along the rows.
    gathered = [
        value
        for (value, _), operands in work.steps.items()
        if value.made_by("gather") and operands[1][1] is not None and value.size > operands[1][0].size
    ]
    if not gathered:
        return None
    require(not has_algorithm(node), "the product names an algorithm")
    # Each is widened first, since JAX promotes no 8-bit float.
    wide = jnp.result_type(*(accumulator(value.dtype) for value in (result, *node.inputs)))

    def build(*arrays: Array) -> Array:
        given = dict(zip(work.operands, arrays, strict=True))

        def term(position: Array | int) -> Array:
            factors = zip(work.on_block(given, position, 1), labels.operands, strict=True)
            aligned = (_aligned(each.astype(wide), own, labels.results[0]) for each, own in factors)
            product: Array = functools.reduce(operator.mul, aligned)
            return product

        def add_chunk(chunk: Array, total: Array) -> Array:
            return sum((term(head + chunk * MAX_UNROLLED + k) for k in range(MAX_UNROLLED)), total)

        chunks = (length - 1) // MAX_UNROLLED
        head = length - chunks * MAX_UNROLLED
        total: Array = functools.reduce(operator.add, map(term, range(head)))
        return (lax.fori_loop(0, chunks, add_chunk, total) if chunks else total).astype(result.dtype)

    largest = max(value.size for value in gathered)
    reason = f"the {length:,} rows of each bag are summed as they are read, so none is stored"
    at_least = only_if(largest >= MIN_SIZE and result.size * length <= MAX_REUSE * largest)
    return Replacement(build, work.operands, reason, at_least=at_least, template=finished(site))


def _aligned(array: Array, labels: Sequence[Hashable], wanted: Sequence[Hashable]) -> Array:
    """With an axis for each wanted label. Its other axes have size 1."""
    sizes = dict(zip(labels, array.shape, strict=True))
    order = sorted(range(array.ndim), key=lambda axis: [*wanted, labels[axis]].index(labels[axis]))
    return array.transpose(order).reshape([sizes.get(label, 1) for label in wanted])
