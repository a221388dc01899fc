"""Trying one rule at one node: the checks, the bookkeeping and the record that all rules share."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from graphopt import compat
from graphopt.cost import context, indexing, library
from graphopt.cost.model import Model
from graphopt.cost.program import identity as identity_with
from graphopt.engine import splice
from graphopt.engine.budget import BESIDE_HEDGES_REASON, FAR_REASON, Budget
from graphopt.engine.failures import RuleError, is_strict, tolerate
from graphopt.engine.options import Options
from graphopt.engine.rules import USER_FAMILY, Catalog, DeclinedError, Replacement, Rule, Site, Stage, require
from graphopt.engine.target import Target
from graphopt.ir import calls, ops, printing
from graphopt.ir.facts import Facts
from graphopt.ir.graph import Graph, Node, Step, Value
from graphopt.ir.verify import verify, verify_nodes
from graphopt.ir.walk import can_replace_in_turn, can_replace_together, needed_only_by
from graphopt.report.history import Change, History
from graphopt.report.record import Entry, Estimate

# Past this size, strict mode verifies only what a rewrite touched, to keep its cost linear.
_VERIFY_WHOLE_UP_TO = 300
# Stands for a rule, in the report of an operation whose insides were not looked at.
NOT_ENTERED = "not_entered"


def identity(node: Node) -> Hashable:
    """Equal for two nodes that apply the same operation to the same values."""
    return identity_with(node, node.inputs)


@dataclass(eq=False)
class Proposal:
    """A legal replacement for one node."""

    rule: Rule
    root: Node
    replacement: Replacement
    facts: Facts

    @property
    def replaced(self) -> Sequence[Value]:
        return self.replacement.replaces or self.root.outputs

    @cached_property
    def covered(self) -> list[Node]:
        """The nodes that it makes needless, in program order."""
        return needed_only_by(self.replaced, set(self.replacement.operands))

    @property
    def has_outgrown_price(self) -> bool:
        """Whether it would now do away with nodes that others needed when it was priced."""
        return len(needed_only_by(self.replaced, set(self.replacement.operands))) > len(self.covered)

    def is_current(self, graph: Graph) -> bool:
        """Whether the rewrites applied since it was made have left it possible."""
        operands = self.replacement.operands
        producers = (value.producer for value in (*operands, *self.replaced) if value.producer is not None)
        return (
            all(node in graph.nodes for node in (self.root, *producers))
            and any(value.is_used for value in self.replaced)
            and (
                can_replace_in_turn(self.replaced, self.fragment.outputs)
                if self.replacement.in_turn
                else can_replace_together(self.replaced, operands)
            )
        )

    @cached_property
    def fragment(self) -> Graph:
        step = Step(self.rule.name, identity(self.root), self.replacement.incidental)
        parts, jaxpr = (self.replacement, self.root, self.replaced), None
        if (template := self.replacement.template) is not None:
            types = (value.aval for value in (*self.replacement.operands, *self.replaced))
            key = self.rule, template, self.replacement.variant, self.root.context, *types
            jaxpr = self.facts.remember(key, lambda: splice.to_jaxpr(*parts))
        return splice.trace(*parts, step, jaxpr=jaxpr)

    def averted_seconds(self, model: Model) -> float:
        relief = self.replacement.relief
        return relief and relief * indexing.skewed_wait(self.root, model.rates, self.facts)

    def compare(self, model: Model, reach: int = context.NEAR) -> context.Comparison:
        if (kernel := self.replacement.kernel) is not None:
            library.declare(self.fragment, model.rates, kernel.seconds(model.rates.bandwidth))
        covered = needed_only_by(self.replaced, set(self.replacement.operands))
        return context.compare(
            model, covered, self.replaced, self.fragment, in_turn=self.replacement.in_turn, reach=reach
        )


@dataclass(frozen=True)
class Times:
    """Seconds for what a proposal covers: as written, with the best treatment of its parts, and replaced."""

    original: float
    parts: float
    replaced: float


class Meter(Protocol):
    def time_site(
        self, proposals: Sequence[Proposal], has_better_parts: Sequence[bool], rewriter: "Rewriter"
    ) -> list[Times | None]: ...


@dataclass
class Journal:
    """What has happened so far in one region."""

    applied: list[Entry] = field(default_factory=list)
    declined: dict[tuple[str, Node], Entry] = field(default_factory=dict)
    failed: set[str] = field(default_factory=set)
    # Nodes that a template made.
    settled: set[Node] = field(default_factory=set)
    history: History = field(default_factory=History)
    has_mandatory: bool = False
    # What one call is spared if its scatters' indices are skewed.
    averted_seconds: float = 0.0
    # What the candidates were each estimated to save in one call, added up.
    promised_seconds: float = 0.0


@dataclass(frozen=True)
class Rewriter:
    catalog: Catalog
    options: Options
    target: Target
    facts: Facts = field(default_factory=Facts)
    journal: Journal = field(default_factory=Journal)
    meter: Meter | None = None
    budget: Budget | None = None
    # How often one call runs the graph at hand.
    runs: int = 1
    stage: Stage = Stage.MAIN

    @cached_property
    def model(self) -> Model:
        return Model(self.target.rates, self.facts, self.target.inside_loop)

    def site(self, node: Node) -> Site:
        return Site(node, self.target, self.facts, self.options)

    def proposals(self, node: Node, *, candidates: bool) -> Iterator[Proposal]:
        rules = self.catalog.rules_for(node, candidates=candidates)
        if not rules or node.effects or not node.outputs or node in self.journal.settled:
            return
        # A loop may carry keys and empty arrays past the operations that rules care about.
        is_plain = all(v.is_plain_array and v.size for v in (*node.inputs, *node.outputs))
        if not (is_plain or node.bodies or node.op in ops.DRAWS):
            return
        for rule in (rule for rule in rules if rule.stage is self.stage):
            # A candidate's own output is the finished work, not another site to try it.
            if rule.name in self.journal.failed or (
                candidates and any(s.rule == rule.name for s in node.lineage)
            ):
                continue
            try:
                for replacement in self._try(rule, node):
                    yield Proposal(rule, node, replacement, self.facts)
            except DeclinedError as refusal:
                self.decline(rule, node, str(refusal))
            except Exception as error:
                self.fail(rule, node, error)

    def _try(self, rule: Rule, node: Node) -> list[Replacement]:
        refusal = None
        for bound in rule.pattern.match(node.outputs[0], {}, self.facts):
            try:
                offered = rule(self.site(node), bound)
            except DeclinedError as declined:
                refusal = refusal or declined
                continue
            possible = [each for each in offered if each.has_no_cycle]
            for replacement in possible:
                self._check_allowed(rule, node, replacement)
            if possible:
                return possible
        if refusal is not None:
            raise refusal
        return []

    def _check_allowed(self, rule: Rule, node: Node, replacement: Replacement) -> None:
        require(self.options.disable.isdisjoint(rule.names), "turned off by disable=")
        require(self.options.allows(rule.numerics), f'needs numerics="{rule.numerics}"')
        require(not compat.is_annotated(node.context), "it is annotated by compute_on or set_xla_metadata")
        typed = any(
            compat.is_sharded(value.aval) for value in (*replacement.operands, *node.inputs, *node.outputs)
        )
        require(
            not typed and (rule.keeps_axes or not self.target.partitioned),
            "it could add communication between devices, since it needs data from other shards or its split "
            "is not known; inside shard_map it applies to each shard",
        )

    def apply(self, graph: Graph, proposal: Proposal, estimate: Estimate | None = None) -> list[Node] | None:
        """Returns the new nodes, or None if the replacement turned out to be faulty or was held back."""
        rule, root, replacement = proposal.rule, proposal.root, proposal.replacement
        try:
            fragment = proposal.fragment
        except Exception as error:
            self.fail(rule, root, error)
            return None
        # What the user asked for may be there for something other than speed.
        is_mandatory = replacement.required or rule in self.options.rules
        budget = None if replacement.incidental or is_mandatory else self.budget
        if budget and (refusal := self._unaffordable(proposal, estimate, budget)):
            self.decline(rule, root, refusal, estimate)
            return None
        covered = needed_only_by(proposal.replaced, set(replacement.operands))
        inside = set(covered)
        operands = list(dict.fromkeys(v for node in covered for v in node.inputs if v.producer not in inside))
        before = printing.summarize(covered, [value for value in operands if value.shape], proposal.replaced)
        after = printing.summarize(fragment.schedule(), fragment.inputs, fragment.outputs)
        entry = self._entry(rule, root, replacement.reason, before, after, estimate, replacement.incidental)
        if self.options.gate is not None and not self.options.gate(entry):
            return None
        self.journal.applied.append(entry)
        self.journal.has_mandatory |= is_mandatory
        self.journal.averted_seconds += self.runs * proposal.averted_seconds(self.model)
        if estimate and not self._is_follow_up(root):
            self.journal.promised_seconds += self.runs * (estimate.before - estimate.after)
        self.journal.declined.pop((rule.name, root), None)
        users = [user for value in proposal.replaced for user in value.users]
        history = self.journal.history
        for copy, node in splice.adopt_replays(fragment, replacement).items():
            history.copies[copy] = history.copies.get(node, node)
        nodes = splice.splice(graph, proposal.replaced, fragment, in_turn=replacement.in_turn)
        if replacement.template is not None:
            self.journal.settled.update(nodes)
        removed = [] if replacement.replays else covered
        history.changes.append(Change(entry, root, removed, [n for n in nodes if n not in history.copies]))
        if is_strict():
            if len(graph.nodes) <= _VERIFY_WHOLE_UP_TO:
                verify(graph)
            else:
                verify_nodes(graph, [*nodes, *(user for user in users if user in graph.nodes)])
        return nodes

    def _unaffordable(self, proposal: Proposal, estimate: Estimate | None, budget: Budget) -> str | None:
        if budget.hedges_only and not proposal.replacement.relief:
            return BESIDE_HEDGES_REASON
        near = proposal.compare(self.model)
        if budget.looks_far and estimate:
            far = proposal.compare(self.model, context.FAR)
            if (near.before - near.after) - (far.before - far.after) >= estimate.before - estimate.after:
                return FAR_REASON
        return budget.spend(near)

    def _is_follow_up(self, node: Node) -> bool:
        return any(step.rule in self.catalog.candidate_names for step in node.lineage)

    def decline(self, rule: Rule, node: Node, reason: str, estimate: Estimate | None = None) -> None:
        # Refusals to rewrite a candidate's output further would tell users nothing about their own code.
        if not self._is_follow_up(node):
            before = printing.summarize([node], node.inputs, node.outputs)
            self.journal.declined[rule.name, node] = self._entry(rule, node, reason, before, None, estimate)

    def report_closed(self, node: Node) -> None:
        if calls.is_closed(node) and not node.lineage:
            path, line = printing.source_line(node) or (None, None)
            reason, site = f"no rule looks inside {node.op}", self.journal.history.site_of(node)
            before = printing.summarize([node], node.inputs, node.outputs)
            entry = Entry(NOT_ENTERED, "engine", path, line, reason, before, None, place=site)
            self.journal.declined[NOT_ENTERED, node] = entry

    def fail(self, rule: Rule, node: Node, error: Exception) -> None:
        """Retires a faulty rule for the rest of this region."""
        if rule.family == USER_FAMILY and not isinstance(error, RuleError):
            path, line = printing.source_line(node) or ("an unknown file", 0)
            raise RuleError(f"The rule {rule.name} cannot be applied at {path}:{line}: {error}") from error
        if rule.name not in self.journal.failed:
            self.journal.failed.add(rule.name)
            self.decline(rule, node, f"the rule failed with {type(error).__name__}: {error}")
            tolerate(error, f"rule {rule.name}")

    def _entry(
        self,
        rule: Rule,
        node: Node,
        reason: str,
        before: str,
        after: str | None,
        estimate: Estimate | None,
        incidental: bool = False,
    ) -> Entry:
        path, line = printing.source_line(node) or (None, None)
        site = self.journal.history.site_of(node)
        return Entry(rule.name, rule.family, path, line, reason, before, after, estimate, incidental, site)
