"""The selector: covers a graph with the cheapest of its candidates, leaving it alone being always one.

A candidate may cover several nodes, as a fused kernel does. As in instruction selection, a forward pass
finds the least that each node can cost, so that such a candidate has to beat the best treatment of its
parts and not merely the original; a backward pass then applies the winners.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from graphopt.cost import control, library, threads
from graphopt.engine.budget import MIN_GAIN, idle_reason
from graphopt.engine.failures import tolerate
from graphopt.engine.rewriter import Journal, Proposal, Rewriter, Times
from graphopt.engine.rules import Catalog, Stage
from graphopt.ir.graph import Graph, Node
from graphopt.report.record import Estimate

# Estimates are rough and a slowdown is worse than a missed gain, so the original wins close calls.
MIN_SPEEDUP = 1.15
MIN_MEASURED_SPEEDUP = 1.05
# No estimate is so far out that a candidate this many times slower than the original is worth timing.
_HOPELESS = 30
# Each takes seconds to compile.
_MAX_VARIANTS = 4
# A kernel for so many nodes, and so many times faster, is not compared with the treatments of its parts.
_WIDE, _DECISIVE = 100, 10
# To save less than this in a call is not worth any change, nor the time to compile it.
_UNNOTICED_SECONDS = 1e-6


@dataclass(frozen=True)
class _Offer:
    proposal: Proposal
    estimate: Estimate
    # The time saved over the best alternative for the nodes that it covers.
    saving: float
    wins: bool
    # Whether it would win, but for the cores that it leaves idle.
    idles_cores: bool = False


def choose(graph: Graph, rewriter: Rewriter) -> None:
    pending = graph.schedule()
    while pending:
        offers, _ = _price(pending, rewriter)
        pending, applied = [], len(rewriter.journal.applied)
        for rivals in reversed(offers.values()):
            proposals = [offer.proposal for offer in rivals]
            if all(proposal.is_current(graph) for proposal in proposals):
                pending += _settle(graph, rivals, rewriter)
                continue
            # A rewrite of several values has reached back to here. What is left is priced afresh.
            for proposal in proposals:
                if proposal.root in graph.nodes:
                    pending.append(proposal.root)
                else:
                    rewriter.decline(proposal.rule, proposal.root, "it became part of a larger rewrite")
        if len(rewriter.journal.applied) == applied:
            return
        # A loser may have been sharing its work with what has just been rewritten.
        losers = (offer.proposal for rivals in offers.values() if not rivals[0].wins for offer in rivals)
        pending += [each.root for each in losers if each.root in graph.nodes and each.has_outgrown_price]
        pending = _in_order(node for node in dict.fromkeys(pending) if node in graph.nodes)


def saving_within(graph: Graph, rewriter: Rewriter, family: str) -> float:
    """The seconds that one family's candidates would save. Nothing is changed, or reported."""
    own = Catalog(rule for rule in rewriter.catalog.rules if rule.family == family)
    trial = replace(rewriter, catalog=own, journal=Journal(), meter=None, stage=Stage.MAIN)
    return _price(graph.schedule(), trial)[1]


def _saving_in_loops(nodes: Iterable[Node], rewriter: Rewriter, family: str) -> float:
    inside = replace(rewriter, target=replace(rewriter.target, inside_loop=True))
    return sum(
        control.trips(node, rewriter.target.inside_loop) * saving_within(body, inside, family)
        for node in nodes
        if node.op in control.LOOPS
        for bodies in node.bodies.values()
        for body in bodies
    )


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.position)


def _price(nodes: Sequence[Node], rewriter: Rewriter) -> tuple[dict[Node, list[_Offer]], float]:
    """The offers that end at each node, best first, and the total that the winners save."""
    ending_at: dict[Node, list[Proposal]] = defaultdict(list)
    for node in nodes:
        for proposal in rewriter.proposals(node, candidates=True):
            if _may_gain(proposal, rewriter):
                ending_at[proposal.covered[-1] if proposal.covered else node].append(proposal)
    _drop_outdone(ending_at, rewriter)
    offers: dict[Node, list[_Offer]] = {}
    savings: dict[Node, float] = {}
    # For each node that a winner covers, where that winner ends.
    ends: dict[Node, Node] = {}
    for node in _in_order(ending_at):
        if priced := _offers(ending_at[node], _with_overlaps(savings, ends, ending_at[node]), rewriter):
            offers[node] = sorted(_measured(priced, savings, rewriter), key=_rank)
            savings[node] = offers[node][0].saving if offers[node][0].wins else 0.0
            ends.update(dict.fromkeys(offers[node][0].proposal.covered if savings[node] else (), node))
    return offers, sum(savings.values())


def _with_overlaps(
    savings: dict[Node, float], ends: dict[Node, Node], proposals: Sequence[Proposal]
) -> dict[Node, float]:
    """A template for values in turn also shuts out the winners that begin inside it and end beyond."""
    spread = (p for p in proposals if p.replacement.in_turn and p.replacement.template is not None)
    if not (covered := dict.fromkeys(node for proposal in spread for node in proposal.covered)):
        return savings
    found = {node: savings.get(node, 0.0) for proposal in proposals for node in proposal.covered}
    for end, node in {ends[node]: node for node in covered if node in ends}.items():
        found[node] += 0.0 if end in covered else savings[end]
    return found


def _drop_outdone(ending_at: dict[Node, list[Proposal]], rewriter: Rewriter) -> None:
    """Spares the pricing of hundreds of parts, where one kernel for them all leaves little to gain."""
    if rewriter.options.select != "model" or rewriter.budget is not None:
        return
    wide = [
        p for each in ending_at.values() for p in each if p.replacement.kernel and len(p.covered) >= _WIDE
    ]
    for proposal in wide:
        if any(o.estimate.before > _DECISIVE * o.estimate.after for o in _offers([proposal], {}, rewriter)):
            for node in ending_at.keys() & proposal.covered[:-1]:
                ending_at[node] = [each for each in ending_at[node] if each.replacement.required]


def _may_gain(proposal: Proposal, rewriter: Rewriter) -> bool:
    at_least, select = proposal.replacement.at_least, rewriter.options.select
    if not at_least or select == "always":
        return True
    margin = MIN_SPEEDUP if select == "model" else 1
    return margin * at_least < rewriter.model.of_nodes(proposal.covered).seconds


def _rank(offer: _Offer) -> tuple[bool, float]:
    return not offer.wins, -offer.saving


def _offers(proposals: list[Proposal], savings: dict[Node, float], rewriter: Rewriter) -> list[_Offer]:
    offers = []
    for proposal in proposals:
        try:
            offers.append(_offer(proposal, savings, rewriter))
        except Exception as error:
            rewriter.fail(proposal.rule, proposal.root, error)
    return offers


def _offer(proposal: Proposal, savings: dict[Node, float], rewriter: Rewriter) -> _Offer:
    comparison = proposal.compare(rewriter.model)
    before, after = comparison.before, comparison.after
    if proposal.rule.stage is Stage.BEFORE_BODIES:
        before -= _saving_in_loops(proposal.covered, rewriter, proposal.rule.family)
        after -= _saving_in_loops(proposal.fragment.nodes, rewriter, proposal.rule.family)
    elif proposal.replacement.template is None:
        after = max(0.0, after - _price(proposal.fragment.schedule(), replace(rewriter, meter=None))[1])
    by_parts = sum(savings.get(node, 0.0) for node in proposal.covered)
    saving = before - by_parts - after
    # Work that is fused into its neighbours has a small share, in which any change looks large.
    is_library_call = proposal.replacement.kernel is not None and proposal.root.op in library.OPS
    noise = 0.0 if is_library_call else MIN_GAIN * max(0.0, comparison.surroundings - by_parts)
    wins = saving > noise and before > MIN_SPEEDUP * after + _UNNOTICED_SECONDS / rewriter.runs
    forced = proposal.replacement.required or rewriter.options.select == "always"
    on_all_cores = functools.partial(threads.seconds_on, rewriter.target.cores)
    rival = on_all_cores(before - by_parts, comparison.serial_before)
    idles_cores = wins and on_all_cores(after, comparison.serial_after) >= rival
    wins = forced or (wins and not idles_cores and rewriter.target.has_cost_model)
    return _Offer(proposal, Estimate(before, after), saving, wins, idles_cores)


def _measured(offers: list[_Offer], savings: dict[Node, float], rewriter: Rewriter) -> list[_Offer]:
    """The offers of one site with times taken on the device, if they can be."""
    if rewriter.meter is None:
        return offers
    hopeful = [
        o
        for o in offers
        if o.wins or o.estimate.after <= _HOPELESS * (o.estimate.before + _UNNOTICED_SECONDS)
    ]
    ranked = sorted(hopeful, key=_rank)
    variants = list(_variants(ranked))
    proposals = [offer.proposal for offer in (*ranked, *variants)]
    has_better_parts = [any(map(savings.get, proposal.covered)) for proposal in proposals]
    try:
        times = rewriter.meter.time_site(proposals, has_better_parts, rewriter)
    except Exception as error:
        tolerate(error, "timing of a candidate")
        return offers
    timed = {proposal: each for proposal, each in zip(proposals, times, strict=True) if each is not None}
    tuned = [offer for offer in variants if offer.proposal in timed]
    return [_by_times(offer, timed.get(offer.proposal)) for offer in (*offers, *tuned)] if timed else offers


def _variants(ranked: Sequence[_Offer]) -> Iterator[_Offer]:
    """Other settings of the kernel that is expected to be best, which only tuning times."""
    if best := next((offer for offer in ranked if offer.proposal.replacement.kernel is not None), None):
        for replacement in itertools.islice(best.proposal.replacement.variants(), _MAX_VARIANTS):
            yield replace(best, proposal=replace(best.proposal, replacement=replacement))


def _by_times(offer: _Offer, times: Times | None) -> _Offer:
    """An estimate does not compete with times."""
    proposal, is_required = offer.proposal, offer.proposal.replacement.required
    if times is None:
        return replace(offer, wins=is_required)
    wins = is_required or times.parts > MIN_MEASURED_SPEEDUP * times.replaced
    estimate = Estimate(times.original, times.replaced, measured=True)
    return _Offer(proposal, estimate, times.parts - times.replaced, wins)


def _settle(graph: Graph, offers: Sequence[_Offer], rewriter: Rewriter) -> list[Node]:
    """Applies the best of one node's offers and declines the rest. Returns the new nodes."""
    added: list[Node] = []
    winner, answered = None, set()
    for offer in offers:
        proposal = offer.proposal
        estimate = offer.estimate if rewriter.target.has_cost_model or offer.estimate.measured else None
        judged = "measured" if offer.estimate.measured else "estimated"
        is_repeat = (proposal.rule, proposal.root) in answered
        answered.add((proposal.rule, proposal.root))
        if winner is None and offer.wins:
            if (nodes := rewriter.apply(graph, proposal, estimate)) is not None:
                added, winner = nodes, proposal.rule
            continue
        if is_repeat:
            continue
        if winner is not None:
            reason = f"{winner.name} is {judged} to be faster"
        elif estimate is None:
            reason = f"there is no cost model for {rewriter.target.name}"
        elif offer.idles_cores:
            reason, estimate = idle_reason(rewriter.target.cores), None
        elif offer.saving <= 0 and estimate.after < estimate.before:
            reason = f"rewriting its parts separately is {judged} to be faster"
        else:
            reason = f"it is not {judged} to be clearly faster than the original on {rewriter.target.name}"
            reason = "; ".join(filter(None, [reason, proposal.replacement.advice]))
        rewriter.decline(proposal.rule, proposal.root, reason, estimate)
    return added
