"""Where the search for a matrix starts: an operand of a reduction, and two of its dimensions."""

from collections import deque
from collections.abc import Iterator, Mapping

import jax.numpy as jnp

from graphopt.ir import ops
from graphopt.ir.graph import Node, Value
from graphopt.ir.labels import labelling
from graphopt.rewrites.streaming.algebra import is_float
from graphopt.rewrites.streaming.elements import LONG, Element, wide_parts
from graphopt.rewrites.streaming.indices import Factor, FinerAxesError, Index, along, letters
from graphopt.rewrites.streaming.reading import MOVING

MIN_LENGTH, MIN_ELEMENTS = 32, 1 << 14
CHEAP = ops.FUSIBLE | MOVING
_BATCH_LETTERS = "abcefghklmnopqrstuvwxyz"
_MAX_SCREENED = 128


def is_large(value: Value) -> bool:
    return (
        value.is_plain_array and value.size >= MIN_ELEMENTS and sum(n >= MIN_LENGTH for n in value.shape) > 1
    )


def seeds(root: Node) -> Iterator[tuple[Value, Index]]:
    """Each way to take two dimensions of an operand for `i` and `j`, the longest first."""
    labels = labelling(root)
    found = []
    for value, own in zip(root.inputs, labels.operands if labels else (), strict=False):
        if not labels or not is_large(value) or _is_stored(value):
            continue
        long = sorted(
            (k for k, n in enumerate(value.shape) if n >= MIN_LENGTH), key=lambda k: (-value.shape[k], -k)
        )
        j = next((k for k in long if own[k] not in labels.results[0]), None)
        for i in (k for k in long if j not in (k, None)):
            names = iter(_BATCH_LETTERS)
            index = tuple(
                along("i" if k == i else "j" if k == j else next(names), n) for k, n in enumerate(value.shape)
            )
            found.append((value.size * value.shape[i], value, index))
    return ((value, index) for _, value, index in sorted(found, key=lambda each: -each[0]))


def sizes_of(index: Index) -> dict[str, int]:
    return {str(factor.at): factor.size for dimension in index for factor in dimension if factor.is_axis}


def refined(index: Index, finer: FinerAxesError) -> Index:
    unused = (name for name in _BATCH_LETTERS if name not in letters(index))
    factors = [Factor(factor.at or next(unused), factor.size) for factor in finer.factors]
    return tuple(
        tuple(f for old in own for f in (factors if old.at == finer.axis else [old])) for own in index
    )


def is_generated(seed: Element, sizes: Mapping[str, int]) -> bool:
    """Whether it is made from thin sources. Beside a product, one bias may be stored."""
    sources = [
        part for part in wide_parts([seed]) if is_float(part) and (part.op == "array" or not part.is_wide)
    ]
    stored = sum(part.op == "array" and part.axes == sizes.keys() for part in sources)
    if seed.has_product:
        return stored <= 1
    return seed.is_wide and not stored and any(part.axes & LONG for part in sources)


def _is_stored(seed: Value) -> bool:
    """A quick look, which spares most of a network's activations a full reading."""
    # Nearest first: going deep would follow a residual stream past every layer that adds to it.
    stored, has_product, seen, pending = 0, False, {seed}, deque([seed])
    while pending and stored < 2 and len(seen) < _MAX_SCREENED:
        node = pending.popleft().producer
        if node is not None and node.op == "dot_general":
            is_thin = all(2 * each.size <= seed.size for each in node.inputs)
            stored, has_product = stored + (not is_thin), has_product or is_thin
        elif node is not None and (
            node.op in CHEAP or node.op in ops.REDUCTIONS or node.op in ("scatter-add", "split", "unstack")
        ):
            floats = (v for v in node.inputs if v.is_plain_array and jnp.issubdtype(v.dtype, jnp.floating))
            pending += (found := [v for v in dict.fromkeys(floats) if v.size >= seed.size and v not in seen])
            seen.update(found)
        else:
            stored += 1
    return stored > 1 or (stored == 1 and not has_product and not pending)
