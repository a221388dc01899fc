"""What rewrites may cost a whole function in memory and compile time, and what they must gain it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from graphopt.cost.context import Comparison
from graphopt.cost.price import Price
from graphopt.cost.rates import Rates

MEMORY_FACTOR = 1.1
# A function that gets this much faster may instead double, or grow by what the device's cache holds, up to so
# many bytes: a padded copy of an image is no reason to forgo a tenfold gain.
LARGE_GAIN, MOST_BYTES = 1.25, 64 * 2**20
# One that gets this much faster may add so many times its memory, as a convolution by FFT does.
HUGE_GAIN, HUGE_GAIN_GROWTH = 20, 8
COMPILE_FACTOR, COMPILE_ALLOWANCE = 2, 10
MIN_GAIN = 0.02
# A function quicker than this takes as long as the call to it, whatever the model says of either version.
_CALL_SECONDS = 20e-6
# Sparing XLA this much compiling is a gain too.
_COMPILE_GAIN_SECONDS = 1

MEMORY_REASON = f"the function would need over {MEMORY_FACTOR} times the memory"
COMPILE_REASON = "the function would take too long to compile"
FAR_REASON = "it is estimated to slow the operations that XLA would fuse it with"
GAIN_REASON = f"all the rewrites together are estimated to gain under {MIN_GAIN:.0%} of the function's time"
BESIDE_HEDGES_REASON = f"apart from those for skewed indices, {GAIN_REASON}"


def idle_reason(cores: int) -> str:
    return f"the original is estimated to be faster on {cores} cores, most of which this would leave idle"


def spare_bytes(original: Price, rewritten: Price, rates: Rates) -> float:
    is_much_faster = original.seconds >= LARGE_GAIN * rewritten.seconds
    growth = HUGE_GAIN_GROWTH if original.seconds >= HUGE_GAIN * rewritten.seconds else 1
    allowance = min(max(growth * original.peak_bytes, rates.cache_bytes), MOST_BYTES) if is_much_faster else 0
    return max((MEMORY_FACTOR - 1) * original.peak_bytes, allowance)


def spare_compile_seconds(original: Price) -> float:
    return (COMPILE_FACTOR - 1) * original.compile_seconds + COMPILE_ALLOWANCE


def excess(original: Price, rewritten: Price, rates: Rates) -> str:
    """Which bound `rewritten` is past."""
    is_large = rewritten.peak_bytes - original.peak_bytes > spare_bytes(original, rewritten, rates)
    return MEMORY_REASON if is_large else COMPILE_REASON


def is_worth_having(original: Price, rewritten: Price) -> bool:
    gain = original.seconds - rewritten.seconds
    if gain >= MIN_GAIN * original.seconds or max(original.seconds, rewritten.seconds) < _CALL_SECONDS:
        return True
    compiles_sooner = original.compile_seconds - rewritten.compile_seconds > _COMPILE_GAIN_SECONDS
    return compiles_sooner and gain > -MIN_GAIN * original.seconds


def disappoints(original: Price, rewritten: Price, promised_seconds: float) -> bool:
    """Whether the whole gains so much less than its parts that one of them must do harm further off."""
    gain = original.seconds - rewritten.seconds
    return promised_seconds > max(3 * gain, 5 * MIN_GAIN * original.seconds)


@dataclass
class Budget:
    """Limits for another attempt at a function that the last one made too large, slow, or slow to compile."""

    # Temporaries are freed, so this is for each rewrite. Compile time adds up over all of them.
    extra_bytes: float = math.inf
    compile_seconds: float = math.inf
    # Whether each rewrite is priced again, among many more of its neighbours.
    looks_far: bool = False
    # Whether all is held back but what spares a scatter the wait of skewed indices.
    hedges_only: bool = False
    _spent: float = 0.0
    _compiled: set[Hashable] = field(default_factory=set)

    def renewed(self) -> "Budget":
        return Budget(self.extra_bytes, self.compile_seconds, self.looks_far, self.hedges_only)

    def tightened(self, original: Price, rewritten: Price, rates: Rates) -> "Budget | None":
        """None if `rewritten` is within bounds."""
        memory, compiling = spare_bytes(original, rewritten, rates), spare_compile_seconds(original)
        is_large = rewritten.peak_bytes - original.peak_bytes > memory
        is_slow = rewritten.compile_seconds - original.compile_seconds > compiling
        if not (is_large or is_slow):
            return None
        return Budget(
            (memory if self.extra_bytes > memory else 0) if is_large else self.extra_bytes,
            min(compiling, self.compile_seconds / 2) if is_slow else self.compile_seconds,
            self.looks_far,
        )

    def spend(self, comparison: Comparison) -> str | None:
        """Why a rewrite cannot be afforded, if it cannot."""
        if comparison.extra_bytes > self.extra_bytes:
            return MEMORY_REASON
        compiling = sum(each for key, each in comparison.compiled.items() if key not in self._compiled)
        if self._spent + compiling > self.compile_seconds:
            return COMPILE_REASON
        self._spent += compiling
        self._compiled.update(comparison.compiled)
        return None
