"""Capture, simplify, choose, emit. Only `select="measure"` depends on more than what `run` is given."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphopt import backends, compat, rewrites
from graphopt.compat import Jaxpr
from graphopt.cost import control, threads
from graphopt.cost.model import Model
from graphopt.engine import budget as budgets
from graphopt.engine import collector, hedging, scheduling, shards
from graphopt.engine.budget import Budget
from graphopt.engine.failures import is_strict
from graphopt.engine.options import Options
from graphopt.engine.rewriter import Journal, Rewriter
from graphopt.engine.rules import USER_FAMILY, Catalog, Stage
from graphopt.engine.select import MIN_MEASURED_SPEEDUP, choose
from graphopt.engine.simplify import merge_common_subexpressions, simplify
from graphopt.engine.target import Target
from graphopt.ir.capture import capture
from graphopt.ir.emit import emit
from graphopt.ir.graph import Graph
from graphopt.ir.verify import verify
from graphopt.measuring.meter import Meter
from graphopt.report.history import History
from graphopt.report.record import Entry, Estimate

# How often a function is rewritten again, within a tighter budget, before it is left as it was written.
_RETRIES = 3
# A hedge may need another rewrite first. It does not, if this share of the wait is averted without.
_AS_MUCH = 0.9


@dataclass(frozen=True)
class Outcome:
    # The very jaxpr that came in, if nothing was applied.
    jaxpr: Jaxpr
    applied: list[Entry]
    declined: list[Entry]
    # The rewritten graph, if anything was applied. A node that a rule made has a lineage.
    graph: Graph | None = None
    history: History = field(default_factory=History)
    workarounds: list[Entry] = field(default_factory=list)
    # What the rules were given in place of a program that is split over devices.
    per_shard: Jaxpr | None = None
    # The whole function's, where measured selection took them.
    times: Estimate | None = None

    def compared(self, original: Jaxpr) -> tuple[Jaxpr, Jaxpr]:
        """Before and after, both as one device runs them."""
        before = original if self.per_shard is None else self.per_shard
        return before, self.jaxpr if self.applied else before


def run(
    jaxpr: Jaxpr,
    options: Options,
    target: Target,
    *,
    also_inline: Collection[Any] = (),
    catalog: Catalog | None = None,
    arrays: Sequence[Any] | None = None,
) -> Outcome:
    """With the `arrays` that `jaxpr` is really given, measured selection is done afresh on those."""
    if target.partitioned or shards.names_axes(jaxpr):
        with collector.paused():
            divided = shards.per_shard(jaxpr, target.partitioning, also_inline)
            outcome = _guarded(divided, options, target, None, also_inline, catalog)
        outcome = outcome if outcome.applied else replace(outcome, jaxpr=jaxpr)
        if divided is jaxpr:
            return outcome
        across = _declined_across_shards(jaxpr, options, target, also_inline, outcome)
        return replace(outcome, per_shard=divided, declined=outcome.declined + across)
    if options.select != "measure":
        with collector.paused():
            return _guarded(jaxpr, options, target, None, also_inline, catalog)

    def optimize_part(part: Jaxpr, inner: Options, where: Target, same: Meter) -> Jaxpr:
        return _finished(_rewrite(part, inner, where, same, (), catalog)[0], where).jaxpr

    meter = Meter(optimize_part, arrays)
    outcome = _guarded(jaxpr, options, target, meter, also_inline, catalog)
    # What the user asked for by name may be there for something other than speed.
    if options.deterministic or options.gate or USER_FAMILY in _families(outcome) or target.device is None:
        return outcome

    def timed(rewritten: Outcome) -> Estimate | None:
        if not rewritten.applied:
            return None
        return meter.time_function(emit(capture(jaxpr, also_inline)), rewritten.jaxpr, options, target)

    whole = timed(outcome)
    if whole is not None or not outcome.applied:
        # A piece that is timed alone cannot fuse with its neighbours, so the model is sometimes nearer.
        # The clock will tell what more cores do to it.
        hopeful = replace(target, cores=threads.FITTED_CORES)
        modelled = _guarded(jaxpr, replace(options, select="model"), hopeful, None, also_inline, catalog)
        rival = timed(modelled)
        best = whole.after if whole else math.inf
        if rival and MIN_MEASURED_SPEEDUP * rival.after < min(rival.before, best):
            return replace(modelled, times=rival)
    if whole is None or whole.after < whole.before:
        return replace(outcome, times=whole)
    return _withdrawn(outcome, jaxpr, "the whole function is measured to be faster as written", whole)


def _declined_across_shards(
    jaxpr: Jaxpr, options: Options, target: Target, also_inline: Collection[Any], outcome: Outcome
) -> list[Entry]:
    """A user's pattern that spans several shards' work is not found once the program is divided."""
    if not options.rules:
        return []
    told = {(entry.rule, entry.file, entry.line) for entry in (*outcome.applied, *outcome.declined)}
    whole, _ = _rewrite(jaxpr, replace(options, gate=None), target, None, also_inline, Catalog(()))
    return [entry for entry in whole.declined if (entry.rule, entry.file, entry.line) not in told]


def _families(outcome: Outcome) -> set[str]:
    return {entry.family for entry in outcome.applied}


def _guarded(
    jaxpr: Jaxpr,
    options: Options,
    target: Target,
    meter: Meter | None,
    also_inline: Collection[Any],
    catalog: Catalog | None,
) -> Outcome:
    """Keeps the function within its bounds on memory and compile time, and unchanged if it gains little."""

    def attempt(
        budget: Budget | None, schedules: bool, gate: Callable[[Entry], bool] | None = None
    ) -> tuple[Outcome, Journal]:
        given = replace(options, gate=gate)
        return _rewrite(jaxpr, given, target, meter, also_inline, catalog, budget, schedules=schedules)

    if not target.has_cost_model:
        return _finished(attempt(None, False, options.gate)[0], target)
    model, budget = Model(target.rates, inside_loop=target.inside_loop), None
    original = functools.cache(lambda: model.of_graph(capture(jaxpr, also_inline)))
    (outcome, journal), schedules, is_forced = attempt(None, False), False, options.select == "always"
    # Measured selection times the model's program too, which is how it comes to try a schedule.
    if meter is None and not journal.has_mandatory:
        rival = functools.partial(attempt, None, True)
        cores = threads.FITTED_CORES if is_forced else target.cores
        outcome, journal, schedules = _with_schedule(outcome, journal, rival, model, cores, is_forced)
    for retries_left in reversed(range(0 if is_forced else _RETRIES + 1)):
        if budget is not None:
            outcome, journal = attempt(budget, schedules)
        # What is mandatory may itself be past the bounds, so the other rewrites are held back only once.
        if outcome.graph is None or (journal.has_mandatory and budget):
            break
        after, seconds = model.of_graph(outcome.graph), original().seconds + journal.averted_seconds
        if meter is not None:  # the model cannot see a gain that comes from the data
            seconds = max(seconds, after.seconds + journal.promised_seconds)
        before = replace(original(), seconds=seconds)
        limits = budget or Budget()
        tighter = limits.tightened(before, after, target.rates)
        can_look_far = meter is None and retries_left and not limits.looks_far
        if can_look_far and budgets.disappoints(before, after, journal.promised_seconds):
            tighter = replace(tighter or limits.renewed(), looks_far=True)
        if tighter is None:
            if meter is not None or journal.has_mandatory or budgets.is_worth_having(original(), after):
                break
            if not budgets.is_worth_having(before, after):
                return _withdrawn(outcome, jaxpr, budgets.GAIN_REASON)
            # Only the hedges make it worth having, so the other rewrites are a risk for nothing.
            narrower = replace(limits.renewed(), hedges_only=True)
            bare, its_journal = attempt(narrower, schedules)
            if bare.graph is not None and its_journal.averted_seconds >= _AS_MUCH * journal.averted_seconds:
                hedged = model.of_graph(bare.graph)
                is_within_bounds = limits.tightened(before, hedged, target.rates) is None
                if is_within_bounds and not budgets.is_worth_having(hedged, after):
                    outcome, budget = bare, narrower
            break
        if not retries_left:
            return _withdrawn(outcome, jaxpr, budgets.excess(before, after, target.rates))
        budget = tighter
    # A gate picks among the rewrites that the function gets without it.
    if options.gate is not None:
        outcome, _ = attempt(budget and budget.renewed(), schedules, options.gate)
    return _finished(outcome, target)


def _with_schedule(
    outcome: Outcome,
    journal: Journal,
    rival: Callable[[], tuple[Outcome, Journal]],
    model: Model,
    cores: int,
    is_forced: bool,
) -> tuple[Outcome, Journal, bool]:
    """The better of `outcome` and its `rival`, which schedules first, and whether that is the rival."""
    plain = journal.history.graph
    if plain is None or not scheduling.may_pay(plain, model, cores):
        return outcome, journal, False
    scheduled, its_journal = rival()
    lost = scheduled.declined
    if scheduled.graph is not None:
        estimate, refusal = scheduling.compare(plain, scheduled.graph, model, cores)
        entry = scheduling.credit(its_journal, estimate)
        if is_forced or refusal is None:
            return scheduled, its_journal, True
        lost = [replace(entry, reason=refusal, after=None)]
    return replace(outcome, declined=outcome.declined + lost), journal, False


def _rewrite(
    jaxpr: Jaxpr,
    options: Options,
    target: Target,
    meter: Meter | None,
    also_inline: Collection[Any],
    catalog: Catalog | None,
    budget: Budget | None = None,
    *,
    schedules: bool = False,
) -> tuple[Outcome, Journal]:
    """The outcome's graph is not emitted yet."""
    graph, rules = capture(jaxpr, also_inline), (catalog or rewrites.catalog()).extended(options.rules)
    rewriter = Rewriter(rules, options, target, meter=meter, budget=budget)
    journal = rewriter.journal
    journal.history.begin(graph)
    if schedules:
        scheduling.schedule(graph, replace(rewriter, budget=None))
    # With no schedule, a first attempt would only repeat the one that was made without.
    if journal.applied or not schedules or options.gate:
        _optimize(graph, rewriter)
    if options.select == "model" and target.has_cost_model:
        hedging.hedge(lambda: _nested(graph, rewriter), lambda: rewriter.model.of_graph(graph))
    outcome = Outcome(jaxpr, journal.applied, list(journal.declined.values()), graph, journal.history)
    if not outcome.applied or (options.select != "always" and all(e.incidental for e in outcome.applied)):
        outcome = _withdrawn(outcome, jaxpr, "XLA does this by itself")
    return outcome, journal


def _finished(outcome: Outcome, target: Target) -> Outcome:
    if (graph := outcome.graph) is None:
        return outcome
    workarounds = backends.avoid_faults(graph, target, outcome.history)
    if is_strict():
        verify(graph)
    return replace(outcome, jaxpr=emit(graph), workarounds=workarounds)


def _withdrawn(outcome: Outcome, original: Jaxpr, reason: str, times: Estimate | None = None) -> Outcome:
    unneeded = [replace(e, reason=reason, after=None, estimate=times or e.estimate) for e in outcome.applied]
    return Outcome(original, [], outcome.declined + unneeded, history=outcome.history, times=times)


@contextlib.contextmanager
def target_inside(op: str, params: Any, target: Target) -> Iterator[Target]:
    """Enters the body of an operation. That of a shard_map sees one shard, so it may be left whole."""
    if op != "shard_map":
        yield replace(target, inside_loop=True) if op in ("scan", "while") else target
        return
    mesh = params["mesh"]
    manual = {*params["newly_manual_axes"], *mesh.manual_axes}
    split = math.prod(size for axis, size in mesh.shape.items() if axis not in manual)
    with compat.inside_shard_map(params):
        yield replace(target, partitioned=split > 1, device=None)


def _optimize(graph: Graph, rewriter: Rewriter) -> None:
    # Users write patterns for their program as it stands, before the built-in rules have respelled it.
    if rewriter.options.rules:
        simplify(graph, replace(rewriter, catalog=Catalog(rewriter.options.rules)))
    simplify(graph, rewriter)
    choose(graph, replace(rewriter, meter=None, stage=Stage.BEFORE_BODIES))
    # Before choosing, so that the loops which candidates bring are left as they were written.
    _optimize_bodies(graph, rewriter)
    choose(graph, rewriter)
    merge_common_subexpressions(graph)


def _optimize_bodies(graph: Graph, rewriter: Rewriter) -> None:
    for node in graph.schedule():
        rewriter.report_closed(node)
    for body, inner in _bodies(graph, rewriter):
        _optimize(body, inner)


def _bodies(graph: Graph, rewriter: Rewriter) -> Iterator[tuple[Graph, Rewriter]]:
    for node in graph.schedule():
        for body in (body for bodies in node.bodies.values() for body in bodies):
            if node not in rewriter.journal.settled:
                runs = rewriter.runs * control.trips(node, rewriter.target.inside_loop)
                with target_inside(node.op, node.params, rewriter.target) as target:
                    yield body, replace(rewriter, target=target, runs=runs)


def _nested(graph: Graph, rewriter: Rewriter) -> Iterator[tuple[Graph, Rewriter]]:
    yield graph, rewriter
    for body, inner in _bodies(graph, rewriter):
        yield from _nested(body, inner)
