"""What a rule is, and what it may say: a replacement, a refusal with its reason, or nothing."""

import enum
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import jax

from graphopt.cost.model import Model
from graphopt.cost.price import Price
from graphopt.engine.options import Numerics, Options
from graphopt.engine.patterns import Bindings, Pattern
from graphopt.engine.target import Target
from graphopt.ir.capture import capture
from graphopt.ir.facts import Facts
from graphopt.ir.graph import Node, Value
from graphopt.ir.walk import can_replace_together


class DeclinedError(Exception):
    """The pattern matched but the rule does not apply. The message goes into the report."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DeclinedError(reason)


def refuse_if(reason: str | None) -> None:
    if reason is not None:
        raise DeclinedError(reason)


@dataclass(frozen=True)
class Site:
    """Where a rule is being tried. A rule gets it by having a parameter named `site`."""

    node: Node
    target: Target
    facts: Facts
    options: Options

    @property
    def model(self) -> Model:
        return Model(self.target.rates, self.facts, self.target.inside_loop)

    def computed_once(self, array: jax.Array) -> jax.Array:
        """Keeps XLA from computing `array` again at each index that reads it. A GPU weighs that by itself."""
        return jax.lax.optimization_barrier(array) if self.target.rates.is_cpu else array

    @property
    def on_cpu_only(self) -> float:
        """The `at_least` of a cure for what only XLA's CPU back end does. Elsewhere it is not even priced."""
        return 0 if self.target.rates.is_cpu else math.inf

    def price(self, function: Callable[..., Any], *operands: Value | jax.ShapeDtypeStruct) -> Price:
        """What `function` would cost here by itself, for a rule that has too many options to offer."""
        types = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands)
        return self.model.of_graph(capture(jax.make_jaxpr(function)(*types)))


class PricedKernel(Protocol):
    def seconds(self, bandwidth: float) -> float: ...

    def variants(self) -> Iterator["PricedKernel"]: ...


@dataclass(frozen=True)
class Replacement:
    """`build`, plain JAX code, computes the matched value from the arrays of `operands`."""

    build: Callable[..., Any]
    operands: Sequence[Value]
    reason: str
    _: KW_ONLY
    # XLA does the same by itself, so this is not worth changing a program for if nothing else is.
    incidental: bool = False
    # The values that `build` returns, as a tuple, if they are not the results of the matched node.
    replaces: Sequence[Value] = ()
    # Each of those is computed where it was, so one may feed the operands of a later one.
    in_turn: bool = False
    # A low guess at its seconds. If even that is no gain, the selector neither traces nor reports it.
    at_least: float = 0.0
    # The share that it removes of a scatter's wait on skewed indices, for which it may be taken as a hedge.
    relief: float = 0.0
    # A candidate that an option demands, and that therefore wins whatever it costs.
    required: bool = False
    # What the user could change to make a candidate cheaper. It is told if the original wins.
    advice: str = ""
    # For long code that no rule can improve: all that `build` depends on, the types of its operands apart.
    # It is then traced once for all the layers that are alike, and no rule is tried on it.
    template: Hashable = None
    # A Pallas kernel, `build`'s first argument. It prices itself, and the model prices all around it.
    kernel: PricedKernel | None = None
    # Which of the kernel's variants that is, if not the one that its planner chose.
    variant: int = 0
    # Nodes whose work `build` only schedules anew, each under `splice.replaying`. A report looks through it.
    replays: Sequence[Node] = ()

    def __call__(self, *arrays: jax.Array) -> Any:
        return self.build(*arrays) if self.kernel is None else self.build(self.kernel, *arrays)

    def variants(self) -> Iterator["Replacement"]:
        for number, kernel in enumerate(self.kernel.variants() if self.kernel is not None else (), start=1):
            yield replace(self, kernel=kernel, variant=number)

    @property
    def has_no_cycle(self) -> bool:
        return self.in_turn or not self.replaces or can_replace_together(self.replaces, self.operands)


# A candidate may return or yield several alternatives, of which the selector takes the cheapest.
RuleFunction = Callable[..., Replacement | Iterable[Replacement] | None]


USER_FAMILY = "user"


class Stage(enum.Enum):
    """When a candidate is chosen."""

    # It schedules the whole function, and is judged by `graphopt.engine.scheduling`.
    FIRST = enum.auto()
    # It prepares bodies for the rest of its family, and is priced with what they would gain.
    BEFORE_BODIES = enum.auto()
    MAIN = enum.auto()


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    family: str
    function: RuleFunction
    pattern: Pattern
    # A candidate is one of several ways to do the work, for the selector to price. Others always apply.
    is_candidate: bool
    numerics: Numerics
    # Whether every axis stays whole and in its place, so that no sharding can make it costly.
    keeps_axes: bool
    # The families that it was released in, and the released rules whose work it now does.
    formerly: tuple[str, ...] = ()
    stage: Stage = Stage.MAIN

    @property
    def names(self) -> tuple[str, ...]:
        """Each of these disables it."""
        return self.name, self.family, *self.formerly

    @property
    def equation(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @cached_property
    def _parameters(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.function).parameters)

    def __call__(self, site: Site, bound: Bindings) -> list[Replacement]:
        found = self.function(**{name: site if name == "site" else bound[name] for name in self._parameters})
        return [found] if isinstance(found, Replacement) else list(found or ())


def _declared(
    pattern: Pattern, is_candidate: bool, numerics: Numerics, keeps_axes: bool, formerly: str
) -> Callable[[RuleFunction], Rule]:
    def declare(function: RuleFunction) -> Rule:
        # Its family is the folder that it is in.
        name, family = function.__name__, function.__module__.rpartition(".")[0].rpartition(".")[2]
        former = tuple(formerly.split())
        return Rule(name, family, function, pattern, is_candidate, numerics, keeps_axes, former)

    return declare


def rule(
    pattern: Pattern, *, numerics: Numerics, keeps_axes: bool = False, formerly: str = ""
) -> Callable[[RuleFunction], Rule]:
    """Declares a rewrite that never hurts. These run to a fixed point."""
    return _declared(pattern, False, numerics, keeps_axes, formerly)


def candidate(
    pattern: Pattern, *, numerics: Numerics, keeps_axes: bool = False, formerly: str = ""
) -> Callable[[RuleFunction], Rule]:
    """Declares a rewrite that wins on some shapes and targets and loses on others."""
    return _declared(pattern, True, numerics, keeps_axes, formerly)


def before_bodies(declared: Rule) -> Rule:
    """Marks a candidate that is chosen before any rule has entered the bodies of loops."""
    return replace(declared, stage=Stage.BEFORE_BODIES)


def schedules(declared: Rule) -> Rule:
    """Marks a candidate that runs the same work in less memory, for all the other rules to work within."""
    return replace(declared, stage=Stage.FIRST)


class Catalog:
    """Rules, indexed by the operation that they start from."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)
        self.candidate_names = frozenset(each.name for each in self.rules if each.is_candidate)
        self._by_root: dict[tuple[str, bool], list[Rule]] = {}
        for each in self.rules:
            if not each.pattern.roots:
                raise ValueError(f"The pattern of rule {each.name} names no operation to start from.")
            for op in each.pattern.roots:
                self._by_root.setdefault((op, each.is_candidate), []).append(each)

    def extended(self, rules: Sequence[Rule]) -> "Catalog":
        """With further rules, which are tried first."""
        return Catalog([*rules, *self.rules]) if rules else self

    @property
    def names(self) -> list[str]:
        """Everything that `disable=` accepts."""
        families = sorted({each.family for each in self.rules})
        others = {name for each in self.rules for name in each.names}.difference(families)
        return ["all", *families, *sorted(others)]

    def rules_for(self, node: Node, *, candidates: bool) -> Sequence[Rule]:
        return self._by_root.get((node.op, candidates), ())
