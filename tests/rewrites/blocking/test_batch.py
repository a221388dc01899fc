"""A batch is taken in blocks on a CPU, where its temporaries would be allocated afresh in each call."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import graphopt
from graphopt import pipeline
from graphopt.cost import memory
from graphopt.decorator import jit_with
from graphopt.engine.options import Options
from graphopt.engine.target import CPU, H100
from tests.support import assert_rewrites, chosen, forcing, rand, refusal, report, spec

RULE = "batch_in_blocks"
pytestmark = pytest.mark.cpu


@pytest.fixture(scope="class")
def crowded():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "FRESH_PAGES_BYTES", 256)
        yield


def layers(w, x):
    return jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w) @ w)


def step(w, x):
    return jax.grad(lambda w: (layers(w, x) ** 2).mean())(w)


def loop_of(fn, *args):
    graph = pipeline.run(jax.make_jaxpr(fn)(*args), forcing(RULE), CPU).graph
    (loop,) = (node for node in graph.nodes if node.op == "scan")
    return loop, [node.op for node in loop.bodies["jaxpr"][0].schedule()]


# Each takes weights of shape (4, 4) and activations of shape (batch, 6, 4).
LAYERS = {
    "dense": lambda w, x: jnp.tanh(x @ w),
    "merged": lambda w, x: jnp.sin(x.reshape(-1, 4) @ w).reshape(x.shape),
    "merged behind": lambda w, x: (x.swapaxes(0, 1).reshape(-1, 4) @ w).reshape(6, -1, 4).swapaxes(0, 1),
    "attention": lambda w, x: jax.nn.softmax(x @ w @ x.mT) @ x,
    "convolution": lambda w, x: lax.conv(x.mT, jnp.stack([w, -w.T], -1), (1,), "SAME").mT,
    "pooling": lambda w, x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 1), (1, 1, 1), "SAME"),
    "lookup": lambda w, x: x + w[jnp.argmax(x, -1)],
    "sorted": lambda w, x: jnp.sort(x, 1).cumsum(2) * w[0],
    "running product": lambda w, x: jnp.cumprod(jnp.cos(x), 1),
    "spectrum": lambda w, x: jnp.fft.irfft(jnp.fft.rfft(x, axis=1) ** 2, axis=1) / 6,
    "clamped window": lambda w, x: jnp.tile(lax.dynamic_slice(x, (2, 5, 0), (len(x), 3, 4)), (1, 2, 1)),
    "barrier": lambda w, x: jnp.matmul(*lax.optimization_barrier((x, w))),
    "batch statistics": lambda w, x: jnp.tanh(x - x.mean(0)),
    "batch maximum": lambda w, x: jnp.tanh(x - x.max()),
    "pairs": lambda w, x: x + jnp.tanh(jnp.einsum("ati,bti->ab", x, x)).mean(1)[:, None, None],
    "shifted": lambda w, x: x * jnp.roll(x, 1, 0),
    "position": lambda w, x: x + lax.broadcasted_iota(x.dtype, x.shape, 0) / len(x),
    "position behind": lambda w, x: x + jnp.cos(jnp.arange(x.size)).reshape(6, -1, 4).swapaxes(0, 1),
    "dropout": lambda w, x: x * jax.random.bernoulli(jax.random.key(1), 0.7, x.shape),
}


@pytest.mark.usefixtures("crowded")
class TestOnSmallArrays:
    @given(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3), st.sampled_from([2, 7, 12, 37]))
    def test_values_and_gradients_match_jit(self, names, batch):
        def fn(w, x):
            for name in ("dense", *names, "dense"):
                x = LAYERS[name](w, x)
            return layers(w, x).sum((1, 2)), (x**2).mean()

        assert_rewrites(RULE, fn, rand(4, 4) / 2, rand(batch, 6, 4))

    @pytest.mark.parametrize("batch", [64, 67])
    def test_a_training_step_is_one_loop_with_the_gradient_summed_in_it(self, batch):
        loop, inside = loop_of(step, spec(4, 4), spec(batch, 4))
        assert inside.count("dot_general") == 8
        assert all(value.size <= 16 for value in loop.outputs)
        assert_rewrites(RULE, step, rand(4, 4), rand(batch, 4), gradients=False)

    def test_a_count_that_the_gradient_needs_is_taken_beforehand(self):
        def masked(w, x, mask):
            return jax.grad(lambda w: (layers(w, x).sum(1) * mask).sum() / mask.sum())(w)

        assert loop_of(masked, spec(4, 4), spec(64, 4), spec(64))[1].count("dot_general") == 8
        assert_rewrites(RULE, masked, rand(4, 4), rand(64, 4), np.arange(64.0) % 2, gradients=False)

    def test_a_scatter_adds_to_its_table_once_and_drops_what_it_did(self):
        def fn(table, w, x, ids):
            return table.at[ids].add(layers(w, x))

        args = rand(3, 4), rand(4, 4), rand(61, 4), np.arange(61) % 9 - 4
        assert "scatter-add" in loop_of(fn, *args)[1]
        assert_rewrites(RULE, fn, *args)

    @pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
    def test_random_bits_and_positions_are_made_in_the_loop_and_stay_exact(self, dtype):
        def fn(key, x):
            noise = jax.random.bits(key, (3, 37 * 2), dtype).reshape(3, 37, 2)
            mixed = (noise ^ x[:, None]) * jnp.arange(3 * 37 * 2).reshape(3, 37, 2)
            return jnp.cumsum(mixed, 0).max((0, 2)) + jnp.arange(37)

        args = jax.random.key(5), np.arange(37)
        assert loop_of(fn, *args)[1].count("xor") > 20
        assert_rewrites(RULE, fn, *args, gradients=False, exact=True)

    def test_the_empty_arrays_of_an_associative_scan_do_not_part_the_loop(self):
        def fn(w, x):
            return jax.grad(lambda w: jnp.cumprod(layers(w, x), 1).sum())(w)

        assert loop_of(fn, spec(4, 4), spec(64, 4))[1].count("dot_general") == 8
        assert_rewrites(RULE, fn, rand(4, 4), rand(67, 4), gradients=False)

    def test_half_precision_shares_are_not_rounded(self):
        def fn(x):
            ones = jnp.exp(x) * jnp.cos(x)
            return ones.T @ jnp.cosh(x), ones.T @ ones

        for total in assert_rewrites(RULE, fn, np.zeros((4096, 2), jnp.bfloat16), gradients=False):
            np.testing.assert_array_equal(total.astype(np.float32), np.full((2, 2), 4096))

    def test_a_part_in_64_bits_stays_so(self):
        def fn(w, x):
            with jax.enable_x64(True):
                powers = (jnp.arange(37, dtype=np.int64) ** 8).astype(np.float32)
            return layers(w, x + powers[:, None] / 1e12).sum(0)

        assert_rewrites(RULE, fn, rand(4, 4), rand(37, 4), gradients=False)

    def test_a_sum_of_floats_is_truncated_only_once(self):
        def fn(w, x):
            return jnp.einsum("bi,bj->ij", h := layers(w, x), h, preferred_element_type=np.int32)

        assert_rewrites(RULE, fn, rand(4, 4), rand(61, 4), gradients=False, exact=True)

    def test_explicit_axes_are_left_alone(self):
        mesh = jax.make_mesh((1,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))
        x = jax.device_put(rand(64, 4), jax.NamedSharding(mesh, jax.P()))
        assert refusal(RULE, lambda w, x: layers(w, x).sum(1), rand(4, 4), x) is None

    def test_scopes_do_not_nest_in_each_other(self):
        def fn(w, x):
            with jax.named_scope("encoder"):
                x = layers(w, x)
            with jax.named_scope("decoder"):
                return jnp.sin(layers(w, x)).sum(0)

        text = jit_with(fn, forcing(RULE)).lower(spec(4, 4), spec(64, 4)).compile().as_text()
        assert re.search("while.*decoder/sin", text) and not re.search('encoder[^"]*decoder', text)

    def test_the_report_looks_through_the_loop(self):
        found = report(step, spec(4, 4), spec(64, 4), options=forcing(RULE))
        assert [entry.rule for entry in found.applied if not entry.incidental] == [RULE]
        (products,) = (each for each in found.remaining if each.op == "dot_general")
        assert (products.count, products.code) == (8, "return jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w) @ w)")
        assert RULE in found.to_html()

    def test_strict_numerics_decline(self):
        assert "numerics" in refusal(RULE, step, spec(4, 4), spec(64, 4), numerics="strict")


LARGE = spec(64, 64), spec(2**17, 64)


def test_it_is_chosen_only_on_a_cpu_and_for_large_temporaries():
    assert RULE in chosen(step, *LARGE, target=CPU)
    assert RULE not in chosen(step, *LARGE, target=H100)
    assert refusal(RULE, step, spec(64, 64), spec(2**12, 64)) is None


def test_the_compiled_program_needs_a_fraction_of_the_memory():
    ours, theirs = (
        jit(step).lower(*LARGE).compile().memory_analysis() for jit in (graphopt.optimize, jax.jit)
    )
    assert ours.temp_size_in_bytes < min(2**25, theirs.temp_size_in_bytes / 4)


def test_other_rules_work_inside_the_loop():
    def loss(w, x):
        return (jnp.tanh(lax.conv(jnp.tanh(lax.conv(x, w, (1, 1), "SAME")), w, (1, 1), "SAME")) ** 2).sum()

    rules = chosen(jax.grad(loss), spec(16, 16, 3, 3), spec(512, 16, 32, 32), target=CPU)
    assert rules >= {RULE, "channels_last_in_loop"}


def test_a_batch_that_is_normalised_at_every_layer_is_left_whole():
    def loss(w, x):
        for _ in range(3):
            x = jnp.tanh((x - x.mean(0)) @ w)
        return (x**2).sum()

    found = report(jax.grad(loss), *LARGE, options=Options(target=CPU))
    assert RULE not in [entry.rule for entry in found.applied]


def test_a_loop_of_steps_allocates_once_and_is_left_alone():
    def train(w, x):
        return lax.fori_loop(0, 100, lambda _, w: w - step(w, x), w)

    assert RULE not in chosen(train, *LARGE, target=CPU)
