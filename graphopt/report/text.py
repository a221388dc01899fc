"""A report as lines of text."""

from collections.abc import Collection, Iterator, Sequence

from graphopt.ir.printing import format_graph
from graphopt.report.folding import Fold, Folded, Gain, Refusal, Rewrite, by_line, fold, grouped, speed
from graphopt.report.lines import Line, Span, counted, duration, shortened, size, table
from graphopt.report.record import Estimate, Findings, Remainder

# A report longer than this shows each rule's best rewrite in full, and the rest more and more briefly.
_MOST_LINES = 70
_IN_FULL, _REWRITES, _REFUSALS, _SUMMED_RULES = 4, 10, 5, 5
_LONGEST_CODE = 100
_LABEL = len("ruled out  ")

UNCHANGED = "Nothing was rewritten: XLA gets the program that jax.jit would give it."
WORKAROUNDS = "Added to avoid faults in XLA"
SLOWEST = "Slowest of what is left"
SLOWEST_BASIS = "estimated"


def render(report: Findings, *, full: bool = False, ir: bool = False) -> list[Line]:
    folded = fold(report)
    weighty = [each for each in folded.refusals if full or not each.is_negligible]
    body = list(_by_line([*folded.rewrites, *folded.refusals], [*folded.rewrites, *weighty]))
    if len(body) > _MOST_LINES and not full:
        body = list(_abridged(folded))
    lines = [Line((f"{report.function} on {report.target}", "title"), f": {tally(report)}", hang=2)]
    if not report.applied:
        lines.append(Line(UNCHANGED))
    if whole := headline(report):
        lines.append(Line(whole, hang=2))
    lines += body
    if avoided := workarounds(report):
        cells: list[list[Span]] = [[(at, "source"), (name, "rule"), (why, "")] for at, name, why in avoided]
        lines += [Line(), Line((WORKAROUNDS, "title")), *table(cells)]
    if folded.slowest:
        rows: list[list[Span]] = [
            [
                (each.source, "source"),
                (operations(each), ""),
                (duration(each.seconds), ""),
                (shortened(each.code, _LONGEST_CODE), "quiet"),
            ]
            for each in folded.slowest
        ]
        lines += [Line(), Line((SLOWEST, "title"), (f" ({SLOWEST_BASIS})", "quiet")), *table(rows)]
    if folded.routine:
        lines += [Line(), Line((routine(folded), "quiet"))]
        for same in grouped(folded.routine if full else [], lambda entry: (entry.source, entry.rule)):
            lines.append(Line("  ", (same[0].source, "source"), "  ", *_name(Fold(same))))
    return lines + list(_graphs(report) if ir else [])


def tally(report: Findings) -> str:
    applied, declined = (
        sum(not each.incidental for each in side) for side in (report.applied, report.declined)
    )
    return f"{applied:,} applied, {declined:,} declined"


def headline(report: Findings) -> str | None:
    if (whole := report.whole) is None:
        return None
    gain = Estimate(whole.seconds_before, whole.seconds_after)
    if whole.measured_before is not None and whole.measured_after is not None:
        gain = Estimate(whole.measured_before, whole.measured_after, measured=True)
    seconds, memory = duration(gain.before), size(whole.peak_bytes_before)
    if report.applied:
        seconds += f" -> {duration(gain.after)}, {speed(gain)}"
        memory += f" -> {size(whole.peak_bytes_after)}"
    if gain.measured:
        return f"The whole function (measured): {seconds}; estimated peak memory {memory}"
    return f"The whole function (estimated): {seconds}; peak memory {memory}"


def workarounds(report: Findings) -> list[tuple[str, str, str]]:
    """The line, name and reason of each, with repeats counted."""
    folds = map(Fold, grouped(report.workarounds, lambda entry: (entry.file, entry.line, entry.rule)))
    return [(each.example.source, each.rules + each.notes, each.example.reason) for each in folds]


def operations(remainder: Remainder) -> str:
    return remainder.op + f" x{remainder.count}" * (remainder.count > 1)


def routine(folded: Folded) -> str:
    return f"Not counted: {counted(len(folded.routine), 'routine simplification')} that XLA makes too."


def _abridged(folded: Folded) -> Iterator[Line]:
    rewrites, refusals = folded.rewrites, folded.refusals
    best_of_each_rule = [same[0] for same in grouped(rewrites, lambda rewrite: rewrite.rules)]
    # A rule that claims no gain is named at one line, and counted at the others.
    shown = [each for each in rewrites if each.gain or each in best_of_each_rule][:_REWRITES]
    detailed = [*best_of_each_rule[:_IN_FULL], *(each for each in refusals if not each.is_negligible)]
    yield from _by_line([*shown, *refusals[:_REFUSALS]], detailed)
    yield from _summed("Also applied", [each for each in rewrites if each not in shown])
    yield from _summed("Also declined", refusals[_REFUSALS:])
    yield Line()
    yield Line(("This is abridged. For all of it, use --all, or to_text(full=True) in Python.", "quiet"))


def _by_line(folds: Sequence[Rewrite | Refusal], detailed: Collection[Fold]) -> Iterator[Line]:
    detailed = set(detailed)
    for same_line in by_line(folds):
        first = same_line[0].example
        via = f"  via {first.via}" if first.via else ""
        yield Line()
        yield Line(
            (first.source, "source"), "  ", shortened(first.code, _LONGEST_CODE), (via, "quiet"), hang=4
        )
        for each in same_line:
            if isinstance(each, Refusal):
                yield Line("  ", ("declined ", "warning"), *_name(each), f": {each.verdict}", hang=4)
            else:
                verdict = _gain(each.gain) if each.gain else each.verdict
                yield Line("  ", ("applied ", "good"), *_name(each), ": ", verdict, hang=4)
            for label, fact in each.details() if each in detailed else []:
                yield Line("    ", (label.ljust(_LABEL), "quiet"), fact, hang=4 + _LABEL)


def _name(each: Fold) -> list[Span]:
    return [(each.rules, "rule"), (each.notes, "")]


def _gain(gain: Gain) -> Span:
    return str(gain), "good" if gain.after < gain.before else "warning"


def _summed(title: str, folds: Sequence[Fold]) -> Iterator[Line]:
    """One row for each rule, however many lines it was tried at."""
    by_rule = grouped((entry for each in folds for entry in each.entries), lambda entry: entry.rule)
    if not by_rule:
        return
    rows: list[list[Span]] = []
    for entries in by_rule[:_SUMMED_RULES]:
        first, others = entries[0], len({entry.source for entry in entries}) - 1
        where = first.source + f" and {counted(others, 'more line')}" * bool(others)
        verdict = first.reason if first.after is None else str(Gain.of(entries) or "")
        rows.append([(first.rule, "rule"), (f"x{len(entries)}", ""), (where, "source"), (verdict, "")])
    yield from (Line(), Line((title, "title")), *table(rows))
    if rest := by_rule[_SUMMED_RULES:]:
        yield Line("  and ", ", ".join(f"{entries[0].rule} x{len(entries)}" for entries in rest), hang=2)


def _graphs(report: Findings) -> Iterator[Line]:
    for region in report.regions:
        unchanged = region.after is region.before
        sides = (
            {"unchanged": region.before} if unchanged else {"before": region.before, "after": region.after}
        )
        for side, graph in sides.items():
            yield from (Line(), Line((f"{region.name}, {side}", "title")))
            for row in format_graph(graph).split("\n"):
                code, mark, note = row.partition("  # ")
                yield Line(code, (mark + note, "rule" if "by " in note else "quiet"), hang=8)
