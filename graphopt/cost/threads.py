"""What more cores do to a CPU's prices, which are those of two.

XLA spreads a large kernel over its threads, but not a scatter, nor the small kernels of a loop's turn. So a
rewrite that moves work into those can win on two cores and lose on sixteen.
"""

import os
from collections.abc import Mapping

from graphopt.cost import control
from graphopt.cost.program import nbytes
from graphopt.ir import ops
from graphopt.ir.graph import Node

FITTED_CORES = 2
# Assumed where the count may not be read, since every process of a job must make the same choices.
MANY_CORES = 16
# From two cores to sixteen, whole batches gained up to 3.6 times on loops over their blocks.
_SCALING = 0.62
_SERIAL = ops.SCATTERS | {"top_k"}
# A loop whose turn computes an array of this size is as good for threads as any other code.
_AMPLE_BYTES = 2**25


def available_cores() -> int:
    """Those that this process may use, which is how XLA sizes its pool."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def serial_share(shares: Mapping[Node, float]) -> float:
    """The part of these nodes' time that more cores would not shorten."""
    total = sum(shares.values())
    return sum(seconds for node, seconds in shares.items() if _is_serial(node)) / total if total else 0.0


def seconds_on(cores: int, seconds: float, serial: float) -> float:
    """At best. It is too rough to choose a rewrite by, and only rules some out."""
    speed_up: float = max(1.0, cores / FITTED_CORES) ** _SCALING
    return seconds * (serial + (1 - serial) / speed_up)


def _is_serial(node: Node) -> bool:
    if node.op == "sort":  # threads take whole rows
        keys = node.inputs[0]
        return bool(keys.size == keys.shape[node.params["dimension"]])
    return not _has_ample_kernels(node) if node.op in control.LOOPS else node.op in _SERIAL


def _has_ample_kernels(node: Node) -> bool:
    if node.bodies:
        inner = (each for bodies in node.bodies.values() for body in bodies for each in body.nodes)
        return any(map(_has_ample_kernels, inner))
    computes = node.op in ops.ELEMENTWISE or node.op in ("conv_general_dilated", "dot_general")
    return computes and nbytes(*node.outputs) >= _AMPLE_BYTES
