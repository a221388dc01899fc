"""What graphopt did to a function, and what it declined to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphopt.ir.graph import Graph, Node

JSON_VERSION = 1


@dataclass(frozen=True)
class Estimate:
    """Times in seconds: the cost model's, unless they were measured."""

    before: float
    after: float
    measured: bool = False


@dataclass(frozen=True)
class Whole:
    """The cost model's figures for one call of the whole function."""

    seconds_before: float
    seconds_after: float
    peak_bytes_before: int
    peak_bytes_after: int
    # The times that measured selection took, if it took any.
    measured_before: float | None = None
    measured_after: float | None = None


@dataclass(frozen=True)
class Entry:
    """One rule at one site in the program."""

    rule: str
    family: str
    file: str | None
    line: int | None
    reason: str
    before: str
    # None for a declined rewrite.
    after: str | None
    # None where no gain is claimed.
    estimate: Estimate | None = None
    # Tidying that XLA would have done by itself.
    incidental: bool = False
    # Equal for the rules that were tried at one operation. In a report, a rewrite shares it with the
    # alternatives that it beat or absorbed, and with its follow-ups. Read it as `site`.
    place: int = field(default=0, compare=False)

    # What follows depends on the surroundings of the operation, and is filled in for a report.
    code: str = ""
    # The library that the line called to make the operation, and the named scopes around it.
    via: str | None = None
    scope: str = ""
    backward: bool = False
    # How often the loops around it run it in one call: None inside a `while`.
    runs: int | None = 1
    # It rewrites the result of another rewrite, whose gain includes its own.
    follow_up: bool = False
    # The other lines whose operations it replaced, each as `file.py:12`.
    other_sources: tuple[str, ...] = ()

    @property
    def site(self) -> int:
        """The number of the site. `place` is its released name."""
        return self.place

    @property
    def source(self) -> str:
        """The user's line, as `file.py:12`."""
        return source_name(self.file, self.line)


@dataclass(frozen=True)
class Remainder:
    """The operations of one kind that one line makes, and that no rule replaced."""

    op: str
    count: int
    # The cost model's, for all of them in one call.
    seconds: float
    file: str | None
    line: int | None
    code: str

    @property
    def source(self) -> str:
        return source_name(self.file, self.line)


def source_name(file: str | None, line: int | None) -> str:
    return f"{Path(file).name}:{line}" if file else "<unknown>"


@dataclass(frozen=True)
class Region:
    """One optimised part of a program, as a graph before and after."""

    name: str
    before: Graph
    after: Graph
    # The rewrite that removed or made each node that is in only one of the graphs.
    owners: dict[Node, Entry]
    # For each node of `after` that no rewrite made, the same node in `before`.
    originals: dict[Node, Node]
    # What the user calls each input.
    arguments: Sequence[str]


@dataclass(frozen=True, repr=False)
class Findings:
    """All that a report says of one function."""

    function: str
    target: str
    applied: list[Entry]
    declined: list[Entry]
    # Slowest first.
    remaining: list[Remainder] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list, compare=False)
    # What was added to keep the rewritten program clear of XLA's faults. None of it is a gain.
    workarounds: list[Entry] = field(default_factory=list)
    # None for a target that has no cost model.
    whole: Whole | None = None
