"""One case in two steps: `prepare` compiles and checks it, and `finish` times it on a quiet machine.

Both run in a worker process, which holds the compiled programs in between.
"""

import functools
import os
import platform
import re
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

import graphopt
from benchmarks import agreement, candidates, hlo
from benchmarks.case import Case, Program, training_step
from benchmarks.inputs import on_device, shapes_of
from benchmarks.results import Machine, Measurement, Result
from benchmarks.workloads import CASES, SUITE_OF
from graphopt.agreement import coarsest_step
from graphopt.measuring import timing


@dataclass(frozen=True)
class Settings:
    big: bool
    outside: bool
    budget_seconds: float
    candidates: bool = False
    measure: bool = False
    patient: frozenset[str] = frozenset()
    """The cases on which to wait for `jax.jit` even where it stalls."""


@dataclass(frozen=True)
class _Prepared:
    result: Result
    compiled: dict[str, jax.stages.Compiled]
    args: tuple[Any, ...]


_prepared: dict[str, _Prepared] = {}


def this_machine() -> Machine:
    device = jax.devices()[0]
    hardware = _processor() if device.platform == "cpu" else device.device_kind
    return Machine(device.platform, hardware, jax.__version__)


def blank_result(name: str, settings: Settings, machine: Machine) -> Result:
    return Result(name, SUITE_OF[name], CASES[name].family, settings.big, machine)


def prepare(name: str, settings: Settings) -> None:
    """Compiles every contender, and compares its result with `jax.jit`'s or else the hand rewrite's."""
    case, result = CASES[name], blank_result(name, settings, this_machine())
    program = case.build(settings.big)
    shapes = shapes_of(program.args)
    # The contenders share JAX's tracing caches: fill them first, or whoever comes first would pay for all.
    out_shapes = jax.eval_shape(program.fn, *shapes)
    contenders = _contenders(case, program, settings.outside and result.suite == "core")
    if result.machine.platform in case.stalls_on and name not in settings.patient:
        del contenders["jit"]
    report = graphopt.explain(
        graphopt.optimize(lambda *args: program.fn(*args), numerics=case.numerics), *shapes
    )
    for rule in candidates.legal(report) if settings.candidates else ():
        contenders[candidates.PREFIX + rule] = candidates.forced(program.fn, shapes, rule, case.numerics)
    if settings.measure:
        contenders["graphopt_measured"] = graphopt.optimize(
            program.fn, numerics=case.numerics, select="measure"
        )

    compiled = {}
    for label, jitted in contenders.items():
        start = time.perf_counter()
        compiled[label] = jitted.lower(*shapes).compile()
        compile_seconds = time.perf_counter() - start
        memory = compiled[label].memory_analysis()
        result.contenders[label] = Measurement(None, compile_seconds, memory and memory.temp_size_in_bytes)

    args = on_device(program.args)
    reference, fn = ("jit", program.fn) if "jit" in compiled else ("by_hand", program.by_hand)
    assert fn is not None, f"{name} stalls jax.jit, so it needs a hand rewrite"
    want = compiled[reference](*args)
    precise = functools.cache(lambda: agreement.run_precisely(fn, args))
    step = coarsest_step(contenders[reference].trace(*shapes).jaxpr)
    for label in compiled.keys() - {reference}:
        result.contenders[label].agreement = agreement.compare(
            compiled[label](*args), want, precise, case.numerics, step
        )

    result.rules = dict(Counter(entry.rule for entry in report.applied))
    programs = {label: hlo.canonical(each.as_text()) for label, each in compiled.items()}
    result.same_program = programs["graphopt"] == programs.get("jit")
    result.same_as_measured = programs["graphopt"] == programs.get("graphopt_measured")
    result.least_bytes = sum(
        leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((shapes, out_shapes))
    )
    result.multiply_adds = program.multiply_adds
    _prepared[name] = _Prepared(result, compiled, program.args)


def finish(name: str, settings: Settings) -> Result:
    """Times the contenders that `prepare` compiled, and lets go of them."""
    prepared = _prepared.pop(name)
    args = on_device(prepared.args)
    stopwatches = {label: timing.stopwatch(compiled, args) for label, compiled in prepared.compiled.items()}
    for label, seconds in timing.median_seconds(stopwatches, settings.budget_seconds).items():
        prepared.result.contenders[label].seconds = seconds
    return prepared.result


def _contenders(case: Case, program: Program, outside: bool) -> dict[str, Any]:
    optimize = functools.partial(graphopt.optimize, numerics=case.numerics)
    contenders = {"jit": jax.jit(program.fn), "graphopt": optimize(program.fn)}
    if program.by_hand:
        contenders["by_hand"] = jax.jit(program.by_hand)
    if outside and program.forward:
        contenders["jit_outside"] = jax.jit(training_step(jax.jit(program.forward)))
        contenders["graphopt_outside"] = jax.jit(training_step(optimize(program.forward)))
    return contenders


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{model[1] if model else platform.machine()}, {cores} cores"
