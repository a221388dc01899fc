"""Operations that copy one array several times become broadcasts, which later rules can see through."""

import math

from graphopt.engine.patterns import Op, Var
from graphopt.engine.rules import Replacement, Site, require, rule
from graphopt.ir.graph import Value
from graphopt.rewrites.broadcast.view import NO_GAIN, Run, expand


@rule(Op("tile", Var("x")), numerics="strict")
def tile_as_broadcast(x: Value, site: Site) -> Replacement:
    """tile(x, reps)  ->  reshape(broadcast(x))"""
    pairs = zip(site.node.params["reps"], x.shape, strict=True)
    return _as_view(
        x, [run for count, size in pairs for run in (Run(int(count), True), Run(size, False))], site
    )


@rule(Op(["concatenate", "stack"], Var("x"), Var("x")), numerics="strict")
def concatenation_as_broadcast(x: Value, site: Site) -> Replacement | None:
    """concatenate([x, x, ...])  ->  reshape(broadcast(x))"""
    node = site.node
    if any(part is not x for part in node.inputs):
        return None
    require(
        site.options.numerics != "strict" or x.dtype.kind != "c",
        "XLA would sum complex copies by multiplying, which makes NaN of an infinity",
    )
    axis = node.params["dimension" if node.op == "concatenate" else "axis"]
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    return _as_view(x, [Run(before, False), Run(len(node.inputs), True), Run(after, False)], site)


def _as_view(x: Value, runs: list[Run], site: Site) -> Replacement:
    result = site.node.output
    reason = f"the {result.size // x.size} copies stay a view of one; {NO_GAIN}"
    # jnp joins the indices of `x[i, i]` like this by itself.
    routine = site.node.op == "concatenate" and x.dtype.kind in "iu" and x.shape[-1] == 1 < result.shape[-1]
    return Replacement(lambda array: expand(array, runs, result.shape), [x], reason, incidental=routine)
