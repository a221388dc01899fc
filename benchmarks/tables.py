"""Shows saved benchmark results as Markdown tables, ties and losses included.

    python -m benchmarks.tables build/benchmarks.jsonl
    python -m benchmarks.tables gpu.jsonl cpu.jsonl --into docs/performance.md

With --into, each pair of markers in the page is filled with the results that it names:

    <!-- benchmarks: core gpu convolution -->
    <!-- /benchmarks -->

The words are any of: a suite, a platform (cpu or gpu), a family, `summary` for the totals alone, `model`
for how often the cost model's choices agree with measurement, and `predictions` for how near its times are.
"""

import argparse
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.floor import floor_seconds
from benchmarks.results import Result, load
from benchmarks.workloads import CASES

NOISE = 0.05  # a speed-up within this of 1 is neither a win nor a loss
MARKED = re.compile(r"(<!-- benchmarks: ([\w ]+?) -->).*?(<!-- /benchmarks -->)", re.DOTALL)


def _number(value: float) -> str:
    """About three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{_number(seconds * 1e6)} µs" if seconds < 1e-3 else f"{_number(seconds * 1e3)} ms"


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{_number(ratio)}x"


def _speedup(result: Result) -> float:
    return 1.0 if result.same_program else result.speedup() or 1.0


def _stalls(result: Result) -> bool:
    return "by_hand" in result.contenders and "jit" not in result.contenders


def _outcome(result: Result) -> str:
    if result.problem:
        return "**failed**" if result.failure else "**disagrees**"
    if result.same_program:
        return "tie"
    if _stalls(result):
        return f"{_ratio(result.speedup(over='by_hand'))} of by hand"
    return _ratio(_speedup(result)) + (" (loss)" if _speedup(result) < 1 - NOISE else "")


def _above_floor(result: Result) -> str:
    floor, ours = floor_seconds(result), result.seconds("graphopt")
    return _ratio(ours / floor) if floor and ours else ""


def _enzyme(result: Result) -> str:
    if (measured := result.contenders.get("enzyme")) is None:
        return ""
    if measured.agreement is None:
        return "failed"
    return "disagrees" if measured.agreement.verdict == "differs" else _ratio(result.speedup("enzyme"))


def _both(values: tuple[float, float] | None, unit: float = 1) -> str:
    return " → ".join(f"{value / unit:,.1f}" for value in values or ())


COLUMNS: dict[str, Callable[[Result], str]] = {
    "jax.jit": lambda result: "stalls" if _stalls(result) else _duration(result.seconds("jit")),
    "graphopt": lambda result: _duration(result.seconds("graphopt")),
    "speed-up": _outcome,
    "vjp outside": lambda result: _ratio(result.speedup("graphopt_outside", over="jit_outside")),
    "by hand": lambda result: _ratio(result.speedup("by_hand")),
    "PyTorch": lambda result: _duration(result.seconds("torch")),
    "torch.compile": lambda result: _duration(result.seconds("torch_compiled")),
    "Enzyme-JAX": _enzyme,
    "over floor": _above_floor,
    "compile, s": lambda result: _both(result.compile_seconds),
    "temporary, MB": lambda result: _both(result.temporary_bytes, unit=1e6),
    "peak memory": lambda result: _ratio(result.peak_memory_ratio),
}


def table(results: Sequence[Result]) -> str:
    """One row for each result, without the columns that no row fills."""
    columns = {title: cell for title, cell in COLUMNS.items() if any(map(cell, results))}
    rows = [["case", *columns, "rules"], ["---", *["---:"] * len(columns), "---"]]
    for result in results:
        rules = ", ".join(f"`{rule}`" for rule in result.rules)
        rows.append([f"`{result.case}`", *(cell(result) for cell in columns.values()), rules])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def totals(results: Sequence[Result]) -> str:
    """Names the machine, counts the wins, ties and losses, and gives the mean and the worst cases."""
    sound = [result for result in results if not result.problem]
    compared = [result for result in sound if not _stalls(result)]
    speedups = [_speedup(result) for result in compared]
    wins, losses = sum(s > 1 + NOISE for s in speedups), sum(s < 1 - NOISE for s in speedups)
    counts = [f"{wins} faster", f"{len(speedups) - wins - losses} within {NOISE:.0%}", f"{losses} slower"]
    if stalled := len(sound) - len(speedups):
        counts.append(f"{stalled} where `jax.jit` stalls")
    if failed := len(results) - len(sound):
        counts.append(f"{failed} failed")
    versions = " and ".join(sorted({result.machine.jax_version for result in results}))
    size = "big" if results[0].big else "small"
    text = f"{results[0].machine.hardware}, JAX {versions}, {size} sizes: {', '.join(counts)}."
    if speedups:
        mean, median = _ratio(statistics.geometric_mean(speedups)), _ratio(statistics.median(speedups))
        worst = min(compared, key=_speedup)
        text += f" Geometric mean {mean}, median {median}, best {_ratio(max(speedups))}"
        text += f", worst {_ratio(_speedup(worst))} (`{worst.case}`)."
    if memory := {r.case: ratio for r in compared if (ratio := r.peak_memory_ratio)}:
        largest = max(memory, key=memory.__getitem__)
        text += f" Peak memory is at most {_ratio(memory[largest])} (`{largest}`)."
    if compiles := {r.case: seconds for r in compared if (seconds := r.compile_seconds)}:
        slowest = max(compiles, key=lambda name: compiles[name][1] - compiles[name][0])
        text += f" Compiling grows most on `{slowest}`: {_both(compiles[slowest])} s."
    return text


def model_agreement(results: Sequence[Result]) -> str:
    """How often the cost model's program is the one that measuring gives, or within `NOISE` of its time."""
    judged = {r.case: (r, gain) for r in results if (gain := r.speedup("graphopt_measured", over="graphopt"))}
    misses = {name: gain for name, (r, gain) in judged.items() if gain > 1 + NOISE and not r.same_as_measured}
    if not judged:
        return "No case was run with `--measure`."
    agreeing = len(judged) - len(misses)
    text = f"{results[0].machine.hardware}: the cost model agrees on {agreeing} of {len(judged)} cases"
    listed = ", ".join(f"`{name}` ({_ratio(gain)})" for name, gain in misses.items())
    return f"{text}, or {agreeing / len(judged):.0%}." + f" Measuring wins on {listed}." * bool(misses)


def prediction_quality(results: Sequence[Result]) -> str:
    """How often the cost model's time for `jax.jit`'s program is within a factor of two of the measured."""
    ratios = {
        r.case: r.predicted_seconds / taken
        for r in results
        if r.predicted_seconds and (taken := r.seconds("jit"))
    }
    if not ratios:
        return "No case has both a predicted and a measured time."
    misses = {name: ratio for name, ratio in sorted(ratios.items()) if not 0.5 <= ratio <= 2}
    near = len(ratios) - len(misses)
    text = f"{results[0].machine.hardware}: the predicted time is within 2x of the measured on {near} of"
    listed = ", ".join(f"`{name}` ({_ratio(ratio)})" for name, ratio in misses.items())
    return f"{text} {len(ratios)} cases, or {near / len(ratios):.0%}." + f" It is off on {listed}." * bool(
        misses
    )


def render(results: Sequence[Result], summary: bool = False) -> str:
    """Totals and a table for each suite on each machine, in the order that the suites list their cases."""
    position = {name: index for index, name in enumerate(CASES)}
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: position.get(result.case, len(position))):
        groups[result.suite, result.machine.hardware, result.big].append(result)
    return "\n\n".join(
        totals(group) if summary else f"{totals(group)}\n\n{table(group)}" for group in groups.values()
    )


VIEWS: dict[str, Callable[[Sequence[Result]], str]] = {
    "summary": lambda results: render(results, summary=True),
    "model": model_agreement,
    "predictions": prediction_quality,
}


def splice(page: str, results: Sequence[Result]) -> tuple[str, list[str]]:
    """The page with its tables rewritten, and the markers left as they were for want of results."""
    unfilled = []

    def fill(marked: re.Match[str]) -> str:
        opening, words, closing = marked[1], set(marked[2].split()), marked[3]
        chosen = [r for r in results if words <= {r.suite, r.machine.platform, r.family, *VIEWS}]
        if "model" in words and not any(r.seconds("graphopt_measured") for r in chosen):
            chosen = []
        if not chosen:
            unfilled.append(opening)
            return marked[0]
        view = next((VIEWS[word] for word in VIEWS if word in words), render)
        return f"{opening}\n\n{view(chosen)}\n\n{closing}"

    filled, markers = MARKED.subn(fill, page)
    if not markers or markers != page.count("<!-- benchmarks:"):
        raise ValueError("the page needs pairs of <!-- benchmarks: WORDS --> and <!-- /benchmarks -->")
    return filled, unfilled


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.tables", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path, help="files written by python -m benchmarks")
    parser.add_argument("--into", type=Path, metavar="PAGE", help="rewrite the marked tables of this page")
    options = parser.parse_args()
    try:
        results = load(options.results)
        if not options.into:
            print(render(results))
            return
        page, unfilled = splice(options.into.read_text(encoding="utf-8"), results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    options.into.write_text(page, encoding="utf-8")
    for marker in unfilled:
        print(f"No results for {marker}; left as it was.")


if __name__ == "__main__":
    main()
