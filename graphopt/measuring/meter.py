"""`select="measure"`: times candidates, and then the whole function, on the device being compiled for."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.extend.core as jex
from jax import lax

from graphopt import compat
from graphopt.compat import Jaxpr
from graphopt.engine.options import Options
from graphopt.engine.own_work import leaving_as_written
from graphopt.engine.rewriter import Proposal, Rewriter, Times
from graphopt.engine.target import Target
from graphopt.ir import printing
from graphopt.ir.emit import call
from graphopt.ir.facts import Facts
from graphopt.ir.graph import Value
from graphopt.ir.subgraph import Subgraph
from graphopt.measuring import actual, cache, excerpt, machine, timing
from graphopt.measuring.inputs import arrays_for
from graphopt.report.record import Estimate

DEFAULT_BUDGET_SECONDS = 60.0
_SECONDS_PER_SITE = 0.1
_SECONDS_PER_FUNCTION = 0.5
_LOOP_STEPS = 4

# Two threads that timed at once would slow each other.
_device_lock = threading.Lock()

Optimizer = Callable[[Jaxpr, Options, Target, "Meter"], Jaxpr]


def budget_seconds() -> float:
    given = os.environ.get("GRAPHOPT_MEASURE_SECONDS") or DEFAULT_BUDGET_SECONDS
    try:
        if float(given) >= 0:
            return float(given)
    except ValueError:
        pass
    raise ValueError(f"GRAPHOPT_MEASURE_SECONDS must be a number of seconds, not {given!r}.")


@dataclass
class _Program:
    jaxpr: Jaxpr
    # Its real inputs, if they are known.
    arrays: Sequence[Any] | None
    # Once it is compiled.
    stopwatch: timing.Stopwatch | None = None


class Meter:
    """The measurements for one region. Once its budget is spent it answers from the cache alone.

    Given the region's real `arrays` it tunes: it times every variant of a rule, and replaces stored times.
    """

    def __init__(self, optimize: Optimizer, arrays: Sequence[Any] | None = None) -> None:
        self._optimize, self._arrays, self._is_tuning = optimize, arrays, arrays is not None
        # Most candidates lose, so the sites inside one are timed only once it has won and is in the graph.
        self._is_inside_candidate = False
        self._tuned: set[str] = set()
        self._budget, self._start = budget_seconds(), time.monotonic()
        self._cache = cache.current()
        self._cache.refresh()

    def time_site(
        self, proposals: Sequence[Proposal], has_better_parts: Sequence[bool], rewriter: Rewriter
    ) -> list[Times | None]:
        """Times for all the rules that compete at one site, or for none.

        A rule's proposals come best first, and the later ones have times only if they have been tuned.
        """
        untimed: list[Times | None] = [None] * len(proposals)
        if rewriter.target.device is None or not all(proposal.covered for proposal in proposals):
            return untimed
        rivals, seen, found = [proposal.rule.name for proposal in proposals], set(), []
        originals: dict[str, _Program] = {}
        for proposal, better_parts in zip(proposals, has_better_parts, strict=True):
            is_variant = (proposal.rule, proposal.root) in seen
            seen.add((proposal.rule, proposal.root))
            found.append(
                self._time_proposal(proposal, rivals * better_parts, is_variant, rewriter, originals)
            )
            # A rule that is newer than the pinned times must not upset what they decide.
            if found[-1] is None and not (is_variant or cache.is_pinned()):
                return untimed
        return found

    def time_function(
        self, original: Jaxpr, rewritten: Jaxpr, options: Options, target: Target
    ) -> Estimate | None:
        """The last word is worth having, so it is taken even when the budget is spent."""
        if target.device is None or not excerpt.can_be_timed(original):
            return None
        # One function has its arguments in one order under `optimize`, and in another under `install`.
        for is_tuned in True, False:
            title = "the whole function, tuned" if is_tuned else "the whole function"
            fingerprint = functools.partial(excerpt.fingerprint, in_any_order=is_tuned)
            key, name = (
                _key(title, original, options, target, is_tuned),
                f"rewritten {fingerprint(rewritten)}",
            )
            makers = {
                "original": lambda: _Program(original, self._arrays),
                name: lambda: _Program(rewritten, self._arrays),
            }
            may_time = self._is_tuning if is_tuned else not excerpt.needs_real_inputs(original)
            if seconds := self._seconds(key, title, makers, target, may_time, _SECONDS_PER_FUNCTION):
                return Estimate(seconds["original"], seconds[name], measured=True)
        return None

    def _time_proposal(
        self,
        proposal: Proposal,
        rivals: Sequence[str],
        is_variant: bool,
        rewriter: Rewriter,
        originals: dict[str, _Program],
    ) -> Times | None:
        """There are `rivals` if its parts could be rewritten one by one, which is then timed too.

        The proposals of one site share their `originals`, so that each is compiled once.
        """
        target, options, facts = rewriter.target, rewriter.options, rewriter.facts
        subgraph = Subgraph.of(proposal.covered, [value for value in proposal.replaced if value.is_used])
        original = excerpt.excerpt(subgraph.inputs, subgraph, facts)
        if not excerpt.can_be_timed(original):
            return None
        needs_real, root = excerpt.needs_real_inputs(original), rewriter.journal.history.graph

        def real(values: Sequence[Value]) -> Sequence[Any] | None:
            if self._arrays is None or root is None:
                return None
            varying = excerpt.varying(values, facts)
            return actual.arrays_at(root, self._arrays, varying, only_if_reached=needs_real)

        def optimized(program: _Program, *without: str) -> _Program:
            inner = replace(options, disable=options.disable | set(without), gate=None, rules=())
            self._is_inside_candidate = True
            try:
                return _Program(self._optimize(program.jaxpr, inner, target, self), program.arrays)
            finally:
                self._is_inside_candidate = False

        def as_written() -> _Program:
            if key not in originals:
                originals[key] = _Program(original, real(subgraph.inputs))
            return originals[key]

        title = printing.summarize(proposal.covered, proposal.replacement.operands, proposal.replaced)
        key = _key(title, original, options, target)
        replaced = functools.cache(lambda: _replaced(proposal, facts))
        rule = proposal.rule.name
        if number := proposal.replacement.variant:  # named without being traced
            name = f"{rule} variant {number}"
        else:
            name = f"{rule} {excerpt.fingerprint(replaced())}" if is_variant else rule
        makers: dict[str, Callable[[], _Program]] = {
            "original": as_written,
            name: lambda: optimized(_Program(replaced(), real(proposal.replacement.operands)), rule),
        }
        if rivals:
            makers["parts"] = lambda: optimized(as_written(), *rivals)
        may_time = time.monotonic() - self._start < self._budget and not self._is_inside_candidate
        may_time = may_time and (self._is_tuning or not is_variant)
        may_time = may_time and not (needs_real and as_written().arrays is None)
        formerly = {rule: proposal.rule.formerly}
        seconds = self._seconds(key, title, makers, target, may_time, _SECONDS_PER_SITE, formerly)
        if seconds is None:
            return None
        parts = seconds["parts" if rivals else "original"]
        return Times(seconds["original"], min(parts, seconds["original"]), seconds[name])

    def _seconds(
        self,
        key: str,
        title: str,
        makers: Mapping[str, Callable[[], _Program]],
        target: Target,
        may_time: bool,
        seconds_each: float,
        formerly: Mapping[str, Sequence[str]] | None = None,
    ) -> Mapping[str, float] | None:
        # The first release called every processor "cpu". Its times hold wherever there are no others.
        key, generic = (
            f"{name} | {key}" for name in (machine.device_name(target.device), target.device.device_kind)
        )
        known = {**self._cache.get(generic), **self._cache.get(key)}
        for name, former_names in (formerly or {}).items():
            if stored := [known[each] for each in former_names if each in known]:
                known.setdefault(name, min(stored))
        if self._is_tuning and (may_time or key in self._tuned):
            known = dict(self._cache.get(key)) if key in self._tuned else {}
            self._tuned.add(key)
        if not (missing := [name for name in makers if name not in known]):
            return known
        if cache.is_pinned() or not may_time:
            return None
        programs = {name: makers[name]() for name in ("original", *missing)}
        _show_progress(f"timing {title} [{time.monotonic() - self._start:.0f} s of {self._budget:g}]")
        seconds = _time(programs, target, seconds_each)
        _show_progress(None)
        # Each is timed beside the original, which makes up for a machine that has since got busier.
        drift = known.get("original", seconds["original"]) / seconds["original"]
        scaled = {name: taken * drift for name, taken in seconds.items()}
        return self._cache.add(key, scaled | known, overwrite=self._is_tuning)


def _replaced(proposal: Proposal, facts: Facts) -> Jaxpr:
    fragment = proposal.fragment

    def compute(*arrays: Any) -> list[Any]:
        pairs = zip(call(fragment, *arrays), proposal.replaced, strict=True)
        return [new for new, old in pairs if old.is_used]

    return excerpt.excerpt(proposal.replacement.operands, compute, facts)


def _key(title: str, original: Jaxpr, options: Options, target: Target, in_any_order: bool = False) -> str:
    notes = (
        [options.numerics] + ["deterministic"] * options.deterministic + ["in a loop"] * target.inside_loop
    )
    operations = title.partition(" (")[0]
    types = ", ".join(
        aval.str_short(short_dtypes=True) for aval in original.in_avals[: 0 if in_any_order else 4]
    )
    return (
        f"JAX {jax.__version__} | {operations}({types}) | "
        f"{', '.join(notes)} | {excerpt.fingerprint(original, in_any_order=in_any_order)}"
    )


def _time(programs: Mapping[str, _Program], target: Target, budget: float) -> dict[str, float]:
    uses_x64 = jax.config.jax_enable_x64
    steps = _LOOP_STEPS if target.inside_loop and target.is_cpu else 1

    def run() -> dict[str, float]:
        with _device_lock, leaving_as_written(), jax.enable_x64(uses_x64), jax.default_device(target.device):
            stopwatches = {}
            for name, program in programs.items():
                if program.stopwatch is None:
                    arrays = tuple(arrays_for(program.jaxpr, program.arrays))
                    jitted = compat.jit(functools.partial(_repeated, program.jaxpr, steps))
                    program.stopwatch = timing.stopwatch(jitted.lower(*arrays).compile(), arrays)
                stopwatches[name] = program.stopwatch
            return {name: taken / steps for name, taken in timing.median_seconds(stopwatches, budget).items()}

    # Lowering may be going on inside another trace, which a new thread knows nothing of.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _repeated(jaxpr: Jaxpr, steps: int, *arrays: Any) -> Any:
    """XLA's CPU back end compiles an operation in a loop otherwise than the same one outside."""
    once = jex.jaxpr_as_fun(jaxpr)
    if steps == 1:
        return once(*arrays)

    def step(_: Any, carry: Any) -> Any:
        operands, _ = lax.optimization_barrier(carry)
        return operands, once(*operands)

    blank = [lax.full(aval.shape, 0, aval.dtype) for aval in jaxpr.out_avals]
    return lax.fori_loop(0, steps, step, (arrays, blank))[1]


def _show_progress(text: str | None) -> None:
    """On a terminal, one line that is rewritten and then cleared; in a log, a line for each step."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # there may be no stream, or a closed one
        if sys.stderr.isatty():
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            sys.stderr.write(f"\r\x1b[K{f'graphopt: {text}'[: width - 1] if text else ''}")
        elif text:
            sys.stderr.write(f"graphopt: {text}\n")
        sys.stderr.flush()
