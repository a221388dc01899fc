"""Hypothesis strategies for whole programs, made of the steps in `program_steps`, and ways to run them."""

import math
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from graphopt import rewrites
from graphopt.decorator import jit_with
from graphopt.engine.options import Options
from graphopt.engine.target import describe
from graphopt.testing.values import with_special_values
from tests.program_steps.common import STEPS
from tests.support import is_differentiable, rand, spec, with_gradients

MAX_STEPS = 5
MAX_SIZE, MAX_RANK = 600, 5
# A GPU of unknown kind gets no kernels, so what is chosen for it runs on any machine.
SOME_GPU = describe(["cuda"], None)


@dataclass(frozen=True)
class Step:
    name: str
    function: Callable
    # Numbers of values: 0 is the first argument, and n the result of the nth step.
    main: int
    # Without one, each further operand is an argument of its own.
    other: int | None


@dataclass(frozen=True)
class Program:
    dtype: str
    # (the number of the step that reads it, its shape) for each argument
    arguments: tuple
    steps: tuple = ()
    # A value that is a result even if a step uses it.
    shared: int | None = None

    def __call__(self, *args):
        given, values = dict(zip(self.arguments, args, strict=True)), [args[0]]
        for number, step in enumerate(self.steps, 1):

            def other(*shape, number=number, source=step.other):
                return given[number, shape] if source is None else jnp.resize(values[source], shape)

            values.append(step.function(values[step.main], other).astype(self.dtype))
        used = {step.main for step in self.steps} - {self.shared}
        return [value for number, value in enumerate(values) if number not in used]

    def __repr__(self):
        specs = (spec(*shape, dtype=self.dtype) for _, shape in self.arguments)
        return str(jax.make_jaxpr(lambda *args: self(*args))(*specs))


@st.composite
def programs(draw, dtype="float32", max_steps=MAX_STEPS, kinds=STEPS):
    """A lower `max_steps` gives the first steps of the same program, if the draws are the same."""
    shapes = [tuple(draw(st.lists(st.sampled_from([2, 3, 4, 6, 1]), min_size=1, max_size=3)))]
    program = Program(dtype, ((0, shapes[0]),), shared=draw(st.sampled_from([None, None, 1, 2])))
    for _ in range(min(draw(st.sampled_from([1, 2, 2, 2, 3, 3, 4, MAX_STEPS])), max_steps)):
        usable = [n for n, shape in enumerate(shapes) if 0 < math.prod(shape) <= MAX_SIZE]
        usable = [n for n in usable if 0 < len(shapes[n]) <= MAX_RANK]
        # Mostly the newest value, for deep patterns; sometimes an older one, for shared values.
        main = usable[-2:][-draw(st.sampled_from([1, 1, 1, 1, 0]))]
        other = draw(st.sampled_from(usable)) if draw(st.sampled_from([False, False, False, True])) else None
        kind = draw(st.sampled_from(kinds))
        function = kind(draw, shapes[main])
        if (traced := _shapes_of(function, shapes[main], dtype)) is not None:
            own = [(len(shapes), shape) for shape in traced[0] if other is None]
            step = Step(kind.__name__, function, main, other)
            program = replace(program, arguments=(*program.arguments, *own), steps=(*program.steps, step))
            shapes.append(traced[1])
    return program


def _shapes_of(function, shape, dtype):
    """Those of the operands that a step asks for, and of its result. None if it cannot take `dtype`."""
    asked = {}

    def other(*shape):
        asked[shape] = None
        return jnp.zeros(shape, dtype)

    try:
        with warnings.catch_warnings(action="error"):
            result = jax.make_jaxpr(lambda x: function(x, other))(spec(*shape, dtype=dtype)).out_avals[0]
    except Exception:
        if dtype == "float32":  # every step is written for it
            raise
        return None
    # A float cut down to an integer would make a whole unit of a rounding error.
    return None if dtype == "int32" and is_differentiable(result) else (list(asked), result.shape)


def with_tangents(fn):
    def step(*args):
        return jax.jvp(fn, args, tuple(1 - arg for arg in args))

    return step


@dataclass(frozen=True)
class Case:
    """A program, the transformations around it, where graphopt stands among them, and its arguments."""

    program: Program
    # Innermost first: "grad", "jvp" or "vmap", and "optimize" once.
    layers: tuple
    # "plain"; "tied", with few different values; or "special", with NaNs, infinities and signed zeros.
    values: str
    options: Options
    seed: int

    @property
    def has_x64(self):
        """For the steps that have 64-bit indices to offer."""
        return self.seed % 2 == 0 and any(step.name == "odd_indices" for step in self.program.steps)

    @property
    def is_crowded(self):
        """Whether to take even its few temporaries for too many, so that it is run in blocks."""
        return self.seed % 3 == 0

    def _batch_axes(self, level):
        rng = random.Random(self.seed + level)
        return (rng.choice([0, -1]), *(rng.choice([None, 0, -1]) for _ in self.program.arguments[1:]))

    def function(self, optimized):
        def fn(*args):
            return self.program(*args)

        for level, layer in enumerate(self.layers):
            if layer == "vmap":
                fn = jax.vmap(fn, self._batch_axes(level))
            elif layer != "optimize":
                fn = {"grad": with_gradients, "jvp": with_tangents}[layer](fn)
            elif optimized:
                fn = jit_with(fn, self.options)
        return fn

    @property
    def args(self):
        shapes = [shape for _, shape in self.program.arguments]
        for level in (level for level, layer in enumerate(self.layers) if layer == "vmap"):
            pairs = zip(shapes, self._batch_axes(level), strict=True)
            shapes = [{None: shape, 0: (2, *shape), -1: (*shape, 2)}[axis] for shape, axis in pairs]
        return [self._array(shape, self.seed + number) for number, shape in enumerate(shapes)]

    def _array(self, shape, seed):
        array = rand(*shape, dtype=jnp.dtype(self.program.dtype), seed=seed)
        if self.values == "tied":
            return np.asarray(np.round(array) if is_differentiable(array) else array % 3, array.dtype)
        return with_special_values(array, seed) if self.values == "special" and seed % 2 else array

    def __repr__(self):
        options, steps = self.options, " -> ".join(step.name for step in self.program.steps)
        return (
            f"{steps}, in {self.program.dtype} on {self.values} values, under {' then '.join(self.layers)}, "
            f"with numerics={options.numerics!r}, deterministic={options.deterministic}"
            + (", with 64-bit types" if self.has_x64 else "")
            + (", for a GPU" if options.target else "")
        )


_LAYERS = [(), (), (), (), (), ("grad",), ("grad",), ("grad",), ("vmap",), ("vmap",), ("jvp",), None]


@st.composite
def cases(draw, max_steps=MAX_STEPS, kinds=STEPS):
    dtype = draw(st.sampled_from(["float32"] * 7 + ["int32", "bfloat16", "complex64"]))
    layers = draw(st.sampled_from(_LAYERS))
    if layers is None:
        layers = draw(st.tuples(*[st.sampled_from(["grad", "vmap", "jvp"])] * 2))
    layers = [layer for layer in layers if dtype != "int32" or layer == "vmap"]
    layers.insert(len(layers) - draw(st.integers(0, len(layers))), "optimize")

    values = draw(st.sampled_from(["plain", "plain", "plain", "tied", "special"]))
    # Only "strict" keeps every NaN, and "fast" may spread them.
    levels = ["strict", "default"] if values == "special" else ["default", "default", "fast"]
    numerics, seed = draw(st.sampled_from(levels)), draw(st.integers(1, 2**16))
    # With some candidates off, those that would otherwise always lose get their turn.
    share, names = draw(st.sampled_from([0, 0.3, 0.6])), rewrites.catalog().candidate_names
    off = (name for name in names if random.Random(f"{name}{seed}").random() < share)
    target = draw(st.sampled_from([None, None, None, SOME_GPU]))
    deterministic = draw(st.sampled_from([False] * 7 + [True]))
    # Without these, deterministic=True rightly warns.
    needed = {"scatter_in_fixed_order", "pooling_gradient_in_fixed_order"} if deterministic else set()
    options = Options(numerics, "always", frozenset(off) - needed, target=target, deterministic=deterministic)
    # Where a NaN may become a number, a later step could tell, and then anything might follow.
    longest = 1 if (values, numerics) == ("special", "default") else max_steps
    return Case(draw(programs(dtype, longest, kinds)), tuple(layers), values, options, seed)
