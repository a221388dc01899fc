"""Many updates into a small table. A GPU's atomics then queue, whatever the ids are."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from graphopt.engine.patterns import Form
from graphopt.engine.rules import Replacement, Site, candidate
from graphopt.rewrites.indexing import cost
from graphopt.rewrites.indexing.additions import (
    addends,
    can_collide,
    empty_sum,
    is_scatter_add,
    must_be_ordered,
    plus_sums,
)
from graphopt.rewrites.indexing.index_map import IndexMap
from graphopt.rewrites.precision import accumulator

MAX_MASKED_ROWS = 64
# A table up to the first size is copied until it has the second, or too few updates are left for each place.
MAX_TABLE_BYTES, COPIES_BYTES = 2**14, 2**22
MIN_UPDATES_PER_PLACE = 8


def _is_contended(access: IndexMap, site: Site) -> bool:
    """A CPU's scatter is at its best on a small table, so it is not even offered these rewrites."""
    crowded = not site.target.is_cpu and access.points >= 2 * MIN_UPDATES_PER_PLACE * access.rows
    return (
        is_scatter_add(access)
        and can_collide(access.node.params, access.indices.shape)
        and (crowded or site.options.select == "always")
    )


def _total(array: Array, axis: int, start: np.ndarray) -> Array:
    if not any(start.tobytes()):
        return lax.reduce_sum(array, [axis])
    # JAX would take `lax.add` from -0.0 for a plain sum, and start from 0.0.
    total: Array = lax.reduce(array, start, lambda a, b: a + b, [axis])
    return total


@candidate(Form("access", IndexMap), numerics="default")
def scatter_add_as_masked_sum(access: IndexMap, site: Site) -> Replacement | None:
    """x.at[i].add(v) with few places  ->  x + where(i == arange(len(x))[:, None], v, 0).sum(1)"""
    if access.rows > MAX_MASKED_ROWS or not _is_contended(access, site):
        return None
    at, nothing = access.axis, empty_sum(access, site)

    def build(operand: Array, indices: Array, updates: Array) -> Array:
        values = jnp.expand_dims(addends(access, updates), at)
        mask = access.or_past_end(access.locate(indices)) == lax.iota(np.int32, access.rows)[:, None]
        masked = jnp.where(mask.reshape(mask.shape + (1,) * (values.ndim - at - 2)), values, nothing)
        return plus_sums(access, site, operand, _total(masked, at + 1, nothing))

    reason = f"each of the {access.rows} rows sums its own updates, so no atomic additions queue"
    seconds = cost.masked_sum(access, site.target)
    return Replacement(build, access.node.inputs, reason, seconds, required=must_be_ordered(access, site))


@candidate(Form("access", IndexMap), numerics="default")
def scatter_add_into_copies(access: IndexMap, site: Site) -> Replacement | None:
    """x.at[i].add(v) with few places  ->  x + zeros((n, len(x))).at[arange(len(i)) % n, i].add(v).sum(0)"""
    nbytes = access.operand.size * accumulator(access.operand.dtype).itemsize
    if nbytes > MAX_TABLE_BYTES or not _is_contended(access, site) or must_be_ordered(access, site):
        return None
    wanted = min(COPIES_BYTES // nbytes, access.points // (MIN_UPDATES_PER_PLACE * access.rows))
    copies = 2 ** max(1, wanted.bit_length() - 1)
    at, rows, nothing = access.axis, access.rows, empty_sum(access, site)
    # With a row's copies side by side, equal ids coalesce. But then they must be many, or a hot row queues.
    side_by_side = copies * nbytes >= rows * MAX_TABLE_BYTES

    def build(operand: Array, indices: Array, updates: Array) -> Array:
        # The copy goes by position and not by id, so that even equal ids are spread over all of them.
        located, values = access.locate(indices), addends(access, updates)
        copy = lax.iota(np.int32, access.points) & (copies - 1)
        places = located.rows * copies + copy if side_by_side else copy * rows + located.rows
        if located.valid is not None:
            places = jnp.where(located.valid, places, np.int32(copies * rows))
        before, after = values.shape[:at], values.shape[at + 1 :]
        table = jnp.full((*before, copies * rows, *after), nothing)
        table = access.at(table, places).add(values, mode="drop", wrap_negative_indices=False)
        table = table.reshape(*before, *((rows, copies) if side_by_side else (copies, rows)), *after)
        return plus_sums(access, site, operand, _total(table, at + side_by_side, nothing))

    reason = (
        f"the updates are spread over {copies:,} copies of the table, so that atomic additions do not queue"
    )
    return Replacement(build, access.node.inputs, reason, cost.into_copies(access, site, copies * nbytes))
