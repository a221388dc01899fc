"""The most memory that a sequence of kernels holds at once."""

from collections.abc import Collection, Mapping, Sequence

from graphopt import compat
from graphopt.cost import control
from graphopt.cost.fusion import Kernel
from graphopt.cost.program import nbytes
from graphopt.cost.rates import Rates
from graphopt.ir import ops
from graphopt.ir.graph import Value

_OVERWRITING = control.LOOPS | {"sort"}
# From this size a CPU's allocator does not reuse memory, so every call faults fresh pages in, at so many
# scalar steps a byte.
FRESH_PAGES_BYTES, _FAULT_STEPS = 2**25, 0.2
# XLA orders a CPU's kernels to run side by side, and so allocates about this many times the peak found here.
CPU_SLACK = 1.3


def last_uses(kernels: Sequence[Kernel]) -> dict[Value, Kernel]:
    return {value: kernel for kernel in kernels for value in kernel.reads}


def growth(
    kernels: Sequence[Kernel], results: Collection[Value], scratch: Mapping[Kernel, int]
) -> dict[Kernel, int]:
    """What each adds to the peak. A buffer is freed after its last use, and a result's is lent until then."""
    last = last_uses(kernels)
    live: dict[Value, int] = {}
    added: dict[Kernel, int] = {}
    held = most = 0
    for kernel in kernels:
        dying = [
            value
            for value in kernel.reads
            if last[value] is kernel and value in live and value not in results
        ]
        spare = [live[value] for value in dying if _can_overwrite(kernel, value)]
        fresh = 0
        root = kernel.root
        # A scan's stacked results are new arrays.
        in_place = compat.scan_carry_count(root.params) if root.op == "scan" else len(root.outputs)
        for slot, value in enumerate(root.outputs):
            live[value] = on_one_device(value)
            if slot < in_place and live[value] in spare:
                spare.remove(live[value])
            else:
                fresh += live[value]
        added[kernel] = max(0, held + fresh + scratch.get(kernel, 0) - most)
        most += added[kernel]
        unused = [value for value in kernel.root.outputs if value not in last and value not in results]
        held += sum(map(on_one_device, root.outputs)) - sum(live.pop(value) for value in (*dying, *unused))
    return added


def faulting_seconds(peak: int, rates: Rates) -> float:
    """For each byte that a call allocates. XLA asks for all its temporaries at once."""
    is_fresh = rates.is_cpu and CPU_SLACK * peak >= FRESH_PAGES_BYTES
    return _FAULT_STEPS / rates.scalar_steps if is_fresh else 0.0


def on_one_device(value: Value) -> int:
    """Its bytes, or those of one shard if a `shard_map` says how it is split."""
    if (maker := value.made_by("shard_map")) is not None:
        return nbytes(maker.bodies["jaxpr"][0].outputs[maker.outputs.index(value)])
    if (user := next((node for node in value.users if node.op == "shard_map"), None)) is not None:
        return nbytes(user.bodies["jaxpr"][0].inputs[user.inputs.index(value)])
    return nbytes(value)


def _can_overwrite(kernel: Kernel, operand: Value) -> bool:
    if operand is kernel.updated or kernel.root.op in _OVERWRITING:
        return True
    return kernel.root.op in ops.ELEMENTWISE and operand in kernel.aligned
