"""Small programs, the time of each of which depends mostly on one rate."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Operand(NamedTuple):
    """Random numbers from 0 up to `limit`."""

    shape: tuple[int, ...]
    dtype: Any = np.float32
    limit: int = 1


class Probe(NamedTuple):
    rate: str
    function: Callable[..., Any]
    operands: tuple[Operand, ...]


def probes(is_cpu: bool) -> Iterator[Probe]:
    """Each comes after those of the other rates that its time depends on."""

    def probe(rate: str, function: Callable[..., Any], *operands: Operand | tuple[int, ...]) -> Probe:
        return Probe(rate, function, tuple(o if isinstance(o, Operand) else Operand(o) for o in operands))

    # Large enough to hide the cost of a call. On a CPU, small enough for the allocator to reuse its memory.
    count, side, order = (2**22, 768, 512) if is_cpu else (2**26, 4096, 4096)
    yield probe("launch", _kernels(1000 if is_cpu else 400), (16,))
    yield probe("bandwidth", lambda x, y, z: x * y + z, *[(count,)] * 3)
    yield probe("cache_bandwidth", _kernels(60), (2**16 if is_cpu else 2**21,))
    yield probe("loop_step", lambda x: lax.fori_loop(0, 2000, lambda _, y: y * y, x), (256,))
    yield probe("branch", lambda x: lax.fori_loop(0, 50, lambda _, y: _until_large(y) - 16, x), (256,))
    yield probe("multiply_adds", _polynomials(16 if is_cpu else 100), (count // 4,))
    yield probe("transcendentals", lambda x: sum(jnp.exp(x / n) for n in range(2, 34)), (count // 4,))
    if is_cpu:  # on a GPU this probe, and the two below that a GPU skips, are far quicker than real programs
        yield probe("loads", _shifted_sum, (count // 2**16, 2048))

    square = side, side
    yield probe("matmul_highest", lambda a, b: jnp.dot(a, b, precision="highest"), square, square)
    yield probe("matmul_default", lambda a, b: jnp.dot(a, b, precision="default"), square, square)
    yield probe("matmul_half", jnp.dot, *[Operand(square, jnp.bfloat16)] * 2)
    yield probe("matmul_double", jnp.dot, *[Operand(square, np.float64)] * 2)

    image = count // 2**19, 64, 64, 32
    yield probe("scalar_steps", _depthwise, image, (9, 9, 1, 32))
    yield probe("scalar_steps", _max_pool, image)
    yield probe("scalar_steps", lambda x: jnp.argmax(x[:, None] * x[:512], 1), (count // 128,))

    table = 2**14 if is_cpu else 2**20
    # Unsigned indices are not wrapped, and so few stay in a CPU's cache: little else takes time.
    indices = Operand((2**16 if is_cpu else count // 4,), np.uint32, table)
    if is_cpu:  # real indices are seldom random, so the table fits the nearest cache
        yield probe("gathers", _lookups, Operand((1024,), np.uint32, 1024), indices._replace(limit=1024))
    yield probe("scatters", lambda x, i, y: x.at[i].add(y), (table,), indices, indices.shape)
    if not is_cpu:
        yield probe(
            "collisions", lambda x, i, y: x.at[i].add(y), (64,), Operand((2**22,), np.int32, 64), (2**22,)
        )
    yield probe("sorted_keys", jnp.sort, (count // (64 if is_cpu else 4),))
    yield probe("butterflies", jnp.fft.rfft, (count // 2**14, 2**12))
    yield probe("column_step", lax.linalg.lu, (2048, 8, 8) if is_cpu else (256, 256))
    yield probe("factoring", lax.linalg.lu, (order, order))
    if is_cpu:
        yield probe(
            "compile_kernel", _repeated(lambda x: lax.optimization_barrier(jnp.tanh(x[1:])), 24), (128,)
        )
    yield probe("compile_operation", _repeated(lambda x: jnp.where(x > 0.5, x * x, x + 0.1), 120), (4096,))


def _repeated(step: Callable[[Array], Array], times: int) -> Callable[[Array], Array]:
    def function(x: Array) -> Array:
        for _ in range(times):
            x = step(x)
        return x

    return function


def _polynomials(degree: int) -> Callable[[Array], Any]:
    """Several, since one chain would show how long a step takes, and not how many can be under way."""
    return lambda x: sum(_repeated(lambda y: y * y + 0.1, degree)(x / n) for n in range(2, 6))


def _lookups(table: Array, indices: Array) -> Any:
    return sum(table[indices ^ n] for n in range(8))


def _kernels(count: int) -> Callable[[Array], Array]:
    return _repeated(lambda x: lax.optimization_barrier(1 - x), count)


def _until_large(x: Array) -> Array:
    """It takes as many steps as the model assumes of a loop that its data stop."""
    return lax.while_loop(lambda y: y[0] < 16, lambda y: y + 1, x)


def _shifted_sum(x: Array) -> Any:
    return sum(x[:, tap : tap - 48] for tap in range(48))


def _depthwise(image: Array, filter_: Array) -> Array:
    layouts, groups = ("NHWC", "HWIO", "NHWC"), image.shape[-1]
    return lax.conv_general_dilated(image, filter_, (1, 1), "SAME", None, None, layouts, groups)


def _max_pool(image: Array) -> Any:
    return lax.reduce_window(image, -np.inf, lax.max, (1, 7, 7, 1), (1, 1, 1, 1), "SAME")
