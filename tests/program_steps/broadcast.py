import math

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

from tests.program_steps.common import axis_of, step


@step
def copy(draw, shape):
    # Not `integers(2, 3)`, which Hypothesis 6.168 can never draw from bytes.
    axis, count = axis_of(draw, shape), draw(st.sampled_from([2, 3]))
    return draw(
        st.sampled_from(
            [
                lambda x, _: jnp.tile(x, [count if k == axis else 1 for k in range(x.ndim)]),
                lambda x, _: jnp.repeat(x, count, axis),
                lambda x, _: jnp.concatenate([x] * count, axis),
                lambda x, _: jnp.stack([x] * count, axis),
                lambda x, _: jnp.full(x.size * count, x.ravel()[0]),
            ]
        )
    )


@step
def rearrange(draw, shape):
    order, axis = draw(st.permutations(range(len(shape)))), axis_of(draw, shape)
    rows = draw(st.sampled_from([n for n in range(1, 13) if math.prod(shape) % n == 0]))
    start, stride = draw(st.integers(0, shape[axis] - 1)), draw(st.integers(1, 3))
    return draw(
        st.sampled_from(
            [
                lambda x, _: x.transpose(order),
                lambda x, _: x.reshape(rows, -1),
                lambda x, _: jnp.flip(x, axis),
                lambda x, _: lax.slice_in_dim(x, start, None, stride, axis),
            ]
        )
    )


@step
def elementwise(draw, shape):
    narrow = [size if draw(st.booleans()) else 1 for size in shape]
    return draw(
        st.sampled_from(
            [
                lambda x, _: jnp.tanh(x),
                lambda x, other: x * jnp.cos(other(*narrow)),
                lambda x, other: jax.nn.silu(x + other(*narrow)),
                lambda x, other: x - 2 * other(*x.shape),
            ]
        )
    )


@step
def reduce(draw, shape):
    axis, how = axis_of(draw, shape), draw(st.sampled_from([jnp.sum, jnp.mean, jax.nn.logsumexp]))
    return lambda x, _: how(x, axis, keepdims=x.ndim == 1)


@step
def use_copies(draw, shape):
    copied = copy(draw, shape)
    place, keepdims = draw(st.integers(0, 3)), draw(st.booleans())
    how = draw(st.sampled_from([jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.any, None]))

    def apply(x, other):
        if how is None:  # large enough to be worth storing as the row that it repeats
            grid = np.tile(np.arange(64) % 5, (64, 1)).astype(x.dtype)
            return (x.ravel()[0] * grid.T + grid)[::9, ::7]
        y = copied(x, other)
        return how(y, place % y.ndim, keepdims=keepdims or y.ndim == 1)

    return apply
