"""What is known of values at compile time. Nothing is worked out until a rule asks, nor twice."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar, cast

import jax
import numpy as np

from graphopt.ir import arithmetic, ops
from graphopt.ir.arithmetic import Array, Known, NotEvaluableError
from graphopt.ir.graph import Value

# The most elements in any one array that is computed at compile time.
MAX_CONSTANT_SIZE = 2**25

T = TypeVar("T")


class Facts:
    def __init__(self) -> None:
        # For each value, the size of the largest stored array that it follows from; None if it varies.
        self._stored: dict[Value, int | None] = {}
        self._evaluated: dict[Value, Known | NotEvaluableError] = {}
        self._analyses: dict[Hashable, object] = {}

    def is_constant(self, value: Value) -> bool:
        """Whether `value` follows from constants by cheap operations. Evaluates nothing."""
        return self.largest_source(value) is not None

    def largest_source(self, value: Value) -> int | None:
        """The size of the largest stored array that a constant follows from."""
        for pending in _operands_first(value, self._stored.__contains__):
            operands = _operands(pending)
            sizes = [self._stored[operand] for operand in operands or ()]
            if (
                not pending.is_plain_array
                or None in sizes
                or (operands is None and not _is_concrete(pending))
            ):
                self._stored[pending] = None
            else:
                self._stored[pending] = (
                    pending.size if operands is None else max(filter(None, sizes), default=0)
                )
        return self._stored[value]

    def evaluate(self, value: Value, *, exactly: bool = False) -> Array:
        """The contents of `value`. Unless `exactly`, floats may be rounded otherwise than by XLA."""
        if not self.is_constant(value):
            raise NotEvaluableError("they are not known until run time")
        if value not in self._evaluated:
            try:
                self._evaluated[value] = self._compute(value)
            except NotEvaluableError as error:
                self._evaluated[value] = error
        known = self._cached(value)
        if known.bound.any() and (exactly or np.isinf(known.bound).any()):
            raise NotEvaluableError("they are rounded, and compilers round differently")
        if exactly and known.has_loose_zeros:
            raise NotEvaluableError("compilers give their zeros different signs")
        return known.array

    def extremes(self, value: Value) -> tuple[float, float]:
        """Bounds on the elements of a real constant, however a compiler rounds them."""
        array = self.evaluate(value)
        if array.dtype.kind in "iu" and array.size:  # as Python's integers: a float would round 64 bits
            return int(array.min()), int(array.max())
        if not array.size or np.isnan(array).any():
            raise NotEvaluableError("they are empty, or hold a NaN")
        wide, slack = array.astype(np.float64), self._cached(value).bound
        return float((wide - slack).min()), float((wide + slack).max())

    def follows_from(self, value: Value, op: str) -> bool:
        """Whether `op` leads to it through fusible operations. Rules ask before they search so far back."""
        known: dict[Value, bool] = self.remember(("follows from", op), dict)
        for each in _operands_first(value, known.__contains__, _fused_operands):
            known[each] = bool(each.made_by(op)) or any(map(known.__getitem__, _fused_operands(each)))
        return known[value]

    def remember(self, key: Hashable, analyse: Callable[[], T]) -> T:
        """Lets a family's own costly analysis of constants be done once for all its rules."""
        if key not in self._analyses:
            self._analyses[key] = analyse()
        return cast(T, self._analyses[key])

    def _cached(self, value: Value) -> Known:
        outcome = self._evaluated[value]
        if isinstance(outcome, NotEvaluableError):
            raise NotEvaluableError(*outcome.args)
        return outcome

    def _compute(self, goal: Value) -> Known:
        steps = list(_operands_first(goal, self._evaluated.__contains__))
        if (largest := max(value.size for value in steps)) > MAX_CONSTANT_SIZE:
            raise NotEvaluableError(
                f"they need {largest:,} elements, past the limit of {MAX_CONSTANT_SIZE:,}"
            )
        uses_left = Counter(operand for value in steps for operand in _operands(value) or ())
        live: dict[Value, Known] = {}
        for value in steps:
            operands = _operands(value) or ()
            known = [live[operand] if operand in live else self._cached(operand) for operand in operands]
            if (node := value.producer) is not None:
                live[value] = arithmetic.apply(node.op, known, node.params, value.dtype)
            else:
                live[value] = known[0] if known else Known(np.asarray(value.literal, value.dtype))
            # Intermediates are dropped once used, unless another question may need them again.
            if len(value.users) > 1:
                self._evaluated[value] = live[value]
            for operand in operands:
                uses_left[operand] -= 1
                if not uses_left[operand]:
                    live.pop(operand, None)
        return live[goal]


def _operands(value: Value) -> Sequence[Value] | None:
    """What `value` is cheaply computed from, or None where the search for constants ends."""
    if value.outer is not None:
        return [value.outer]
    node = value.producer
    return node.inputs if node is not None and arithmetic.supports(node) else None


def _fused_operands(value: Value) -> Sequence[Value]:
    node = value.producer
    return node.inputs if node is not None and node.op in ops.FUSIBLE else ()


def _is_concrete(value: Value) -> bool:
    literal = value.literal
    if isinstance(literal, jax.core.Tracer):
        return False
    if isinstance(literal, jax.Array):
        return literal.is_fully_addressable and not literal.is_deleted()
    return literal is not None


def _operands_first(
    goal: Value,
    is_done: Callable[[Value], bool],
    operands_of: Callable[[Value], Sequence[Value] | None] = _operands,
) -> Iterator[Value]:
    seen: set[Value] = set()
    pending = [(goal, False)]
    while pending:
        value, expanded = pending.pop()
        if expanded:
            yield value
        elif value not in seen and not is_done(value):
            seen.add(value)
            pending.append((value, True))
            pending += [(operand, False) for operand in operands_of(value) or ()]
