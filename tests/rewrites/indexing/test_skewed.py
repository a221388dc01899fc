"""Scatter-adds at skewed or padded indices, and when a hedge against them is worth its cost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from graphopt import pipeline
from graphopt.decorator import jit_with
from graphopt.engine.options import Options
from graphopt.engine.target import CPU, H100, H200
from graphopt.ir.emit import call
from tests.rewrites.indexing.accesses import MODES, accesses, scatters
from tests.support import assert_rewrites, chosen, forcing, rand, refusal, report, spec

HOT, ZEROS = "scatter_add_with_hot_rows", "scatter_add_without_zeros"
NEGATION = "scatter_add_without_negation"
RNG = np.random.default_rng(0)
IDS = {
    "uniform": RNG.integers(-5, 3005, 4000),
    "zipf": (RNG.zipf(1.2, 4000) - 1) % 3000,
    "padded": np.where(np.arange(4000) % 40 < 25, RNG.integers(0, 3000, 4000), 2999),
    "dropped": np.full(4000, 3000),
}


def summing(segments, **how):
    return lambda v, i: jax.ops.segment_sum(v, i, segments, **how)


def ids(*shape):
    return spec(*shape, dtype=np.int32)


@given(scatters(dtypes=(np.float32, jnp.bfloat16, np.int8, np.complex64)))
def test_hot_rows_match_jit(scatter):
    fn, args = scatter
    assert_rewrites(HOT, fn, *args, gradients=False)


def test_hot_rows_match_jit_with_gradients_and_with_more_rows_than_slots():
    values = rand(4000, 2)
    assert_rewrites(HOT, summing(3000), values, IDS["zipf"])
    fast = jit_with(summing(3000), forcing(HOT))
    for each in IDS.values():
        np.testing.assert_allclose(fast(values, each), summing(3000)(values, each), atol=1e-3)


@pytest.mark.parametrize("kind", ["zipf", "padded"])
def test_few_updates_are_left_to_meet_at_one_row(kind):
    """A CPU cannot time the queue, so the rows that are scattered to are counted."""
    traced = jax.jit(summing(3000)).trace(rand(4000), IDS[kind])
    graph = pipeline.run(traced.jaxpr, forcing(HOT), CPU).graph
    graph.set_outputs([node.inputs[1] for node in graph.schedule() if node.op == "scatter-add"])
    (rows,) = jax.jit(lambda *args: call(graph, *args))(rand(4000), IDS[kind])
    assert np.bincount(rows.ravel()).max() < np.bincount(IDS[kind]).max() / 20


def test_a_hot_row_keeps_its_own_nan_and_its_own_zero():
    x, updates = -np.zeros(4, np.float32), np.tile(np.float32([np.nan, np.inf, -0.0, np.nan]), 9)
    got = assert_rewrites(
        HOT, lambda x, v, i: x.at[i].add(v), x, updates, np.tile([0, 1, 2, 9], 9), gradients=False
    )
    assert np.isnan(got[0]) and got[1] == np.inf and np.signbit(got[2:]).all()


@given(accesses(st.sampled_from(["i", "is", "si", "ii"])), MODES, st.sampled_from([np.float32, np.int8]))
def test_dropping_zeros_matches_jit(access, mode, dtype):
    shape, subscript, indices = access
    updates = rand(*jax.eval_shape(lambda x: x[subscript(*indices)], spec(*shape)).shape, dtype=dtype)

    def fn(v, *i):
        return jnp.zeros(shape, dtype).at[subscript(*i)].add(v * (v > 0), mode=mode)

    assert_rewrites(ZEROS, fn, updates, *indices)


def test_only_zeros_that_change_no_bit_are_dropped():
    updates = np.float32([[0, np.nan], [-0.0, -0.0], [0, 1]])
    got = assert_rewrites(ZEROS, summing(3), updates, np.arange(3), gradients=False, exact=True)
    assert np.isnan(got[0, 1]) and not np.signbit(got[1]).any()
    assert "-0.0" in refusal(ZEROS, lambda x, v, i: x.at[i].add(v), spec(9), spec(5), ids(5))


@pytest.mark.parametrize("rule", [HOT, ZEROS])
def test_what_cannot_queue_is_left_alone(rule):
    for promise in "unique_indices", "indices_are_sorted":
        assert refusal(rule, summing(9, **{promise: True}), spec(9), ids(9)) is None
    assert refusal(rule, lambda v, i: jax.ops.segment_max(v, i, 9), spec(9), ids(9)) is None


def test_a_hedge_is_taken_only_where_the_function_can_afford_it():
    def layers(v, i, x):
        return summing(100_000)(v, i), jnp.dot(x, x, precision="default")

    def looped(v, i, x):
        return lax.scan(lambda x, part: layers(part, i, x)[::-1], x, jnp.stack([v, -v]))

    args = spec(200_000, 16), ids(200_000)
    for fn in layers, looped:
        assert HOT in chosen(fn, *args, spec(8192, 8192), target=H100)
    assert not chosen(layers, *args, spec(8, 8), target=H100)
    assert not chosen(layers, *args, spec(8192, 8192), target=CPU)
    declined = report(layers, *args, spec(8, 8), options=Options(target=H100)).declined
    assert {HOT, ZEROS} <= {entry.rule for entry in declined}


def test_a_hedge_does_not_carry_rewrites_that_gain_the_function_little():
    def layers(v, i, x, y):
        product = jnp.dot(x, x, precision="default")
        return summing(100_000)(v, i), product, jnp.trace(jnp.dot(y, y, precision="default"))

    args = spec(200_000, 16), ids(200_000), spec(8192, 8192)
    assert chosen(layers, *args, spec(8192, 8192), target=H100) == {HOT, "skip_off_diagonal"}
    found = report(layers, *args, spec(1024, 1024), options=Options(target=H100))
    assert {entry.rule for entry in found.applied if not entry.incidental} == {HOT}
    assert any(e.rule == "skip_off_diagonal" and "under 2%" in e.reason for e in found.declined)


def test_wide_rows_with_little_to_avert_are_not_hedged():
    def layer(v, i, x):
        return summing(32_768)(jnp.tanh(v), i), x @ x

    assert not chosen(layer, spec(262_144, 128), ids(262_144), spec(16_384, 16_384), target=H200)


@given(accesses(st.sampled_from(["i", "is", "si", "ii"])), MODES, st.sampled_from(["add", "subtract"]))
def test_adding_without_negation_matches_jit(access, mode, how):
    shape, subscript, indices = access
    updates = rand(*jax.eval_shape(lambda x: x[subscript(*indices)], spec(*shape)).shape)

    def fn(x, v, *i):
        return getattr(x.at[subscript(*i)], how)(-v, mode=mode)

    assert_rewrites(NEGATION, fn, rand(*shape), updates, *indices)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32])
def test_subtracting_keeps_every_bit(dtype):
    x, v = np.array([-0.0, -0.0, 0, 5]).astype(dtype), np.array([0, -0.0, 0, 7]).astype(dtype)
    got = assert_rewrites(
        NEGATION, lambda x, v, i: x.at[i].subtract(v), x, v, np.arange(4), gradients=False, exact=True
    )
    assert np.asarray(got).tobytes() == (x - v).tobytes()


def test_the_forces_between_pairs_are_added_without_negation_on_a_gpu():
    forces = jax.grad(lambda x, i, j: jnp.exp(x[i] - x[j]).sum())
    args = spec(30_000, 3), ids(1_000_000), ids(1_000_000)
    assert NEGATION in chosen(forces, *args, target=H200)
    assert NEGATION not in chosen(forces, *args, target=CPU)
    for near_miss in (
        lambda x, v, i: x.at[i].add(v),
        lambda x, v, i: x.at[i].add(-v, unique_indices=True),
    ):
        assert refusal(NEGATION, near_miss, spec(9), spec(5), ids(5)) is None


def test_a_few_tokens_are_summed_in_float32_without_widening_the_table():
    def gradient(table, tokens, cotangent):
        return jax.vjp(lambda table: table[tokens], table)[1](cotangent)

    args = spec(50_000, 768, dtype=jnp.bfloat16), ids(8192), spec(8192, 768, dtype=jnp.bfloat16)
    (entry,) = (e for e in report(gradient, *args, options=Options(target=H200)).applied if not e.incidental)
    assert "only the rows" in entry.reason


@pytest.mark.parametrize("onto_zeros", [False, True])
def test_widening_a_few_rows_matches_jit(onto_zeros):
    def fn(x, v, i):
        return (jnp.zeros_like(x) if onto_zeros else x).at[i].add(v)

    rule, half = "scatter_add_in_float32", np.float16
    args = rand(2**17, 16, dtype=half), rand(6, 16, dtype=half), np.array([3, -1, 3, 2**17, 0, 3])
    assert_rewrites(rule, fn, *args, gradients=False, target=CPU)
    assert "only the rows" in report(fn, *args, options=forcing(rule, target=CPU)).applied[-1].reason
