"""Every benchmark case, by suite. The programs are plain JAX and know nothing of graphopt."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from benchmarks.workloads import (
    batches,
    channels,
    core,
    everyday,
    field,
    idioms,
    ids,
    layers,
    matrices,
    networks,
    passes,
    programs,
    recurrences,
    regressions,
)

SUITES = {
    "programs": programs.CASES,
    "matrices": matrices.CASES,
    "recurrences": recurrences.CASES,
    "idioms": idioms.CASES,
    "regressions": regressions.CASES,
    "everyday": everyday.CASES,
    "batches": batches.CASES,
    "core": core.CASES,
    "field": field.CASES,
    "networks": networks.CASES,
    "layers": layers.CASES,
    "channels": channels.CASES,
    "ids": ids.CASES,
    "passes": passes.CASES,
}
CASES = {case.name: case for cases in SUITES.values() for case in cases}
SUITE_OF = {case.name: suite for suite, cases in SUITES.items() for case in cases}


def choose(patterns: Sequence[str], family: str | None = None, skip: Sequence[str] = ()) -> list[str]:
    """The names of the cases in `family` that match any of `patterns` and none of `skip`."""
    wanted = {name for pattern in patterns for name in _matching(pattern)}
    wanted -= {name for pattern in skip for name in _matching(pattern)}
    names = [name for name, case in CASES.items() if name in wanted and family in (None, case.family)]
    if not names:
        raise LookupError("no case is left after --family and --skip")
    return names


def _matching(pattern: str) -> list[str]:
    names = [
        name
        for name, case in CASES.items()
        if any(fnmatchcase(label, pattern) for label in (name, case.family, SUITE_OF[name]))
    ]
    if not names:
        raise LookupError(f"no suite, family or case matches {pattern!r}; --list '*' shows them all")
    return names
