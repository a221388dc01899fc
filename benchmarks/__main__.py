"""Times graphopt beside jax.jit on each chosen case, and checks that the two agree.

    python -m benchmarks programs                       # the 28 typical programs
    python -m benchmarks programs --jobs 14 --resume    # 14 at a time, skipping those already saved
    python -m benchmarks 'depthwise7_*' warp --outside  # cases by name or glob
    python -m benchmarks field --family indexing        # one family of a suite

The suites are programs, matrices, recurrences, idioms, regressions, everyday, batches, core, field,
networks, layers, channels, ids and passes. Each case has a process of its own, and is saved as it ends;
`python -m benchmarks.tables` shows the results, and docs/performance.md has the method. Where jax.jit
stalls, a hand rewrite stands in unless the case is named in full. The exit status is 1 if a case fails or
disagrees.
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path

from benchmarks import enzyme_peer, results, runner, tables, torch_peer, workloads
from benchmarks.measure import Settings
from benchmarks.results import Machine, Measurement, Result
from benchmarks.worker import Worker, WorkerError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "patterns", nargs="*", default=["core"], metavar="NAME", help="a suite, family or case; may be a glob"
    )
    add("--family", help="keep only the cases of this family")
    add("--skip", action="append", default=[], metavar="NAME", help="leave these out; may be repeated")
    add("--list", action="store_true", help="list the chosen cases and stop")
    add("--output", type=Path, default=Path("build/benchmarks.jsonl"), help="default: %(default)s")
    add("--resume", action="store_true", help="skip the cases that --output has for this machine and size")
    add("--size", choices=["big", "small"], help="default: big on a GPU, small on a CPU")
    add("--seconds", type=float, help="time to spend timing a case (default: 0.3 on a GPU, 1 on a CPU)")
    add("--timeout", type=float, default=300, help="seconds before a case is given up (default: %(default)s)")
    add(
        "--torch",
        action="store_true",
        help="also time PyTorch on the core and ids cases that it has a form of",
    )
    add("--enzyme", action="store_true", help="also time Enzyme-JAX")
    add("--outside", action="store_true", help="also time jit(vjp(optimize(f))) on the core _train cases")
    add("--candidates", action="store_true", help="also time each legal candidate, forced")
    add("--measure", action="store_true", help='also time select="measure", to judge the cost model')
    add(
        "--jobs",
        type=int,
        default=1,
        help="cases to trace and compile at once. Each is still autotuned and timed alone, but they "
        "lengthen each other's compile times",
    )
    return parser


def summary(result: Result) -> str:
    """One line of progress."""
    parts = [f"{result.case:42}"]
    parts += [f"{name} {1e6 * (result.seconds(name) or 0):9.1f} us" for name in result.contenders]
    if speedup := result.speedup():
        parts.insert(1, "    tie" if result.same_program else f"{speedup:6.2f}x")
    if memory := result.peak_memory_ratio:
        parts.append(f"peak memory {memory:.2f}x")
    if seconds := result.compile_seconds:
        parts.append("compile {:.1f} -> {:.1f} s".format(*seconds))
    if result.rules:
        parts.append(",".join(result.rules))
    if result.problem:
        parts.append(f"FAILED: {result.problem[:500]}")
    return "  ".join(parts)


def add_torch_time(result: Result, worker: Worker, settings: Settings) -> None:
    try:
        for label in torch_peer.LABELS:
            if seconds := worker.call(
                torch_peer.seconds, result.case, settings, result.machine.platform, label
            ):
                result.contenders[label] = Measurement(seconds)
    except WorkerError as error:
        print(f"{result.case}: PyTorch failed: {error}", file=sys.stderr)


def add_enzyme_time(result: Result, worker: Worker, settings: Settings) -> None:
    try:
        result.contenders["enzyme"] = worker.call(enzyme_peer.measured, result.case, settings)
    except WorkerError as error:
        result.contenders["enzyme"] = Measurement()
        print(f"{result.case}: Enzyme-JAX failed: {error}", file=sys.stderr)


def saved(names: list[str], path: Path, machine: Machine, big: bool) -> list[Result]:
    """The results in `path` that need not be measured again. A case that failed gets another try."""
    earlier = results.load([path]) if path.exists() else []
    return [r for r in earlier if r.case in names and (r.machine, r.big) == (machine, big) and not r.failure]


def run(names: list[str], options: argparse.Namespace) -> list[Result]:
    """Runs, saves and prints the cases."""
    started, machine = time.monotonic(), runner.this_machine()
    on_gpu = machine.platform == "gpu"
    big = options.size == "big" if options.size else on_gpu
    seconds = options.seconds or (0.3 if on_gpu else 1.0)
    named = frozenset(options.patterns)
    settings = Settings(big, options.outside, seconds, options.candidates, options.measure, named)
    print(f"{machine.hardware}, JAX {machine.jax_version}; saving to {options.output}", flush=True)

    def progress(stage: str) -> None:
        if options.jobs > 1:
            print(f"{stage} (at {time.monotonic() - started:.0f} s)", file=sys.stderr, flush=True)

    finished = saved(names, options.output, machine, big) if options.resume else []
    left = [name for name in names if name not in {result.case for result in finished}]
    torch_worker = Worker(options.timeout, {"JAX_PLATFORMS": "cpu"}) if options.torch else None
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    enzyme_worker = Worker(options.timeout, sharing) if options.enzyme else None
    for result in runner.Runner(machine, settings, options.jobs, options.timeout, progress).run(left):
        if torch_worker and result.suite in ("core", "ids"):
            add_torch_time(result, torch_worker, settings)
        if enzyme_worker:
            add_enzyme_time(result, enzyme_worker, settings)
        results.append(options.output, result)
        print(summary(result), flush=True)
        finished.append(result)
    return finished


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    try:
        names = workloads.choose(options.patterns, options.family, options.skip)
    except LookupError as error:
        parser.error(str(error))
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.torch and not importlib.util.find_spec("torch"):
        parser.error("--torch needs PyTorch, which is not installed")
    if options.enzyme and not importlib.util.find_spec("enzyme_ad"):
        parser.error("--enzyme needs Enzyme-JAX: pip install enzyme-ad")
    if (options.torch or options.enzyme) and options.jobs > 1:
        parser.error("--torch and --enzyme are timed as each case ends, so they need --jobs 1")
    if options.list:
        for name in names:
            print(f"{workloads.SUITE_OF[name]:11} {workloads.CASES[name].family:12} {name}")
        return 0
    try:
        finished = run(names, options)
    except (OSError, ValueError, WorkerError) as error:
        parser.error(str(error))
    print(f"\n{tables.render(finished, summary=True)}\n{tables.prediction_quality(finished)}")
    return int(any(result.problem for result in finished))


if __name__ == "__main__":
    sys.exit(main())
