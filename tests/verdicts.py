"""Runs a random case both ways, and tells a wrong rewrite from a program that magnifies rounding errors."""

import functools
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from graphopt import agreement, compat, region
from graphopt.cost import memory
from graphopt.engine.failures import GraphoptWarning
from graphopt.ir.widening import run_widened
from tests.support import is_differentiable

UNCHANGED, INVALID, AGREES, WRONG = "nothing rewritten", "jax.jit refuses it", "agrees", "WRONG"


def judge(case, *, folded=False):
    """The verdict, and the names of the rules that were applied.

    `folded` is a cheap first look: both versions go into one module, with the arguments as constants
    outside the region, so that XLA can evaluate much of it without generating code. If they differ there,
    they are compiled and run as a user's would be.
    """
    rewrite, rules = region.rewrite, set()

    def recording(*given):
        outcome = rewrite(*given)
        rules.update(entry.rule for entry in outcome.applied)
        return outcome

    with (
        mock.patch.object(region, "rewrite", recording),
        mock.patch.object(memory, "FRESH_PAGES_BYTES", 64 if case.is_crowded else memory.FRESH_PAGES_BYTES),
        warnings.catch_warnings(),
        jax.enable_x64(case.has_x64),
    ):
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        warnings.simplefilter("error", GraphoptWarning)
        try:
            return (folded and _folded_verdict(case, rules)) or _compiled_verdict(case), rules
        except Exception:
            if _is_valid(case):
                raise
            return INVALID, set()


def _is_valid(case):
    """Not everything that traces can be run: there is no argmax of complex numbers, for one."""
    try:
        jax.block_until_ready(jax.jit(case.function(optimized=False))(*case.args))
    except Exception:
        return False
    return True


def _folded_verdict(case, rules):
    ours, theirs = case.function(optimized=True), case.function(optimized=False)
    both = _with_constants(lambda *arrays: (ours(*arrays), theirs(*arrays)), case.args)
    # Under a transformation, a region changes the program even if no rule does.
    if not rules and case.layers[-1] == "optimize":
        return UNCHANGED
    return AGREES if _agree(case, *map(jax.tree.leaves, both.compile()())) else None


def _with_constants(fn, args):
    return jax.jit(lambda: jax.jit(fn)(*args)).lower()


def _compiled_verdict(case):
    args, plain = case.args, jax.jit(case.function(optimized=False))
    got, want = jax.tree.leaves(jax.jit(case.function(optimized=True))(*args)), jax.tree.leaves(plain(*args))
    if _agree(case, got, want):
        return AGREES
    if not all(map(_same_type, got, want)):
        return WRONG
    if _agree(case, got, jax.tree.leaves(_with_constants(plain, args).compile()())):
        return "XLA disagrees with itself"
    # One operation at a time, XLA has nothing to merge or fuse wrongly.
    if _agree(case, got, jax.tree.leaves(case.function(optimized=False)(*map(jnp.asarray, args)))):
        return "XLA disagrees with itself"
    if case.program.dtype == "int32":
        return WRONG

    @functools.cache
    def precise():
        return run_widened(compat.lowerable_jaxpr(plain.trace(*args)), args)

    doubtful = [n for n, pair in enumerate(zip(got, want, strict=True)) if not _is_close(case, *pair)]
    doubtful = [n for n in doubtful if not _is_as_accurate(got[n], want[n], precise()[n])]
    if not doubtful:
        return "as close to float64"
    nearby = [jax.tree.leaves(plain(*(_nudged(arg, trial) for arg in args))) for trial in range(1, 5)]
    if all(_gap(got[n], want[n]) <= 4 * max(_gap(each[n], want[n]) for each in nearby) for n in doubtful):
        return "ill-conditioned"
    return WRONG


def _agree(case, got, want):
    return all(_is_close(case, *pair) for pair in zip(got, want, strict=True))


def _same_type(got, want):
    return (got.shape, got.dtype, got.weak_type) == (want.shape, want.dtype, want.weak_type)


def _is_close(case, got, want):
    if not _same_type(got, want):
        return False
    if not is_differentiable(want):
        return np.array_equal(got, want)
    allowed = agreement.tolerance(want.dtype, "fast" if case.options.numerics == "fast" else "default")
    got, want = _wide(got), _wide(want)
    finite = np.isfinite(want)
    # The other levels may leave out a product of zero and infinity, but must not make a new NaN.
    if case.options.numerics != "strict":
        got = np.where(finite, got, want)
    # Inputs are of order 1, so a result that has cancelled to less still carries their rounding.
    return _gap(got, want) <= allowed * np.abs(want[finite]).max(initial=1)


def _is_as_accurate(got, want, precise):
    return _gap(got, precise) <= 3 * _gap(want, precise) < np.inf


def _wide(array):
    return np.asarray(array).astype(np.complex128)


def _gap(got, want):
    """The largest difference, which is infinite if NaNs or infinities lie elsewhere."""
    got, want = _wide(got), _wide(want)
    with np.errstate(invalid="ignore"):
        gaps = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, np.abs(got - want))
    return np.where(np.isnan(gaps), np.inf, gaps).max(initial=0)


def _nudged(array, trial):
    """Moved by a few roundings. Equal values stay equal, so that a mishandled tie is not excused."""
    size = min(4 * float(jnp.finfo(array.dtype).eps), 1e-2)
    wobble = np.sin(1000 * trial * np.nan_to_num(np.abs(_wide(array)), posinf=0))
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(array), array * (1 + size * wobble), array).astype(array.dtype)
