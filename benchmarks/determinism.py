"""Counts the runs of each scatter that differ from its first, and times the ways to make that count 0.

    python -m benchmarks.determinism                   # the Zipf cases of the ids suite, 100 runs each
    python -m benchmarks.determinism warp_train --runs 20

The contenders are jax.jit, jax.jit with xla_gpu_deterministic_ops, and graphopt with deterministic=True.
Only a GPU has races to show. The exit status is 1 if graphopt's results vary, or disagree with jax.jit's.
"""

import argparse
import functools
import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import graphopt
from benchmarks import agreement, workloads
from benchmarks.inputs import on_device, shapes_of
from graphopt.measuring import timing

# Some of jax.jit's scatters take half a second, so its runs end after this long.
PATIENCE_SECONDS = 1.0


class Repeats(NamedTuple):
    runs: int
    differing: int
    seconds: float


class Prepared(NamedTuple):
    compiled: dict[str, jax.stages.Compiled]
    args: tuple[Any, ...]
    agrees: bool


@jax.jit
def _same_bits(first: Any, second: Any) -> Array:
    def bits(leaf: Array) -> Array:
        return lax.bitcast_convert_type(leaf, f"uint{8 * leaf.dtype.itemsize}")

    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return jnp.array([jnp.array_equal(bits(a), bits(b)) for a, b in pairs]).all()


def prepare(name: str) -> Prepared:
    case, platform = workloads.CASES[name], jax.default_backend()
    program = case.build(platform == "gpu")
    contenders = {
        "jit": jax.jit(program.fn),
        "flag": jax.jit(program.fn, compiler_options={"xla_gpu_deterministic_ops": True}),
        "graphopt": graphopt.optimize(program.fn, deterministic=True),
    }
    if platform in case.stalls_on:
        del contenders["jit"]
    compiled = {label: each.lower(*shapes_of(program.args)).compile() for label, each in contenders.items()}
    args = on_device(program.args)
    precise = functools.partial(agreement.run_precisely, program.fn, args)
    found = agreement.compare(compiled["graphopt"](*args), compiled["flag"](*args), precise)
    return Prepared(compiled, args, found.verdict != "differs")


def repeat(prepared: Prepared, label: str, runs: int) -> Repeats:
    compiled, args = prepared.compiled[label], prepared.args
    first, same = compiled(*args), []
    deadline = time.perf_counter() + PATIENCE_SECONDS
    while len(same) < runs and (label == "graphopt" or not same or time.perf_counter() < deadline):
        same.append(bool(_same_bits(first, compiled(*args))))
    seconds = timing.median_seconds({label: timing.stopwatch(compiled, args)}, 0.05)[label]
    return Repeats(len(same), same.count(False), seconds)


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.determinism",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("patterns", nargs="*", metavar="NAME", help="a suite or case; may be a glob")
    parser.add_argument("--runs", type=int, default=100, help="default: %(default)s")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    try:
        names = workloads.choose(options.patterns or ["*_zipf"])
    except LookupError as error:
        parser.error(str(error))

    all_well = True
    for name in names:
        prepared = prepare(name)
        found = {label: repeat(prepared, label, options.runs) for label in prepared.compiled}
        for label, (runs, differing, seconds) in found.items():
            print(
                f"{name:24} {label:9} {differing:4} of {runs:4} differ {1e6 * seconds:12.1f} us", flush=True
            )
        if not prepared.agrees:
            print(f"{name:24} graphopt DISAGREES with jax.jit")
        all_well &= prepared.agrees and not found["graphopt"].differing
    return 0 if all_well else 1


if __name__ == "__main__":
    sys.exit(main())
