"""Runs each case in a process of its own, several at a time, without letting them disturb each other.

Building, tracing, generating code and checking go on side by side. Autotuning has the GPU to itself, since
under contention it settles on slow algorithms, and timing has the whole machine.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import measure
from benchmarks.measure import Settings, Trial
from benchmarks.results import Machine, Result
from benchmarks.worker import Worker, WorkerError
from benchmarks.workloads import CASES

_ENVIRONMENT = {
    "GRAPHOPT_STRICT": "1",  # a rule that raises must show as a failure, not as a tie
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_START_UP_SECONDS = 120


def this_machine() -> Machine:
    """Asks a child, so that this process never holds the device."""
    with contextlib.closing(Worker(_START_UP_SECONDS, _ENVIRONMENT)) as worker:
        return worker.call(measure.this_machine)


class _Job:
    """A case's process. Its time limit runs only while it is asked to work, and it ends on any failure."""

    def __init__(self, name: str, machine: Machine, timeout_seconds: float) -> None:
        flags = [os.environ.get("XLA_FLAGS", ""), CASES[name].cpu_flags * (machine.platform == "cpu")]
        self.name, self.failure = name, ""
        self.worker = Worker(timeout_seconds, _ENVIRONMENT | {"XLA_FLAGS": " ".join(flags).strip()})

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        start = time.monotonic()
        try:
            return None if self.failure else self.worker.call(function, *args)
        except WorkerError as error:
            self.failure = str(error)
            self.worker.close()
            return None
        finally:
            self.worker.timeout_seconds -= time.monotonic() - start

    def advance(self, stage: Callable[[Trial], Any]) -> Any:
        return self.call(measure.advance, stage)


@dataclass(frozen=True)
class Runner:
    machine: Machine
    settings: Settings
    jobs: int
    timeout_seconds: float
    progress: Callable[[str], None] = lambda _: None

    def run(self, names: Sequence[str]) -> Iterator[Result]:
        """A result for every case, as soon as it is known."""
        crowded_out = []
        for start in range(0, len(names), self.jobs):
            batch = names[start : start + self.jobs]
            for result in self._run_together(batch):
                if len(batch) > 1 and "RESOURCE_EXHAUSTED" in (result.failure or ""):
                    crowded_out.append(result.case)
                else:
                    yield result
        for name in crowded_out:
            yield from self._run_together([name])

    def _run_together(self, names: Sequence[str]) -> Iterator[Result]:
        jobs = [_Job(name, self.machine, self.timeout_seconds) for name in names]
        # The processes end first, so that no thread is left waiting on one after Ctrl-C.
        with ThreadPoolExecutor(len(jobs)) as threads, contextlib.ExitStack() as processes:
            for job in jobs:
                processes.callback(job.worker.close)
            self.progress("tracing")
            list(threads.map(lambda job: job.call(measure.begin, job.name, self.settings), jobs))
            self.progress("compiling")
            in_turn = map if self.machine.platform == "gpu" or self.settings.measure else threads.map
            left = jobs
            while left:
                has_more = list(in_turn(lambda job: job.advance(Trial.autotune_next), left))
                left = [job for job, more in zip(left, has_more, strict=True) if more]
            list(threads.map(lambda job: job.advance(Trial.finish_compiling), jobs))
            self.progress("timing")
            for job in jobs:
                job.advance(Trial.time)
            self.progress("checking")
            for checked in as_completed([threads.submit(self._check, job) for job in jobs]):
                yield checked.result()

    def _check(self, job: _Job) -> Result:
        result: Result | None = job.advance(Trial.check)
        job.worker.close()
        return result or replace(
            measure.blank_result(job.name, self.settings, self.machine), failure=job.failure
        )
