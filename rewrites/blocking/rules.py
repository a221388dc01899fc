"""A CPU's allocator keeps no large buffer between calls, so each call faults all its temporaries in afresh.

Those of one block are used again by the next, and stay in the cache besides.
"""

import math
from collections.abc import Sequence

from graphopt.cost import memory
from graphopt.engine.patterns import Op
from graphopt.engine.rules import Replacement, Site, candidate, schedules
from graphopt.ir import ops
from graphopt.ir.graph import Node
from graphopt.ir.subgraph import Subgraph
from graphopt.rewrites.blocking.batch import Batch, best_batch
from graphopt.rewrites.blocking.loop import BlockLoop

_ROOTS = ops.FUSIBLE | ops.REDUCTIONS | {"conv_general_dilated", "dot_general", "fft", "gather"}
# A size that divides the batch spares compiling a last, shorter block. It may be this far from the best.
_LEEWAY = 1.5


@schedules
@candidate(Op(_ROOTS), numerics="default")
def batch_in_blocks(site: Site) -> Replacement | None:
    """sum(f(x[i]) for i in batch)  ->  a loop over blocks of the batch, in which f's temporaries are small"""
    seen: set[Node] = site.facts.remember("looked at for a batch", set)
    if site.node in seen or site.node.lineage:
        return None
    seen.update(connected := Subgraph.around(site.node, lambda _: True).nodes)
    if (loop := _planned(connected, site)) is None:
        return None
    batch = loop.batch
    reason = f"a batch of {batch.length:,} is taken {loop.size:,} at a time, in memory that is used again"
    return Replacement(loop, loop.operands, reason, replaces=batch.outputs, replays=list(batch.cuts))


def _planned(nodes: Sequence[Node], site: Site) -> BlockLoop | None:
    if (batch := best_batch(nodes)) is None or batch.promise < _kept_bytes():
        return None
    temporaries = site.model.of_nodes(batch.cuts).peak_bytes - sum(value.nbytes for value in batch.outputs)
    return BlockLoop(batch, _block_size(batch, temporaries)) if temporaries >= _kept_bytes() else None


def _kept_bytes() -> float:
    """What a block's temporaries are to take: well within what the allocator keeps, but ample for threads."""
    return memory.FRESH_PAGES_BYTES / 4


def _block_size(batch: Batch, temporaries: int) -> int:
    # Each block reads all the shared operands, and writes, reads and adds its share of each sum.
    repeated = sum(value.nbytes for value, axis in batch.sources if axis is None)
    repeated += 3 * sum(value.nbytes for value in batch.outputs if batch.is_sum(value))
    # Past the second figure, a further block repeats more than it spares.
    blocks = min(temporaries / _kept_bytes(), 2 * math.sqrt(temporaries / (repeated + 1)))
    best = max(1.0, batch.length / max(2.0, blocks))
    fewest = max(2, math.ceil(batch.length / best / _LEEWAY))
    counts = range(fewest, min(batch.length, math.floor(batch.length / best * _LEEWAY**2)) + 1)
    even = [batch.length // count for count in counts if batch.length % count == 0]
    return min(even, key=lambda size: abs(math.log(size / best)), default=int(best))
