"""Reads a region's history: where in the user's program each entry belongs, and which nodes it owns."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphopt import compat
from graphopt.ir import ops
from graphopt.ir.graph import Graph, Node
from graphopt.ir.source import Location, locate
from graphopt.report.history import Change, History, holders
from graphopt.report.pricing import UNPRICED, Pricing
from graphopt.report.record import Entry, Estimate, Region, Remainder, source_name


@dataclass(frozen=True)
class Surroundings:
    """The calls and loops around an operation."""

    # Those of the operation and of each one around it, innermost first.
    sources: tuple[Any, ...] = ()
    runs: int | None = 1
    in_backward_pass: bool = False

    def inside(self, op: str, params: Any, source: Any) -> Surroundings:
        steps = params["length"] if op == "scan" else None if op == "while" else 1
        runs = self.runs * steps if self.runs is not None and isinstance(steps, int) else None
        return replace(self, sources=(source, *self.sources), runs=runs)

    @property
    def is_backward(self) -> bool:
        return self.in_backward_pass or any("transpose" in compat.scopes(each)[1] for each in self.sources)

    @property
    def scope(self) -> str:
        # The body of a loop that a rule made has the scopes of the loop over again.
        levels = itertools.groupby(compat.scopes(source)[0] for source in reversed(self.sources))
        return "/".join(name for names, _ in levels for name in names)


class Provenance:
    def __init__(self, history: History, around: Surroundings, pricing: Pricing = UNPRICED) -> None:
        self._history, self._around, self._pricing = history, around, pricing
        self._roots = {site: node for node, site in history.sites.items()}
        self._made_by: dict[Node, Change] = {}
        self._removed_by: dict[Node, Change] = {}
        for change in history.changes:
            self._made_by.update(dict.fromkeys(change.added, change))
            originals = [history.copies[node] for node in change.removed if node in history.copies]
            self._removed_by.update(dict.fromkeys([*change.removed, *originals], change))
        # By identity: equal entries stand for different rewrites.
        self._changes = {id(change.entry): change for change in history.changes}
        self._described: dict[int, Entry] = {}

    def applied(self, entry: Entry) -> Entry:
        if id(entry) not in self._described:
            change = self._changes.get(id(entry))
            leader = self._leader(change).entry if change and not entry.incidental else entry
            described = replace(self.located(entry), place=leader.place, follow_up=leader is not entry)
            if change and not entry.incidental:
                others = tuple(each for each in self._sources(change) if each != described.source)
                estimate = entry.estimate or (None if described.follow_up else self._gain(change))
                described = replace(described, other_sources=others, estimate=estimate)
            self._described[id(entry)] = described
        return self._described[id(entry)]

    def declined(self, entry: Entry) -> Entry:
        root = self._roots.get(entry.site)
        remover = self._removed_by.get(root) if root else None
        site = self._leader(remover).entry.site if remover else entry.site
        return replace(self.located(entry), place=site)

    def region(self, name: str, arguments: Sequence[str], before: Graph, after: Graph | None) -> Region:
        """`before` is a second capture of the jaxpr, since rewriting has turned the first into `after`."""
        if after is None:
            return Region(name, before, before, {}, {node: node for node in holders(before)}, arguments)
        originals = dict(zip(self._history.captured, holders(before), strict=True))
        originals |= {copy: originals[n] for copy, n in self._history.copies.items() if n in originals}
        owners: dict[Node, Entry] = {}
        for node, holder in self._history.captured.items():
            if (change := self._removed_by.get(node)) is not None:
                owners[originals[node]] = self.applied(self._leader(change).entry)
            elif holder is not None and originals[holder] in owners:
                owners[originals[node]] = owners[originals[holder]]
        surviving = holders(after)
        for node, holder in surviving.items():
            original = self._history.copies.get(node, node)
            if (change := self._made_by.get(node) or self._made_by.get(original)) is not None:
                owners[node] = self.applied(self._leader(change).entry)
            elif holder in owners and original not in originals:
                owners[node] = owners[holder]
        owners = {node: entry for node, entry in owners.items() if not entry.incidental}
        kept = {node: originals[node] for node in surviving if node in originals}
        return Region(name, before, after, owners, kept, arguments)

    def remaining(self, region: Region) -> list[Remainder]:
        """One for each operation that takes time and is left as it was written."""
        held_by, found = holders(region.before), []
        for node, seconds in self._pricing.shares(region.after, self._around.runs or 1):
            if seconds > 0 and node not in region.owners:
                original = region.originals.get(node, node)
                _, at = find(original, holders_of(original, held_by), self._around)
                file, line, code = (at.file, at.line, at.code) if at else (None, None, "")
                found.append(Remainder(node.op, 1, seconds, file, line, code))
        return found

    def _gain(self, change: Change) -> Estimate | None:
        # Where a costly result is rewritten again, the gain is told there, and must not be counted twice.
        if any(node.op in self._pricing.modelled and node in self._removed_by for node in change.added):
            return None
        return self._pricing.gain(change)

    def _sources(self, change: Change) -> Iterable[str]:
        found = (locate([node.source]) for node in change.removed if node.op not in ops.FUSIBLE)
        return dict.fromkeys(source_name(each.file, each.line) for each in found if each)

    def _leader(self, change: Change) -> Change:
        """The rewrite that a user would say this one is part of."""
        while change.entry.incidental:  # tidying belongs to whatever it prepared for
            later = self._removed_by.get(change.added[-1]) if change.added else None
            if later is None:
                break
            change = later
        while (earlier := self._made_by.get(change.root)) is not None and earlier.entry.estimate is not None:
            change = earlier
        return change

    def located(self, entry: Entry) -> Entry:
        if (node := self._roots.get(entry.site)) is None:
            return entry
        made_from = node
        while made_from in self._made_by:
            made_from = self._made_by[made_from].root
        enclosing = holders_of(self._history.copies.get(made_from, made_from), self._history.captured)
        here, found = find(node, enclosing, self._around)
        entry = replace(entry, scope=here.scope, backward=here.is_backward, runs=here.runs)
        if found is None:
            return entry
        return replace(entry, file=found.file, line=found.line, code=found.code, via=found.via)


def find(node: Node, enclosing: Sequence[Node], around: Surroundings) -> tuple[Surroundings, Location | None]:
    """The surroundings and the user's line of `node`, which lies in the bodies of `enclosing`."""
    for holder in reversed(enclosing):
        around = around.inside(holder.op, holder.params, holder.source)
    here = replace(around, sources=(node.source, *around.sources))
    # The caller of an optimised function is named only if the function has no line of the user's.
    found = locate(here.sources[: len(enclosing) + 1])
    return here, locate(here.sources) if found is None or found.in_framework else found


def holders_of(node: Node, held_by: Mapping[Node, Node | None]) -> list[Node]:
    """The nodes whose bodies hold `node`, innermost first."""
    found = []
    holder = held_by.get(node)
    while holder is not None:
        found.append(holder)
        holder = held_by[holder]
    return found
