"""The model against what XLA compiles."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from graphopt.cost import control, devices
from graphopt.cost.model import predict
from graphopt.ir.capture import capture
from tests.support import spec

CPU, H100 = devices.shipped("cpu"), devices.shipped("h100")
MATRIX = spec(512, 512)


def price(fn, *args, rates=H100):
    return predict(jax.make_jaxpr(fn)(*args), rates)


@pytest.mark.parametrize("rates", [CPU, H100])
def test_an_elementwise_chain_is_one_kernel_until_a_barrier_cuts_it(rates):
    fused = price(lambda x: jnp.tanh(x * 2 + 1), MATRIX, rates=rates)
    cut = price(lambda x: jnp.tanh(lax.optimization_barrier(x * 2 + 1)), MATRIX, rates=rates)
    assert (fused.launches, cut.launches) == (1, 2)
    assert fused.peak_bytes == 2 * 4 * 512 * 512 and fused.seconds < cut.seconds


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares with XLA's CPU back end")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.exp(x) * x + 1,
        lambda x: jnp.tanh(x @ x) @ x,
        lambda x: (x[1:] + x[:-1]).T,
        lambda x: jnp.concatenate([jnp.sin(x), x], 1) @ jnp.concatenate([x, x]),
    ],
)
def test_the_peak_is_near_that_of_the_compiled_program(fn):
    held = jax.jit(fn).lower(MATRIX).compile().memory_analysis()
    actual = held.argument_size_in_bytes + held.output_size_in_bytes + held.temp_size_in_bytes
    assert price(fn, MATRIX, rates=CPU).peak_bytes == pytest.approx(actual, rel=0.25)


def test_a_cpu_stores_the_pairs_only_if_its_library_cannot_make_them():
    def by_sum(x):
        return jnp.exp(((x[:, None] - x) ** 2).sum(2)).sum(1)

    def by_columns(x):
        return jnp.exp(sum((x[:, None] - x)[..., k] ** 2 for k in range(3))).sum(1)

    pairs = 4 * 2048**2
    assert price(by_sum, spec(2048, 3), rates=CPU).peak_bytes < pairs / 10
    assert price(by_columns, spec(2048, 3), rates=CPU).peak_bytes > pairs


def test_a_loop_costs_its_steps_and_is_compiled_once():
    short, long = (
        price(lambda x, n=n: lax.fori_loop(0, n, lambda _, y: y @ y, x), MATRIX) for n in (10, 100)
    )
    assert long.seconds == pytest.approx(10 * short.seconds, rel=0.1)
    assert long.compile_seconds == short.compile_seconds


def test_unrolling_adds_kernels_to_compile_but_no_autotuning():
    def looping(unroll):
        return price(lambda x: lax.fori_loop(0, 64, lambda _, y: jnp.tanh(y @ y), x, unroll=unroll), MATRIX)

    rolled, unrolled = looping(1), looping(8)
    assert rolled.compiled.items() < unrolled.compiled.items()
    assert unrolled.compile_seconds < 3 * rolled.compile_seconds


def test_keys_and_empty_arrays_have_a_price():
    def fn(key, x):
        return jax.random.normal(jax.random.split(key)[0], (8,)), jnp.sort(x).sum(), x @ x.T

    assert price(fn, jax.random.key(0), spec(0, 4)).seconds > 0


def test_a_scalar_that_is_reshaped_and_then_broadcast_has_a_price():
    def fn(x):
        return lax.broadcast_in_dim(x.sum().reshape(1), (4,), (0,)) * x

    assert price(fn, spec(4), rates=CPU).seconds > 0


def test_a_smaller_card_is_not_priced_as_an_h100():
    small = devices.published("cuda", "NVIDIA L4", 58)
    assert price(jnp.exp, spec(2**26), rates=small).seconds > 8 * price(jnp.exp, spec(2**26)).seconds
    assert not small.measured


def test_a_sparse_scatter_is_applied_to_the_array_that_it_is_added_to():
    def fn(x, index):
        return jnp.exp(x) + jnp.zeros_like(x).at[index, index].add(1.0)

    large = spec(8192, 8192)
    assert price(fn, large, spec(64, dtype=jnp.int32)).seconds < 1.1 * price(jnp.exp, large).seconds


def test_a_cpu_stores_each_sum_of_a_skip_connection():
    def network(x, layers):
        for _ in range(layers):
            x += jnp.tanh(lax.optimization_barrier(lax.optimization_barrier(jnp.pad(x, 1))[2:, 2:]))
        return x

    x = jax.ShapeDtypeStruct((512, 512), "float32")
    few, many = (predict(jax.make_jaxpr(network, 1)(x, layers), CPU) for layers in (4, 24))
    assert many.peak_bytes == few.peak_bytes and many.seconds < 7 * few.seconds


@pytest.mark.parametrize(("limit", "steps"), [(4, 4), (64, 32), (10_000, 16)])
def test_a_modest_limit_says_how_long_a_loop_runs_that_its_data_stop(limit, steps):
    def iterate(x):
        def unfinished(state):
            return (state[1].sum() > 1) & (state[0] < limit)

        return lax.while_loop(unfinished, lambda state: (state[0] + 1, state[1] / 2), (0, x))

    graph = capture(jax.make_jaxpr(iterate)(MATRIX))
    assert [control.trips(node) for node in graph.nodes if node.op == "while"] == [steps]


def test_a_cpu_pays_once_a_call_for_memory_that_its_allocator_does_not_keep():
    def spread(x):
        return lax.optimization_barrier(x[:, None] + x[:1024]).sum()

    def repeated(x):
        return lax.scan(lambda x, _: (x + spread(x), None), x, length=100)[0]

    kept, fresh = (price(spread, spec(rows), rates=CPU).seconds for rows in (6 * 1024, 8 * 1024))
    assert fresh > 3 * kept
    assert price(repeated, spec(9 * 1024), rates=CPU).seconds < 50 * fresh
