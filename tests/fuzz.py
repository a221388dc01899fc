"""Long runs of random programs against jax.jit: python -m tests.fuzz --programs 20000 --seed 0

Each program has a seed of its own, counted up from --seed, which gives the same program as long as the
steps in tests/program_steps/ are the same. Every tenth is compiled and run both ways. The rest are
evaluated by XLA's constant folder where it can, which is several times cheaper, and are compiled only if
the results differ. On a GPU all are compiled, and the Pallas kernels are among the candidates forced.
"""

import argparse
import functools
import gc
import os
import random
import sys
import time
import traceback
from collections import Counter
from dataclasses import replace

import jax
from hypothesis import given, settings

from graphopt import rewrites
from tests.program_steps.common import STEPS
from tests.programs import MAX_STEPS, cases
from tests.verdicts import AGREES, INVALID, UNCHANGED, WRONG, judge

RAISES = "RAISES"
COMPILE_EVERY = 10
_FORGET_EVERY = 2000
_MAX_REJECTIONS = 1000


@functools.cache
def _drawer(max_steps, kinds):
    drawn = []

    @settings(database=None, deadline=None)
    @given(cases(max_steps, kinds))
    def keep(case):
        drawn.append(case)

    return keep.hypothesis.fuzz_one_input, drawn


def case_for(seed, max_steps=MAX_STEPS, kinds=STEPS):
    """Drawn from random bytes, since Hypothesis's own search repeats parts of earlier examples."""
    feed, drawn = _drawer(max_steps, tuple(kinds))
    stream = random.Random(seed)
    for _ in range(_MAX_REJECTIONS):  # Hypothesis rejects some bytes
        feed(stream.randbytes(8192))
        if drawn:
            return drawn.pop()
    raise RuntimeError(f"Hypothesis drew no program in {_MAX_REJECTIONS} tries. Try a newer release of it.")


def outcome(case, *, folded=False):
    """The verdict, the rules applied, and the traceback if there was an error."""
    try:
        return *judge(case, folded=folded), ""
    except Exception:
        return RAISES, set(), traceback.format_exc(limit=-4)


def reduced(seed, kinds, verdict):
    """The case of `seed`, with as few steps, transformations and rules as still fail in the same way."""

    def fails(case):
        return outcome(case)[0] == verdict

    shorter = (case_for(seed, count, kinds) for count in range(1, MAX_STEPS))
    case = next(filter(fails, shorter), None) or case_for(seed, kinds=kinds)
    if fails(plainer := replace(case, layers=("optimize",))):
        case = plainer
    for rule in sorted(outcome(case)[1]):
        options = replace(case.options, disable=case.options.disable | {rule})
        if fails(without := replace(case, options=options)):
            case = without
    return case


def describe_failure(seed, kinds, verdict, *, verbose):
    case = reduced(seed, kinds, verdict)
    _, rules, error = outcome(case)
    only = "" if kinds is STEPS else f" --steps {' '.join(kind.__name__ for kind in kinds)}"
    print(f"\n{verdict}: python -m tests.fuzz --programs 1 --seed {seed}{only}\n  {case}")
    print(f"  rules: {', '.join(sorted(rules))}" if rules else error, flush=True)
    if verbose:
        print(case.program, *case.args, sep="\n")
        if verdict == WRONG:
            for name, optimized in ("jax.jit", False), ("graphopt", True):
                with jax.enable_x64(case.has_x64):
                    print(
                        f"{name}:", *jax.tree.leaves(jax.jit(case.function(optimized))(*case.args)), sep="\n"
                    )


def run(seeds, seconds, kinds=STEPS):
    verdicts, reached, compiled, deadline = Counter(), Counter(), 0, time.monotonic() + seconds
    for seed in seeds:
        folded = len(seeds) > 1 and seed % COMPILE_EVERY > 0 and jax.default_backend() == "cpu"
        verdict, rules, _ = outcome(case_for(seed, kinds=kinds), folded=folded)
        verdicts[verdict] += 1
        reached.update(rules)
        compiled += not folded
        if verdict in (WRONG, RAISES):
            describe_failure(seed, kinds, verdict, verbose=len(seeds) == 1)
        elif verdict not in (AGREES, INVALID, UNCHANGED):
            print(f"seed {seed}: {verdict}", flush=True)
        if verdicts.total() % _FORGET_EVERY == 0:
            jax.clear_caches()
        if time.monotonic() > deadline:
            break
    print(f"\n{verdicts.total()} programs, seeds {seeds[0]} to {seed}, {compiled} of them compiled outright,")
    print(f"in {time.process_time():.0f} s of CPU: {_listed(verdicts)}")
    names = {rule.name for rule in rewrites.catalog().rules}
    print(f"Reached {len(reached)} of {len(names)} rules: {_listed(reached)}")
    print(f"Not reached: {', '.join(sorted(names - set(reached))) or 'none'}")
    return verdicts[WRONG] + verdicts[RAISES]


def _listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--programs", type=int, default=1000, help="how many; 1 shows a failure in full")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after this long")
    named = {kind.__name__: kind for kind in STEPS}
    parser.add_argument("--steps", nargs="+", choices=named, help="build programs from these steps only")
    options = parser.parse_args()
    if options.programs < 1 or options.seed < 0:
        parser.error("--programs must be at least 1, and --seed at least 0")

    folding = "--xla_backend_extra_options=xla_cpu_fold_all_constants"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {folding}"
    jax.config.update("jax_disable_most_optimizations", True)  # LLVM's passes, not XLA's
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if jax.default_backend() != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")  # TF32 would hide small errors
    gc.set_threshold(100_000)
    kinds = [named[name] for name in options.steps] if options.steps else STEPS
    return min(run(range(options.seed, options.seed + options.programs), 60 * options.minutes, kinds), 1)


if __name__ == "__main__":
    sys.exit(main())
