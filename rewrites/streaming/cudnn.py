"""cuDNN's attention as the back end of a plan, on any NVIDIA GPU since Ampere."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import jax
from jax import Array

from graphopt import compat
from graphopt.engine.rules import require
from graphopt.ir.capture import capture
from graphopt.ir.emit import call
from graphopt.ir.graph import Value
from graphopt.rewrites.precision import HALF_TYPES, DType
from graphopt.rewrites.streaming import arrays
from graphopt.rewrites.streaming.arrays import Named
from graphopt.rewrites.streaming.attention import Attention
from graphopt.rewrites.streaming.indices import letters
from graphopt.rewrites.streaming.program import Passes
from graphopt.rewrites.streaming.reading import MOVING

IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"
# The batch and the heads are each an axis of a CUDA grid.
_MAX_GRID = 65535
# Only Hopper takes wider heads, and there the generated kernel does too.
_MAX_WIDTH = 128


@dataclass(frozen=True)
class CudnnCall:
    passes: Passes
    attention: Attention
    # The axes that make up cuDNN's batch, its heads of keys, and the queries' heads that share one of those.
    batch: str
    heads: str
    group: str
    window: int | None

    @classmethod
    def of(cls, passes: Passes, attention: Attention, replaced: Sequence[Value]) -> Self:
        sizes, given = dict(passes.sizes), attention.operands.values()
        dtype = attention.operands["q"].dtype
        is_half = dtype in HALF_TYPES and all(each.op == "array" and each.dtype == dtype for each in given)
        require(is_half, "cuDNN takes only half types")
        require(all(_ends_as(dtype, value) for value in replaced), f"cuDNN's results are only {dtype}")
        widths = {f.size for each in given for own in each.detail[1] for f in own if f.at == "d"}
        is_supported = len(widths) == 1 and max(widths) % 8 == 0 and max(widths) <= _MAX_WIDTH
        require(is_supported, f"cuDNN needs heads of one width, a multiple of 8 up to {_MAX_WIDTH}")
        require(sizes["i"] % 2 == sizes["j"] % 2 == 0, "cuDNN needs even lengths")
        low, high = attention.band
        is_causal = high == 1 and (low or 0) < high and sizes["i"] == sizes["j"]
        require(is_causal or low is high is None, "cuDNN's masks are causal, on a square matrix")

        lacking = set(sizes).difference("ij", attention.operands["k"].axes, attention.operands["v"].axes)
        summed = {
            frozenset(sizes).difference("i", letters(output.dimensions))
            for role, output in zip(attention.roles, passes.outputs, strict=True)
            if role in ("dk", "dv")
        } or {frozenset(lacking)}
        require(len(summed) == 1 and max(summed) <= lacking, "its gradients are summed unlike cuDNN's")
        order = "".join(dict.fromkeys([*letters(attention.operands["q"].detail[1]), *sizes]))
        before, after = (
            "".join(a for a in side if a not in {*max(summed), *"jd"}) for side in order.split("i")
        )
        group = "".join(axis for axis in order if axis in max(summed))
        counts = (math.prod(sizes[axis] for axis in axes) for axes in (before, after + group))
        require(max(counts) <= _MAX_GRID, f"cuDNN takes up to {_MAX_GRID:,} examples and heads")
        return cls(passes, attention, before, after, group, None if low is None else 1 - low)

    def __call__(self, *arguments: Array) -> list[Array]:
        graph = capture(jax.make_jaxpr(self._results)(*arguments))
        for node in graph.nodes:
            node.primitive = compat.on_one_device(node.primitive)
            node.op = node.primitive.name
        return call(graph, *arguments)

    def _results(self, *arguments: Array) -> list[Array]:
        given, sizes = dict(zip(self.passes.arguments, arguments, strict=True)), dict(self.passes.sizes)
        operands = {
            name: self._merged(arrays.read(given[each.detail[0]], each.detail[1]), name, sizes)
            for name, each in self.attention.operands.items()
        }
        qkv = [operands[name] for name in "qkv"]
        if "g" in operands:
            out, pullback = jax.vjp(self._attend, *qkv)
            results = dict(zip(("out", "dq", "dk", "dv"), (out, *pullback(operands["g"])), strict=True))
        else:
            results = {"out": self._attend(*qkv)}
        found = []
        for role, output in zip(self.attention.roles, self.passes.outputs, strict=True):
            axes = "".join(self._dimensions(role))
            split = results[role].reshape([sizes.get(axis, -1) for axis in axes])
            found.append(output.assembled([Named(split, axes)]))
        return found

    def _attend(self, q: Array, k: Array, v: Array) -> Array:
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            scale=self.attention.scale,
            is_causal=self.attention.band[1] is not None,
            local_window_size=None if self.window is None else (self.window - 1, 0),
            implementation=IMPLEMENTATION,
        )

    def _dimensions(self, name: str) -> tuple[str, str, str, str]:
        if name in ("k", "v", "dk", "dv"):
            return self.batch, "j", self.heads, "d"
        return self.batch, "i", self.heads + self.group, "d"

    def _merged(self, operand: Named, name: str, sizes: Mapping[str, int]) -> Array:
        *leading, _ = dimensions = self._dimensions(name)
        shape = [math.prod(sizes[axis] for axis in axes) for axes in leading]
        return operand.along("".join(dimensions), sizes).reshape(*shape, -1)


def _ends_as(dtype: DType, value: Value) -> bool:
    """Whether it is of that type, or is only moved about before it is rounded to it."""
    if value.dtype == dtype or value.output_slots:
        return value.dtype == dtype
    return all(
        user.op in {*MOVING, "convert_element_type", "reshape", "squeeze"} and _ends_as(dtype, user.output)
        for user in value.users
    )
