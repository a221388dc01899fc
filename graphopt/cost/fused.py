"""How long a fused kernel takes: its traffic, its arithmetic, and how well its loop is vectorised."""

import math

from graphopt.cost import elementwise, flattening, indexing, reductions, shifts
from graphopt.cost.fusion import Kernel
from graphopt.cost.program import nbytes, size
from graphopt.cost.rates import Rates
from graphopt.ir import ops
from graphopt.ir.graph import Node, Value

# Past so many different loads, registers spill, and a CPU's compiler gives up vectorising.
_WIDE_ON_CPU, _WIDE_ON_GPU = 190, 256
# A CPU's vectors run along the last axis, and are wasted on one shorter than this.
VECTOR = 8
_SHARED_AMONG_THREADS = 2**15
# A CPU splits a loop between threads from this many operations, counting ten for a byte, if it has more
# operations than bytes, and otherwise from this many bytes. Waking them takes so many scalar steps.
_SPLIT_OPERATIONS, _SPLIT_BYTES, _WAKING_STEPS = 200_000, 2**19, 2200


def extent(kernel: Kernel) -> int:
    """How many times its loop goes round."""
    root = kernel.root
    if root.op in reductions.OPS:
        return size(root.inputs[0])
    return size(_written(root)[0])


def shares(kernel: Kernel, rates: Rates, in_registers: set[Value]) -> dict[Node, float]:
    """Its seconds, launch apart, shared among its nodes. A sibling has read `in_registers` already."""
    root = kernel.root
    reads = {value: uses for value, uses in kernel.reads.items() if value is not kernel.updated}
    slowness = _slowness(kernel, sum(map(len, reads.values())), rates)
    # Along a short last axis the loop is unrolled, and its offsets are constants.
    is_unrolled = rates.is_cpu and _is_narrow(kernel)
    work = {
        node: (1 if rates.is_cpu and node.op in elementwise.SCALAR else slowness)
        * _paid_for(node, count, rates)
        * elementwise.seconds_each(node, rates)
        for node, count in kernel.evaluations.items()
        if not (is_unrolled and node.op == "slice")
    }
    loads = sum(each.evaluations for value, uses in reads.items() if size(value) > 1 for each in uses)
    if not rates.is_cpu:
        loads += shifts.extra_loads(kernel, in_registers, extent(kernel))
        work |= shifts.sharing_lines(kernel, rates)
    own = slowness * loads / rates.loads
    if rates.is_cpu and reductions.is_in_library(root):  # which has vector code for these
        work |= {
            n: count / rates.transcendentals
            for n, count in kernel.evaluations.items()
            if n.op in ("cos", "sin")
        }
    if rates.is_cpu and _is_product(kernel):
        work, own = {}, 1.7 * extent(kernel) / rates.matmul_highest
    elif root.op in reductions.OPS:
        has_broadcasts = any(1 < size(value) < extent(kernel) for value in reads)
        own += reductions.seconds(root, rates, has_broadcasts=has_broadcasts)
    elif root.op in ops.SCATTERS:
        # A GPU computes the next updates while its atomics are under way.
        busy = own + sum(work.values())
        own += rates.overlapped(indexing.scatter_seconds(root, rates), busy) - busy
    elif root.op == "dynamic_update_slice":
        own += indexing.write_seconds(root, rates)
    elif rates.is_cpu and len(root.outputs) == 1:
        own += flattening.seconds(root.output, kernel.evaluations, rates)
    read = _read_bytes(kernel, in_registers)
    written = 0 if root.op in ops.SCATTERS else nbytes(*_written(root))
    traffic, arithmetic = rates.moving(read + written), own + sum(work.values())
    scale = rates.overlapped(traffic, arithmetic) / (traffic + arithmetic) if arithmetic else 1.0
    work[root] = work.get(root, 0.0) + own + traffic
    if rates.is_cpu and _is_split(kernel, read + written):
        work[root] += _WAKING_STEPS / rates.scalar_steps
    return {node: scale * seconds for node, seconds in work.items()}


def _is_split(kernel: Kernel, touched: float) -> bool:
    if kernel.updated is not None:
        return False
    operations = sum(count for node, count in kernel.evaluations.items() if node.op in ops.ELEMENTWISE)
    return operations + 10 * touched >= _SPLIT_OPERATIONS if operations > touched else touched >= _SPLIT_BYTES


def _paid_for(node: Node, evaluations: float, rates: Rates) -> float:
    """A GPU's neighbouring threads share a read, so a slice that is broadcast wastes its lines only once."""
    return min(evaluations, size(node.output)) if node.op == "slice" and not rates.is_cpu else evaluations


def touched_bytes(kernel: Kernel) -> float:
    return _read_bytes(kernel, set()) + nbytes(*_written(kernel.root))


def _read_bytes(kernel: Kernel, in_registers: set[Value]) -> float:
    return sum(
        min(nbytes(value), sum(each.elements for each in uses) * value.dtype.itemsize)
        for value, uses in kernel.reads.items()
        if size(value) and value not in in_registers and value is not kernel.updated
    )


def _written(root: Node) -> list[Value]:
    if root.op in ops.SCATTERS:
        return [root.inputs[2]]
    return [root.inputs[1]] if root.op == "dynamic_update_slice" else root.outputs


def _slowness(kernel: Kernel, loads: int, rates: Rates) -> float:
    if not rates.is_cpu:
        return 1 + loads / _WIDE_ON_GPU
    return max(4.0 if _is_narrow(kernel) or _is_ragged(kernel) else 1.0, (loads / _WIDE_ON_CPU) ** 2)


def _is_narrow(kernel: Kernel) -> bool:
    shape = [length for length in _written(kernel.root)[0].shape if length != 1]
    order = list(kernel.root.params["permutation"]) if kernel.root.op == "transpose" else []
    if len(order) > 1 and order[-1] == order[-2] + 1:  # axes that move together are one
        shape[-2:] = [math.prod(shape[-2:])]
    moves = any(node.op not in ops.ELEMENTWISE for node in kernel.evaluations)
    return moves and len(shape) > 1 and shape[-1] < VECTOR and kernel.root.op not in reductions.OPS


def _is_ragged(kernel: Kernel) -> bool:
    """Whether it shifts along one long row that threads cannot share evenly, and so tests every index."""
    result = _written(kernel.root)[0]
    is_row = size(result) > _SHARED_AMONG_THREADS and size(result) in result.shape
    return is_row and size(result) % 16 > 0 and any(len(uses) > 2 for uses in kernel.reads.values())


def _is_product(kernel: Kernel) -> bool:
    """A sum along the rows of two broadcast arrays' product, which a CPU's library does as a dot."""
    root, inside = kernel.root, [node.op for node in kernel.evaluations if node.op != "broadcast_in_dim"]
    if root.op != "reduce_sum" or inside != ["mul"] or not reductions.is_in_library(root):
        return False
    is_outer = len(kernel.reads) == 2 and all(1 < size(value) < extent(kernel) for value in kernel.reads)
    operand = root.inputs[0]
    return is_outer and tuple(root.params["axes"]) == (operand.ndim - 1,) and operand.shape[-1] >= VECTOR
