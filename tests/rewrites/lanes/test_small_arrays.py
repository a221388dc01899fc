"""Straight-line work on many small arrays, through both back ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from graphopt.decorator import jit_with
from graphopt.engine.options import Options
from graphopt.engine.target import CPU, H100
from tests.rewrites.lanes.examples import assert_fires, batched
from tests.support import (
    applied,
    assert_close,
    assert_rewrites,
    chosen,
    forcing,
    needs_kernels,
    rand,
    refusal,
    report,
    spec,
)

SCALARS, KERNEL = "small_arrays_as_scalars", "small_arrays_as_kernel"
BACK_ENDS = [SCALARS, pytest.param(KERNEL, marks=needs_kernels)]


@pytest.mark.slow
@pytest.mark.parametrize("rule", BACK_ENDS)
@settings(max_examples=max(2, settings.default.max_examples // 4))
@given(seed=st.integers(0, 2**32))
def test_random_programs_match_jit(rule, seed):
    fn, args, _ = batched(seed, looped=False)
    assert_fires(rule, fn, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_random_programs_on_gpu(seed):
    fn, args, _ = batched(seed, looped=False)
    assert_fires(KERNEL, fn, *args)


@pytest.mark.parametrize("rule", BACK_ENDS)
@pytest.mark.parametrize("shape", [(4, 4), (4, 2), (2, 3)])
def test_lu_and_qr_have_the_library_s_pivots_and_signs(rule, shape):
    a = np.array(rand(20, *shape))
    a[0], a[1, 1:], a[2, :, 0] = 0, 0, [1, -1, 1, 0][: shape[0]]
    a[3] = np.triu(a[3])

    def fn(a):
        return (lax.linalg.lu(a), jnp.linalg.qr(a), jnp.linalg.qr(a, "complete"))

    assert_fires(rule, fn, a, gradients=False)


@pytest.mark.cpu
def test_qr_keeps_its_range():
    for scale in 1e-30, 1e30:
        q = assert_rewrites(SCALARS, lambda a: jnp.linalg.qr(a)[0], rand(20, 3, 2) * scale, gradients=False)
        assert np.isfinite(q).all()


@pytest.mark.parametrize("rule", BACK_ENDS)
def test_cholesky_of_an_indefinite_matrix_is_all_nan(rule):
    a = np.array(rand(20, 3, 3))
    a = a @ a.mT + np.eye(3, dtype="float32")
    a[0, 2, 2], a[1] = -1, 0
    low = assert_fires(rule, jnp.linalg.cholesky, a, gradients=False)
    assert np.isnan(low[:2, 0, 0]).all()
    assert np.isfinite(low[2:]).all()


def test_every_kind_of_triangular_solve():
    def fn(a, b):
        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        kinds = (dict(zip(names, map(bool, flags), strict=True)) for flags in np.ndindex(2, 2, 2, 2))
        return [lax.linalg.triangular_solve(a, b if how["left_side"] else b.mT, **how) for how in kinds]

    assert_rewrites(
        SCALARS, fn, rand(20, 3, 3) / 4 + np.eye(3, dtype="float32"), rand(20, 3, 2), gradients=False
    )


def test_determinants_and_inverses():
    a = rand(2, 20, 4, 4) / 2 + 2 * np.eye(4, dtype="float32")[::-1]
    assert_rewrites(
        SCALARS,
        lambda a: (jnp.linalg.slogdet(a)[1], jnp.linalg.det(a), jnp.linalg.inv(a)),
        a,
        gradients=False,
    )


def test_what_lineax_wraps():
    lx = pytest.importorskip("lineax")
    fn = jax.vmap(lambda a, b: lx.linear_solve(lx.MatrixLinearOperator(a), b, lx.LU(), throw=False).value)
    assert_rewrites(
        SCALARS, fn, rand(20, 3, 3) + 4 * np.eye(3, dtype="float32"), rand(20, 3), gradients=False
    )


def test_constant_powers_are_products():
    assert_rewrites(SCALARS, lambda x, c: jnp.vander(x, 7) @ c, jnp.tanh(rand(40)), rand(7), gradients=False)


def test_a_scalar_zero_still_passes_on_a_nan():
    x = np.array(rand(20, 3))
    x[0, 1] = np.nan
    assert np.isnan(assert_rewrites(SCALARS, lambda x: (0 * x).sum(1), x, gradients=False)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x[::-1],
        lambda x: x.reshape(3, -1).T,
        lambda x: x - x.mean(0),
        lambda x: x / x.sum(),
        lambda x: x[jnp.argmax(x, 1)],
        lambda x: x + (x @ x.T)[:, :3],
        lambda x: x * jnp.arange(18.0)[:, None],
    ],
)
def test_a_region_goes_round_what_mixes_its_lanes(mix):
    def fn(x):
        y = x / (1 + (x * x).sum(1, keepdims=True))
        return (mix(y) * y).sum(1)

    assert_rewrites(SCALARS, fn, rand(18, 3))


@pytest.mark.parametrize("rule", BACK_ENDS)
@pytest.mark.parametrize("fn", [lambda x: x @ x.sum(0), lambda x: ((x / x.sum()) ** 2).sum(1)])
def test_a_reader_of_a_sum_over_the_lanes_gets_all_of_it(rule, fn):
    assert_fires(rule, fn, abs(rand(18, 3)), gradients=False)


@pytest.mark.parametrize(
    ("a", "reason"), [(spec(99, 9, 9), "over 8 rows"), (spec(99, 3, 3, dtype="complex64"), "complex")]
)
def test_other_matrices_are_left_to_the_library(a, reason):
    assert reason in refusal(SCALARS, lax.linalg.lu, a)


@needs_kernels
def test_many_small_solves_are_written_out_on_every_target():
    args = spec(100_000, 3, 3), spec(100_000, 3, 1)
    assert chosen(jnp.linalg.solve, *args, target=CPU) == {SCALARS}
    assert chosen(jnp.linalg.solve, *args, target=H100) in ({SCALARS}, {KERNEL})


def forces(x):
    apart = x[:, None] - x
    return (apart * (1 + (apart**2).sum(-1, keepdims=True)) ** -1).sum(1)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_short_axes_are_unrolled(dtype):
    assert_rewrites(["unroll_short_sum", "sum_by_columns"], forces, jnp.asarray(rand(17, 3), dtype))


@pytest.mark.parametrize("dtype", ["float32", "int32", "complex64"])
def test_short_sums_may_be_along_any_axes(dtype):
    def fn(x, w):
        return ((x * w[:, None, None]).sum(1), (x * x).sum((1, 3)))

    x, w = (jnp.asarray(3 * each, dtype) for each in (rand(2, 3, 5, 2), rand(3)))
    assert_rewrites("unroll_short_sum", fn, x, w, gradients=False)


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_two_short_axes_are_unrolled_together(dtype):
    def fn(x, y):
        product = x[:, None] * y
        return lax.reduce_sum(product, (2, 3)), lax.reduce_sum(product, (1,))

    args = rand(9, 2, 3, dtype=dtype), rand(17, 2, 3, dtype=dtype)
    assert_rewrites(["unroll_short_sum", "sum_by_columns"], fn, *args, gradients=False)


def test_short_sums_are_unrolled_only_where_that_wins():
    points = spec(1024, 3)
    assert chosen(forces, points, target=CPU)
    assert chosen(forces, points, target=H100).isdisjoint({"unroll_short_sum", "sum_by_columns", SCALARS})


def test_long_sums_stay():
    for rule in "unroll_short_sum", "sum_by_columns":
        assert rule not in applied(lambda x: x.sum(1), spec(50, 40, 30), options=forcing(rule))


def test_long_vectors_are_not_interleaved_for_a_mere_sum():
    def normalised(x):
        return x / jnp.linalg.norm(x, axis=1, keepdims=True)

    assert chosen(normalised, spec(100_000, 3), target=CPU) == {"unroll_short_sum"}


def test_a_density_does_not_store_its_pairs():
    def fn(x, y):
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)).mean(1)

    assert "unroll_short_sum" not in chosen(fn, spec(8192, 3), spec(8192, 3), target=CPU)


def test_the_rules_for_short_sums_are_still_disabled_by_their_former_family():
    options = Options(target=CPU, disable=frozenset({"contraction"}))
    assert not list(report(lambda x: (x * x).sum(1), spec(100_000, 3), options=options).applied)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_a_lookup_that_fills_narrows_its_indices_as_jax_does(dtype):
    def fn(x, ids):
        numbers = lax.GatherDimensionNumbers((), (0,), (0,))
        return lax.gather(x / x.sum(), ids[:, None], numbers, (1,), mode="fill", fill_value=0).sum()

    with jax.enable_x64(True):
        ids = np.resize(np.array([1, 2**32 + 2, 7, 2**40, 0], dtype), (40, 3))
        assert_rewrites("small_arrays_as_scalars", jax.vmap(fn), abs(rand(40, 4)), ids, gradients=False)


def test_a_piece_is_cut_out_again_once_an_earlier_one_has_replaced_what_it_reads():
    def fn(x, w, d):
        ids = jnp.arange(6).reshape(3, 2) * 3 % 9 - 1 + jnp.isnan(w)
        y = jnp.einsum("nk...,nk->n...", x[ids], w)
        return y, jnp.resize(y, (4, 2)) * jnp.linalg.det(jnp.diag(jnp.tanh(d) - 2)) / 16

    args = rand(6, 3, 4), rand(3, 2), rand(4)
    assert_close(jit_with(fn, Options(select="always"))(*args), fn(*args))
