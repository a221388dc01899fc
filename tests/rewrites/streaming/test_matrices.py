"""Matrices with no product, and random ones: any sources, body and sinks, at sizes that no tile divides."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphopt.engine.options import Options
from graphopt.engine.target import H100, H200
from graphopt.rewrites.streaming.memory import exceeds_memory
from tests.rewrites.streaming.programs import POINTS, distance, normal, passes_of, points, squared, trained
from tests.support import applied, assert_close, assert_rewrites, chosen, needs_kernels, report, spec

BACK_ENDS = [
    ("stream_in_blocks", {}),
    pytest.param("streaming_kernel", {"target": H100}, marks=needs_kernels),
]

SOURCES = {
    "product": lambda x, y: x @ y.mT / 4,
    "short product": lambda x, y: jnp.einsum("bjd,bid->jbi", y[..., :3], x[..., :3]).transpose(1, 2, 0),
    "shared keys": lambda x, y: jnp.einsum("bid,jd->bij", x, y[0]) / 4,
    "distances": lambda x, y: jax.vmap(squared)(x[..., :2], y[..., :2]) / 4,
    "vectors": lambda x, y: x[..., :1] * y[:, None, :, 1],
}
STEPS = {
    "tanh": lambda s, x, y: 3 * jnp.tanh(s),
    "relu": lambda s, x, y: jax.nn.relu(s),
    "square": lambda s, x, y: 1 / (1 + s**2),
    "scale rows": lambda s, x, y: s * jnp.cos(x[..., 2:3]),
    "shift columns": lambda s, x, y: s - y[:, None, :, 3],
    "band": lambda s, x, y: jnp.where((distance(s) < 70) & (distance(s) > -9), s, 0),
    "second product": lambda s, x, y: s * (y @ jnp.tanh(x).mT).mT / 4,
    "softmax": lambda s, x, y: 9 * jax.nn.softmax(s),
    "softmax down": lambda s, x, y: 9 * jax.nn.softmax(s, 1),
    "causal softmax": lambda s, x, y: jax.nn.softmax(jnp.where(distance(s) >= 5, s, -1e30)),
    "padded softmax": lambda s, x, y: jax.nn.softmax(s + jnp.where(y[:, None, :, 0] > 0, 0, -1e9)),
    "log softmax": lambda s, x, y: jax.nn.log_softmax(s) / 4,
    "centre": lambda s, x, y: s - s.mean(2, keepdims=True),
}
SINKS = {
    "row sums": lambda s, x, y: s.mean(2),
    "column sums": lambda s, x, y: s.mean((0, 1)),
    "sum of the batch": lambda s, x, y: (s.sum(0), s.max(2)),
    "total": lambda s, x, y: (s * s).mean(),
    "logsumexp": lambda s, x, y: jax.nn.logsumexp(s, 1),
    "times values": lambda s, x, y: s @ y / 8,
    "times rows": lambda s, x, y: jnp.einsum("bij,bid->djb", s, x) / 8,
    "times a few": lambda s, x, y: jnp.einsum("bij,bjd->id", s, y[..., :2]) / 8,
}


def some(options, least, most):
    return st.lists(st.sampled_from(list(options)), min_size=least, max_size=most)


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "options"), BACK_ENDS, ids=["loop", "kernel"])
@settings(max_examples=max(2, settings.default.max_examples // 6))
@given(some(SOURCES, 1, 1), some(STEPS, 1, 3), some(SINKS, 1, 2), st.integers(92, 150), st.integers(92, 150))
def test_random_matrices_match_jit(rule, options, source, steps, sinks, n, m):
    def fn(x, y):
        s = SOURCES[source[0]](x, y)
        for step in steps:
            s = STEPS[step](s, x, y)
        return [SINKS[sink](s, x, y) for sink in sinks]

    # Sixteenths are exact in TF32, so the sign of a product cannot differ between a kernel and a CPU.
    x, y = (jnp.round(16 * normal(seed, 2, size, 16)) / 16 for seed, size in enumerate((n, m)))
    tolerance = 2e-2 if options or jax.default_backend() == "gpu" else 1e-3
    with jax.default_matmul_precision("default"):  # the kernel has no products more precise than TF32
        assert_rewrites(rule, fn, x, y, tolerance=tolerance, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["periodic", "soft minimum", "kernel product", "by coordinates"])
def test_points_match_jit(name):
    assert_rewrites("stream_in_blocks", trained(POINTS[name], 2), *points(), gradients=False, tolerance=1e-3)


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "periodic" else pytest.mark.gpu) for name in POINTS]
)
def test_points_match_jit_in_the_kernel(name):
    fn = trained(POINTS[name], 2)
    assert_rewrites("streaming_kernel", fn, *points(), gradients=False, tolerance=1e-2, target=H100)


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "options"), BACK_ENDS, ids=["loop", "kernel"])
def test_ties_are_jit_s(rule, options):
    def assigned(x, centres):
        return squared(x, centres).argmin(1), jax.grad(lambda c: squared(x, c).min(1).sum())(centres)

    x, centres = (each.round() for each in points())
    nearest, _ = assert_rewrites(rule, assigned, x, centres, gradients=False, **options)
    assert_close(nearest, np.argmin(squared(x, centres), 1), exact=True)


def test_a_soft_minimum_takes_one_pass():
    assert len(passes_of(POINTS["soft minimum"], *points())[1].kernels) == 1


@needs_kernels
def test_the_model_streams_pair_forces():
    forces = jax.grad(lambda x: POINTS["pair energy"](x, x).sum())
    assert chosen(forces, spec(8192, 3), target=H200) == {"streaming_kernel"}


def test_equal_and_opposite_forces_share_the_energy_s_pass():
    def step(x, y):
        return jax.value_and_grad(lambda x: POINTS["pair energy"](x, y).sum())(x)

    def unequal(x, y):
        return jax.grad(lambda x: (jnp.exp(-squared(x, x)) * y[:, 0]).sum())(x)

    for fn, count in (step, 1), (unequal, 2):
        assert len(passes_of(fn, *points(m=150))[1].kernels) == count
        assert_rewrites("stream_in_blocks", fn, *points(m=150), gradients=False, tolerance=1e-3)


@needs_kernels
def test_the_kernel_sums_rows_and_columns_in_one_pass_while_the_shares_are_small():
    def reasons(n):
        args = spec(n, 3), spec(n, 3)
        forces = jax.grad(lambda x, y: POINTS["periodic"](x, y).sum(), (0, 1))
        return [
            e.reason
            for e in report(forces, *args, options=Options(target=H200)).applied
            if e.family == "streaming"
        ]

    assert [each.endswith("in 1 pass") for each in reasons(8192)] == [True]
    assert [each.endswith("in 2 passes") for each in reasons(65536)] == [True]


def cross_entropy(hidden, weights, labels, mode=None):
    logits = hidden @ weights
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[..., None], -1, mode)[..., 0]


@pytest.mark.parametrize("mode", [None, "clip"])
def test_logits_are_streamed_through_their_labels(mode):
    def step(hidden, weights, labels):
        loss, back = jax.vjp(lambda *both: cross_entropy(*both, labels, mode), hidden, weights)
        return loss, back(hidden[..., 0])

    args = normal(0, 2, 70, 16), normal(1, 16, 300), jnp.arange(140).reshape(2, 70) * 5 - 320
    matrix, passes = passes_of(step, *args)
    assert (len(passes.kernels), matrix.escapes) == (3, {})
    assert_rewrites("stream_in_blocks", step, *args, gradients=False)


def test_wide_logits_are_streamed_only_if_they_would_not_fit():
    def names(tokens):
        args = spec(tokens, 1024), spec(1024, 1 << 18), spec(tokens, dtype="int32")
        return applied(jax.grad(lambda *each: cross_entropy(*each).sum(), (0, 1)), *args)

    assert "stream_in_blocks" in names(1 << 22)
    assert "stream_in_blocks" not in names(1 << 9)


@pytest.mark.parametrize(
    ("limit", "exceeds"), [(0, False), (1 << 30, False), (1 << 33, True), (1 << 40, False)]
)
def test_memory_is_short_only_by_a_limit_that_the_device_gives(limit, exceeds):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": limit})
    assert exceeds_memory(1 << 33, replace(H200, device=device)) == exceeds
