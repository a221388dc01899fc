"""Straight-line work on many small arrays: short sums and products, and tiny factorisations."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from graphopt.engine.patterns import Op
from graphopt.engine.rules import DeclinedError, Replacement, Site, candidate, refuse_if, require
from graphopt.ir import ops
from graphopt.ir.facts import Facts
from graphopt.ir.graph import Node
from graphopt.ir.labels import labelling
from graphopt.ir.subgraph import Subgraph
from graphopt.rewrites.lanes import arithmetic, linalg
from graphopt.rewrites.lanes.layout import Layout
from graphopt.rewrites.lanes.lineage import is_finished_work
from graphopt.rewrites.lanes.program import LaneProgram
from graphopt.rewrites.lanes.regions import Region, cut_out
from graphopt.rewrites.lanes.threads import as_kernel

MAX_SHORT = 16
"""A longer axis is taken for lanes."""
# Of one piece of a region, in operations before any are folded.
_MOST_WORK = 50_000
# A piece that is too much for a thread is halved, down to this many nodes.
_FEWEST_NODES = 128
# Vectors this short stay in a cache, and their kernels' number matters more than their traffic.
_FEW_LANES = 1024

_SOLVERS = frozenset({*linalg.ALGORITHMS, "custom_linear_solve"})
_ROOTS = _SOLVERS | ops.REDUCTIONS | {"argmax", "argmin", "dot_general"}


@dataclass(frozen=True, eq=False)
class _Piece:
    subgraph: Subgraph
    layout: Layout
    facts: Facts

    @cached_property
    def program(self) -> LaneProgram:
        return LaneProgram(self.subgraph, self.layout, self.facts)

    @property
    def is_current(self) -> bool:
        nodes = self.subgraph.nodes
        is_alive = all(any(value.is_used for value in node.outputs) for node in nodes)
        return is_alive and cut_out(nodes) == self.subgraph


@candidate(Op(_ROOTS), numerics="default", formerly="contraction")
def small_arrays_as_scalars(site: Site) -> Iterator[Replacement]:
    """vmap(f) of small arrays  ->  f written out, with one vector for each of its scalars"""
    programs = list(_programs(site))
    possible = [program for program in programs if program.refusal_on_vectors is None]
    if programs and not possible:
        refuse_if(programs[0].refusal_on_vectors)
    for program in possible:
        reason = (
            f"each of {program.layout.describe()} takes {program.operations.total():,} operations on scalars"
        )
        yield Replacement(
            program.on_vectors, program.inputs, reason, replaces=program.outputs, template=program
        )


@candidate(Op(_ROOTS), numerics="default")
def small_arrays_as_kernel(site: Site) -> Iterator[Replacement]:
    """vmap(f) of small arrays  ->  one GPU kernel, in which each thread runs f on one example in registers"""
    if site.target.kernel_refusal is not None or (piece := _piece_from(site)) is None:
        return
    # A kernel's operands and results are stored, which a loop would pay for at every step.
    if not site.target.inside_loop or piece.program.refusal_on_vectors:
        yield from _kernels(piece)


def _kernels(piece: _Piece) -> list[Replacement]:
    nodes = piece.subgraph.nodes
    if not piece.subgraph.outputs:
        return []
    try:
        return [as_kernel(piece.program, f"its {piece.layout.describe()} run apart, a thread for each")]
    except DeclinedError:
        if len(nodes) < 2 * _FEWEST_NODES:
            raise
    halves = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
    return [each for half in halves for each in _kernels(replace(piece, subgraph=cut_out(half)))]


def _programs(site: Site) -> Iterator[LaneProgram]:
    """Of all that is connected to the node, and of a factorisation or a solve by itself."""
    node, piece = site.node, _piece_from(site)
    if piece and not _is_better_as_arrays(piece):
        yield piece.program
    if node.op in _SOLVERS and not (piece and len(piece.subgraph.nodes) == 1) and (region := _seeded(site)):
        yield LaneProgram(Subgraph.of([node]), region.layout, site.facts)


def _is_better_as_arrays(piece: _Piece) -> bool:
    """XLA stores each result's vector, and then interleaves them. Only sparing library calls repays that."""
    if math.prod(piece.layout.grid) <= _FEW_LANES or any(
        node.op in _SOLVERS for node in piece.subgraph.nodes
    ):
        return False
    program = piece.program
    return len(program.results) > 1 or all(program.outputs[0].size > value.size for value in program.inputs)


def _piece_from(site: Site) -> _Piece | None:
    """A piece is offered once, at the first of its nodes that asks."""
    node = site.node
    pieces: dict[Node, _Piece] = site.facts.remember("pieces of lanes", dict)
    owners: dict[_Piece, Node] = site.facts.remember("owners of pieces of lanes", dict)
    if not _is_short(node) or (node.op not in _SOLVERS and is_finished_work(node)):
        return None
    if node not in pieces or (owners.get(pieces[node], node) is node and not pieces[node].is_current):
        if (region := _seeded(site)) is None:
            return None
        region.grow()
        for nodes in region.pieces(_MOST_WORK):
            pieces |= dict.fromkeys(nodes, _Piece(cut_out(nodes), region.layout, site.facts))
    piece = pieces[node]
    return piece if owners.setdefault(piece, node) is node and piece.subgraph.outputs else None


def _is_short(node: Node) -> bool:
    if node.op in _SOLVERS:
        return True
    if node.op == "dot_general":
        return arithmetic.terms(node, node.inputs[0].shape) <= MAX_SHORT
    return 1 < node.inputs[0].size // node.output.size <= MAX_SHORT


def _seeded(site: Site) -> Region | None:
    """The region of just this node. Only a solver is worth writing out without lanes."""
    node, result = site.node, site.node.outputs[0]
    if node.op in _SOLVERS:
        dimensions = _batch(node)
    elif not (dimensions := [k for k, size in enumerate(result.shape) if size > MAX_SHORT]):
        return None
    region = Region(result, dimensions, site.facts)
    if region.admit(node):
        return region
    require(not region.refusal, region.refusal)
    return None


def _batch(node: Node) -> list[int]:
    """The dimensions of a solver's first result that count separate problems."""
    result = node.outputs[0]
    if (found := labelling(node)) is None:
        return [k for k, size in enumerate(result.shape) if size > linalg.MAX_ORDER]
    return [k for k, label in enumerate(found.results[0]) if label is not None and result.shape[k] > 1]
