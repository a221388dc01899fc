"""One case, in the stages that the runner takes it through in a process of its own."""

import functools
import platform
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

import graphopt
from benchmarks import agreement, candidates, hlo
from benchmarks.case import Function, training_step
from benchmarks.compiling import Compilation
from benchmarks.inputs import on_device, shapes_of
from benchmarks.results import Machine, Measurement, Result
from benchmarks.workloads import CASES, SUITE_OF
from graphopt import compat
from graphopt.agreement import coarsest_step
from graphopt.cost import model, threads
from graphopt.engine import target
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


def this_machine() -> Machine:
    device = jax.devices()[0]
    hardware = _processor() if device.platform == "cpu" else device.device_kind
    return Machine(device.platform, hardware, jax.__version__)


def blank_result(name: str, settings: Settings, machine: Machine) -> Result:
    return Result(name, SUITE_OF[name], CASES[name].family, settings.big, machine)


class Trial:
    """Builds a case and lowers its contenders. The methods are the later stages, in order."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._case, self._settings = CASES[name], settings
        self._result = blank_result(name, settings, this_machine())
        self._program = self._case.build(settings.big)
        self._args = on_device(self._program.args)
        self._shapes = shapes_of(self._args)
        self._optimize = functools.partial(graphopt.optimize, numerics=self._case.numerics)
        self._waiting: dict[str, jax.stages.Lowered] = {}
        self._compiling: dict[str, Compilation] = {}
        self._compiled: dict[str, jax.stages.Compiled] = {}

        # The contenders share JAX's tracing caches: fill them first, or the first would pay for all.
        traced = jax.jit(self._fresh()).trace(*self._shapes)
        self._step = coarsest_step(traced.jaxpr)
        leaves = jax.tree.leaves((self._shapes, traced.out_info))
        self._result.least_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        self._result.multiply_adds = self._program.multiply_adds
        self._result.predicted_seconds = _predicted_seconds(traced)
        for label, jitted in self._contenders().items():
            self._lower(label, jitted)
        # Measuring compiles the original, so it stalls where `jax.jit` does.
        self._is_yet_to_measure = settings.measure and "jit" in self._waiting
        report = graphopt.explain(self._optimize(self._fresh()), *self._shapes)
        self._result.rules = dict(Counter(entry.rule for entry in report.applied))
        for rule in candidates.legal(report) if settings.candidates else ():
            forced = candidates.forced(self._program.fn, self._shapes, rule, self._case.numerics)
            self._lower(candidates.PREFIX + rule, forced)

    def autotune_next(self) -> bool:
        """Compiles one more contender as far as that needs the GPU, and says whether any are left."""
        self.finish_compiling()
        if not self._waiting:  # it times as it is lowered, so that too needs the device to itself
            self._lower("graphopt_measured", self._optimize(self._fresh(), select="measure"))
            self._is_yet_to_measure = False
        label = next(iter(self._waiting))
        self._compiling[label] = Compilation(self._waiting.pop(label))
        self._compiling[label].wait_for_autotuning()
        return bool(self._waiting) or self._is_yet_to_measure

    def finish_compiling(self) -> None:
        while self._compiling:
            label, compilation = self._compiling.popitem()
            self._compiled[label], seconds = compilation.result()
            measured, memory = self._result.contenders[label], self._compiled[label].memory_analysis()
            measured.compile_seconds = (measured.compile_seconds or 0) + seconds
            measured.temporary_bytes = memory and memory.temp_size_in_bytes

    def time(self) -> None:
        """Comes before the check, whose large arrays would warm a CPU's allocator as no user's is."""
        stopwatches = {label: timing.stopwatch(each, self._args) for label, each in self._compiled.items()}
        for label, seconds in timing.median_seconds(stopwatches, self._settings.budget_seconds).items():
            self._result.contenders[label].seconds = seconds

    def check(self) -> Result:
        """Compares every contender's result with `jax.jit`'s, or else with the hand rewrite's."""
        program, compiled, result = self._program, self._compiled, self._result
        reference, fn = ("jit", program.fn) if "jit" in compiled else ("by_hand", program.by_hand)
        assert fn is not None, f"{result.case} stalls jax.jit, so it needs a hand rewrite"
        want = compiled[reference](*self._args)
        precise = functools.cache(lambda: agreement.run_precisely(fn, self._args))
        for label in compiled.keys() - {reference}:
            result.contenders[label].agreement = agreement.compare(
                compiled[label](*self._args), want, precise, self._case.numerics, self._step
            )
        texts = {label: hlo.canonical(each.as_text()) for label, each in compiled.items()}
        result.same_program = texts["graphopt"] == texts.get("jit")
        result.same_as_measured = texts["graphopt"] == texts.get("graphopt_measured")
        return result

    def _fresh(self) -> Function:
        """The program as a function that JAX has not traced yet."""
        return lambda *args: self._program.fn(*args)

    def _contenders(self) -> dict[str, Any]:
        program, settings, result = self._program, self._settings, self._result
        contenders = {"jit": jax.jit(self._fresh()), "graphopt": self._optimize(self._fresh())}
        if result.machine.platform in self._case.stalls_on and result.case not in settings.patient:
            del contenders["jit"]
        if program.by_hand:
            contenders["by_hand"] = jax.jit(program.by_hand)
        if settings.outside and result.suite == "core" and program.forward:
            contenders["jit_outside"] = jax.jit(training_step(jax.jit(program.forward)))
            contenders["graphopt_outside"] = jax.jit(training_step(self._optimize(program.forward)))
        return contenders

    def _lower(self, label: str, jitted: Any) -> None:
        start = time.perf_counter()
        self._waiting[label] = jitted.lower(*self._shapes)
        self._result.contenders[label] = Measurement(compile_seconds=time.perf_counter() - start)


_trial: Trial


def begin(name: str, settings: Settings) -> None:
    """Makes the one trial that this process holds."""
    global _trial
    _trial = Trial(name, settings)


def advance(stage: Callable[[Trial], Any]) -> Any:
    return stage(_trial)


def _predicted_seconds(traced: jax.stages.Traced) -> float:
    device = jax.devices()[0]
    rates = target.describe([compat.lowering_platform(device)], device).rates
    return model.predict(compat.lowerable_jaxpr(traced), rates).seconds


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = threads.available_cores()
    return f"{model[1] if model else platform.machine()}, {cores} cores"
