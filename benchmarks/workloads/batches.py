"""Ordinary programs on batches whose temporaries, of 40 MB and more, a CPU allocates afresh in each call."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks.case import Case, Function, Program, collecting
from benchmarks.inputs import Normal
from benchmarks.workloads.samples import integers

CASES: list[Case] = []
case = collecting(CASES)


def dense_layers(*widths: int) -> list[tuple[Normal, Normal]]:
    return [(Normal((m, n), scale=m**-0.5), Normal((n,), scale=0.1)) for m, n in itertools.pairwise(widths)]


def perceptron(layers: Any, x: Array, activation: Function = jnp.tanh) -> Array:
    for weights, bias in layers[:-1]:
        x = activation(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels].mean()


@case("blocking")
def dropout_classifier_gradient(big: bool) -> Program:
    def loss(layers: Any, x: Array, labels: Array, key: Array) -> Array:
        keys = iter(jax.random.split(key, len(layers)))
        dropped = lambda h: jax.nn.gelu(h) * jax.random.bernoulli(next(keys), 0.9, h.shape) / 0.9
        return cross_entropy(perceptron(layers, x, dropped), labels)

    batch = 2**18 if big else 2**14
    args = dense_layers(64, 128, 128, 128, 10), Normal((batch, 64)), integers(0, (batch,), 10)
    return Program(jax.grad(loss), (*args, jax.random.PRNGKey(0)))


@case("blocking")
def small_cnn_gradient(big: bool) -> Program:
    def loss(weights: Any, x: Array, labels: Array) -> Array:
        for filter_ in weights[:2]:
            x = lax.conv_general_dilated(x, filter_, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = lax.reduce_window(jnp.tanh(x), 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
        return cross_entropy(perceptron(weights[2:], x.reshape(len(x), -1)), labels)

    batch = 4096 if big else 256
    weights = [
        Normal((3, 3, 1, 32), scale=0.3),
        Normal((3, 3, 32, 64), scale=0.06),
        *dense_layers(3136, 128, 10),
    ]
    return Program(jax.grad(loss), (weights, Normal((batch, 28, 28, 1)), integers(0, (batch,), 10)))


@case("blocking")
def encoder_gradient(big: bool) -> Program:
    """Two transformer layers on short sequences, as in a vision transformer."""

    def loss(layers: Any, x: Array) -> Array:
        for mixing, feed_forward in layers:
            heads = jnp.einsum("btd,dshk->sbthk", jax.nn.standardize(x), mixing)
            x += jax.nn.dot_product_attention(*heads).reshape(x.shape)
            x += perceptron(feed_forward, jax.nn.standardize(x), jax.nn.gelu)
        return (x**2).mean()

    layers = [(Normal((96, 3, 4, 24), scale=0.1), dense_layers(96, 256, 96)) for _ in range(2)]
    return Program(jax.grad(loss), (layers, Normal((2048 if big else 128, 64, 96))))


@case("blocking")
def poisson_residual_gradient(big: bool) -> Program:
    """A physics-informed network."""

    def loss(layers: Any, points: Array) -> Array:
        field = lambda point: perceptron(layers, point)[0]
        residual = lambda point: jnp.trace(jax.hessian(field)(point)) - jnp.sin(point).prod()
        return (jax.vmap(residual)(points) ** 2).mean()

    return Program(jax.grad(loss), (dense_layers(2, 48, 48, 48, 1), Normal((2**18 if big else 2**14, 2))))


@case("blocking")
def fourier_operator_gradient(big: bool) -> Program:
    def loss(layers: Any, x: Array) -> Array:
        for (real, imaginary), local in layers:
            spectrum = jnp.fft.rfft2(x, axes=(1, 2))
            low = jnp.einsum("bxyi,xyio->bxyo", spectrum[:, :8, :8], real + 1j * imaginary)
            kept = jnp.zeros_like(spectrum).at[:, :8, :8].set(low)
            x = jax.nn.gelu(jnp.fft.irfft2(kept, x.shape[1:3], axes=(1, 2)) + x @ local)
        return (x**2).mean()

    layers = [(Normal((2, 8, 8, 16, 16), scale=0.1), Normal((16, 16), scale=0.2)) for _ in range(3)]
    return Program(jax.grad(loss), (layers, Normal((512 if big else 32, 64, 64, 16))))


@case("blocking")
def asian_option_greeks(big: bool) -> Program:
    """A Monte Carlo price, on a prime number of paths."""

    def price(spot: Array, volatility: Array, key: Array) -> Array:
        noise = jax.random.normal(key, (2_000_003 if big else 100_003, 64))
        paths = spot * jnp.exp(jnp.cumsum((0.02 - volatility**2 / 2) / 64 + volatility * noise / 8, 1))
        return jax.nn.relu(paths.mean(1) - 100).mean()

    return Program(
        jax.value_and_grad(price, (0, 1)), (jnp.float32(100), jnp.float32(0.2), jax.random.PRNGKey(0))
    )


@case("blocking")
def matrix_factorisation_gradient(big: bool) -> Program:
    def loss(users: Array, items: Array, i: Array, j: Array, ratings: Array) -> Array:
        return (((users[i] * items[j]).sum(1) - ratings) ** 2).mean()

    count = 8_000_000 if big else 400_000
    pairs = integers(0, (count,), 5000), integers(1, (count,), 3000)
    return Program(jax.grad(loss, (0, 1)), (Normal((5000, 32)), Normal((3000, 32)), *pairs, Normal((count,))))


@case("blocking")
def wide_perceptron_gradient(big: bool) -> Program:
    """Its weights outweigh its activations, so each further block would cost more than it spares."""
    loss = lambda layers, x: (perceptron(layers, x, jax.nn.gelu) ** 2).mean()
    return Program(
        jax.grad(loss), (dense_layers(1024, 2048, 2048, 10), Normal((16384 if big else 1024, 1024)))
    )
