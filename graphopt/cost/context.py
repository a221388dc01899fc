"""Prices a replacement and what it replaces by the same model, each among the same neighbours.

A replacement may make a neighbour store what it used to pass on in registers, or the reverse. So the nodes
that could fuse with either side are priced twice, and the difference is counted. Their number is bounded.
"""

import itertools
from collections import deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from graphopt.cost import fusion, program, threads
from graphopt.cost.model import Model, leaving
from graphopt.ir.graph import Graph, Node, Value
from graphopt.ir.walk import moved_up, turns

# How many neighbours are priced: as a rule, and once that has proved too few.
NEAR, FAR = 32, 512


@dataclass(frozen=True)
class Comparison:
    # Seconds. What the neighbours save is added to `before`, and what they lose to `after`.
    before: float
    after: float
    # The original's seconds with all those neighbours.
    surroundings: float
    # What the replacement adds to the peak, which may be negative, and the new kernels to be compiled.
    extra_bytes: int
    compiled: Mapping[Hashable, float]
    # The shares of `before` and `after` that a CPU's further cores would not shorten.
    serial_before: float
    serial_after: float


def compare(
    model: Model,
    covered: Sequence[Node],
    replaced: Sequence[Value],
    fragment: Graph,
    *,
    in_turn: bool = False,
    reach: int = NEAR,
) -> Comparison:
    """`fragment` computes `replaced` from the values that its inputs stand for, and `covered` then dies."""
    operands = [value.outer for value in fragment.inputs if value.outer is not None]
    around = _neighbours(covered, [*operands, *replaced], reach)
    together = dict.fromkeys(sorted([*covered, *around], key=lambda node: node.position))
    results = leaving(together)
    results += [value for value in replaced if value.producer not in together and value.is_used]

    # The replacement goes after every neighbour that does not depend on it.
    later, tainted = [], set(replaced)
    for node in together:
        if node in around and not tainted.isdisjoint(node.inputs):
            later.append(node)
            tainted.update(node.outputs)
    waiting, added = set(later), fragment.schedule()
    earlier = [node for node in together if node in around and node not in waiting]
    substitutes = {value: value.outer for value in fragment.inputs if value.outer is not None}
    substitutes |= zip(replaced, fragment.outputs, strict=True)

    old = model.of(list(together), results)
    order = [*earlier, *added, *later]
    if in_turn:
        stages = [(node.position, [node]) for node in around]
        for position, turn in turns(replaced, fragment.outputs):
            stages.append((position, [*(node for node in moved_up(position, turn) if node in around), *turn]))
        stages.sort(key=lambda stage: stage[0])
        order = list(dict.fromkeys(node for _, nodes in stages for node in nodes))
    new = model.of(order, results, substitutes)
    lost = sum(new.shares.get(node, 0.0) - old.shares.get(node, 0.0) for node in around)
    going = {node: old.shares.get(node, 0.0) for node in covered}
    coming = {node: new.shares.get(node, 0.0) for node in added}
    return Comparison(
        sum(going.values()) + max(0.0, -lost),
        sum(coming.values()) + max(0.0, lost),
        old.seconds,
        new.peak_bytes - old.peak_bytes,
        {key: seconds for key, seconds in new.compiled.items() if key not in old.compiled},
        threads.serial_share(going),
        threads.serial_share(coming),
    )


def _neighbours(covered: Collection[Node], edges: Sequence[Value], reach: int) -> dict[Node, None]:
    """The nearest nodes that are linked to `edges` through values that need not be stored."""
    inside, ends = set(covered), set(edges)
    pending = deque([*edges, *(value for node in covered for value in node.inputs)])
    seen: set[Value] = set()
    found: dict[Node, None] = {}
    while pending and len(found) < reach:
        value = pending.popleft()
        producer = value.producer
        is_open = producer is not None and ((value in ends and producer in inside) or _passes_on(producer))
        if value in seen or producer is None or not is_open:
            continue
        seen.add(value)
        for node in (producer, *itertools.islice(value.users, NEAR)):
            if node not in inside and node not in found and (_passes_on(node) or fusion.fuses_operands(node)):
                found[node] = None
                pending += (*node.inputs[:NEAR], *node.outputs[:NEAR])
    return found


def _passes_on(node: Node) -> bool:
    return fusion.is_producer(node) or node.op in program.RENAMING
