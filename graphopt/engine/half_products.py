"""Keeps rewrites clear of a fault in XLA's CPU back end, which cannot run some bfloat16 products.

Up to JAX 0.11.2, a dot of bfloat16 operands into float32 can fail with "Unsupported element type for
DotThunk" if its right operand has several free axes. Widening the operands first changes no result.
"""

import functools

import jax.numpy as jnp
from jax import Array

from graphopt.engine import splice
from graphopt.engine.rules import Replacement
from graphopt.ir.graph import Graph, Node, Step

_STEP = Step("widen_product", None, True)


def widen_half_products(graph: Graph) -> None:
    """Converts the operands of each such dot that a rule has made."""
    for node in graph.schedule():
        if node.op != "dot_general" or not node.lineage or node.output.dtype != jnp.float32:
            continue
        (_, summed), (_, batched) = node.params["dimension_numbers"]
        free = node.inputs[1].ndim - len(summed) - len(batched)
        if free > 1 and any(value.dtype == jnp.bfloat16 for value in node.inputs):
            widened = Replacement(functools.partial(_widened, node), node.inputs, "")
            splice.splice(graph, node.outputs, splice.trace(widened, node, node.outputs, _STEP))


def _widened(dot: Node, *operands: Array) -> Array:
    return splice.reapply(dot, *(operand.astype(jnp.float32) for operand in operands))
