import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.numpy.fft import fft, ifft, irfft, rfft
from jax.scipy.signal import fftconvolve

from graphopt.engine.options import Options
from graphopt.engine.target import CPU, H100
from tests.rewrites.convolution.drawn import between, convolutions, depthwise
from tests.support import assert_rewrites, chosen, forcing, rand, refusal, report, spec

RULE, PRIME = "smooth_fft_length", 37
SIGNALS, FILTERS = rand(3, 30), rand(3, 8)


@given(
    convolutions(ranks=st.just(2), windows=between(8, 9), groups=between(1, 2), dtypes=st.just(np.float32))
)
def test_convolution_by_fft_matches_jit(drawn):
    assert_rewrites("convolution_by_fft", drawn, *drawn.args, numerics="fast")


def test_convolution_by_fft_needs_fast_numerics_and_a_large_filter():
    same = jax.tree_util.Partial(jax.scipy.signal.convolve2d, mode="same")
    assert 'numerics="fast"' in refusal(
        "convolution_by_fft", lambda x, w: same(x, w), spec(64, 64), spec(17, 17)
    )
    assert (
        refusal("convolution_by_fft", depthwise, spec(2, 7, 8, 3), spec(3, 3, 1, 3), numerics="fast") is None
    )
    large = report(lambda x, w: same(x, w), spec(512, 512), spec(65, 65), options=Options("fast", target=CPU))
    assert [entry.rule for entry in large.applied] == ["convolution_by_fft"]


@given(
    st.sampled_from([17, 19, 26]),
    between(2, 8),
    st.sampled_from([(0,), (1,), (0, 1)]),
    st.sampled_from(["full", "same"]),
    st.sampled_from([np.float32, np.complex64]),
)
def test_fftconvolve_at_an_awkward_length_matches_jit(length, taps, axes, mode, dtype):
    shapes = ([size if axis in axes else 3 for axis in (0, 1)] for size in (length - taps + 1, taps))
    args = (rand(*shape, dtype=dtype) for shape in shapes)
    assert_rewrites(RULE, lambda x, w: fftconvolve(x, w, mode, axes), *args, gradients=dtype == np.float32)


def spectral(combine, forward=rfft, inverse=irfft, length=PRIME):
    return lambda x, w: inverse(combine(forward(x, length), forward(w, length)), length)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        spectral(lambda f, g: f * g.conj()),
        spectral(lambda f, g: jnp.abs(f) ** 2 / 30 - (g * g.conj()).real),
        spectral(lambda f, g: (f[:, None] * g[None]).sum(1) * 0.5),
        spectral(lambda f, g: jnp.einsum("ik,jk->ijk", f, g)),
        spectral(lambda f, g: f * f * g),
        spectral(lambda f, g: jax.lax.complex((h := f * g).real / 3, h.imag / 3)),
        spectral(lambda f, g: 1j * f * g, fft, ifft),
        spectral(lambda f, g: f * g, length=17),
        jax.vmap(spectral(lambda f, g: f * g)),
    ],
)
def test_correlations_sums_and_circular_convolutions_get_smooth_lengths(fn):
    assert_rewrites(RULE, fn, SIGNALS, FILTERS, gradients=False)


def test_the_padding_of_the_signals_is_not_transformed_twice():
    (entry,) = report(spectral(lambda f, g: f * g), SIGNALS, FILTERS, options=forcing(RULE)).applied
    assert "of 40 is" in entry.reason


@pytest.mark.parametrize(
    "fn",
    [
        spectral(lambda f, g: f * g, length=40),
        spectral(lambda f, g: f / g),
        spectral(lambda f, g: jnp.abs(f) * g),
        spectral(lambda f, g: f * g + 1),
        spectral(lambda f, g: f * g / g.real.sum()),
        spectral(lambda f, g: jax.lax.complex((h := f * g).real * 2, h.imag * 3)),
        spectral(lambda f, g: 1j * f * g),
        spectral(lambda f, g: f * g * jnp.arange(PRIME // 2 + 1)),
        spectral(lambda f, g: f * g[:, ::-1]),
        spectral(lambda f, g: f * g.sum(1, keepdims=True)),
        lambda x, w: irfft(rfft(x, 38) * rfft(w, 38), 39),
    ],
)
def test_what_depends_on_the_length_keeps_it(fn):
    assert refusal(RULE, fn, SIGNALS, FILTERS) is None


@pytest.mark.parametrize("target", [CPU, H100])
def test_the_model_takes_a_smooth_length_where_the_given_one_is_slow(target):
    def picked(fn, length):
        return chosen(fn, spec(64, length), spec(64, 2000), target=target) - {"batch_in_blocks"}

    assert picked(lambda x, w: fftconvolve(x, w, axes=1), 65521 - 1999) == {RULE}
    assert not picked(spectral(lambda f, g: f * g, length=17 * 4096), 17 * 4096)
