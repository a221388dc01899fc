"""The region primitive: it holds a jaxpr through every transformation, and rewrites it when lowered.

`grad`, `vmap` and the rest act on the original program and wrap their result in the same primitive. So
rules see the differentiated, batched program and know its target, and kernels need no derivative rules.
"""

import contextlib
import functools
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.extend.core as jex
import numpy as np
from jax.interpreters import mlir

from graphopt import compat, overrides, pipeline, residuals
from graphopt.compat import Jaxpr
from graphopt.engine import own_work, propagation
from graphopt.engine import target as targets
from graphopt.engine.failures import tolerate
from graphopt.engine.options import Options
from graphopt.engine.target import Target
from graphopt.report.watching import watchers
from graphopt.rewrites.indexing.races import warn_of_races

# One primitive for each set of options: as a parameter they would not reach JAX 0.10's backward regions.
_primitives: dict[Options, Any] = {}
_options: dict[Any, Options] = {}
_lock = threading.Lock()
_WIDE_TYPES = "complex128", "float64", "int64", "uint64"


def bind(closed: Jaxpr, options: Options) -> list[Any]:
    """Calls `closed` as a region. Tracers that it closes over become operands; arrays stay visible."""
    body, operands = compat.lift_consts(closed, compat.is_dynamic)
    compat.lower_for_each_device(primitive := _primitive(options))
    return compat.bind_call(primitive, body, *operands)


def around(closed: Jaxpr, options: Options) -> Jaxpr:
    """A program that calls `closed` as a region, made without tracing anything."""
    results = [jex.Var(aval) for aval in closed.out_avals]
    operands, params = compat.open_jaxpr(closed).invars, {"call_jaxpr": closed}
    call = jex.new_jaxpr_eqn(operands, results, _primitive(options), params, closed.effects)
    return compat.rebuild_jaxpr(closed, [call], results)


def occurs_in(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive in _options for eqn in compat.equations(jaxpr))


def options_of(primitive: Any) -> Options | None:
    """The options of a region, or None for any other primitive."""
    return _options.get(primitive)


def rewrite(
    jaxpr: Jaxpr, options: Options, target: Target, arrays: Sequence[Any] | None = None
) -> pipeline.Outcome:
    """A region nested in this one becomes part of it only if its options are the same."""
    outcome = _rewrite(jaxpr, options, target, arrays)
    if options.deterministic:
        checks_itself = [primitive for primitive, held in list(_options.items()) if held.deterministic]
        warn_of_races(outcome.jaxpr, options.target or target, skip=checks_itself)
    return outcome


def _rewrite(
    jaxpr: Jaxpr, options: Options, target: Target, arrays: Sequence[Any] | None = None
) -> pipeline.Outcome:
    same_options, options = _primitive(options), overrides.effective(options)
    if "all" in options.disable:
        return pipeline.Outcome(jaxpr, [], [])
    try:
        with own_work.leaving_as_written(), _widths_of(jaxpr):
            where = retargeted(target, options)
            return pipeline.run(jaxpr, options, where, also_inline=[same_options], arrays=arrays)
    except Exception as error:
        tolerate(error, "rewrites")
        return pipeline.Outcome(jaxpr, [], [])


def _widths_of(jaxpr: Jaxpr) -> contextlib.AbstractContextManager[Any]:
    """A function may enable 64 bits for a part of itself. Rules that redo that part must not narrow it."""
    if jax.config.values["jax_enable_x64"]:
        return contextlib.nullcontext()
    types = {getattr(var.aval, "dtype", None) for eqn in compat.equations(jaxpr) for var in eqn.outvars}
    is_wide = any(isinstance(each, np.dtype) and each.name in _WIDE_TYPES for each in types)
    return jax.enable_x64(True) if is_wide else contextlib.nullcontext()


def retargeted(target: Target, options: Options) -> Target:
    """The device that the options name, if they name one, in the circumstances of `target`."""
    kept = {name: getattr(target, name) for name in ("partitioned", "partitioning", "inside_loop")}
    return replace(options.target, **kept) if options.target else target


def _primitive(options: Options) -> Any:
    with _lock:
        if options not in _primitives:
            primitive = compat.call_primitive(
                "graphopt", functools.partial(_lower, options), functools.partial(residuals.adjust, options)
            )
            _primitives[options], _options[primitive] = primitive, options
        return _primitives[options]


def _lower(options: Options, ctx: Any, *operands: Any, call_jaxpr: Jaxpr, **_: Any) -> Any:
    def lowered(jaxpr: Jaxpr) -> Any:
        return mlir.lower_fun(jex.jaxpr_as_fun(jaxpr), multiple_results=True)(ctx, *operands)

    if propagation.is_asking():
        return lowered(call_jaxpr)
    device, split = compat.lowering_devices(ctx)
    target = targets.describe(ctx.platforms or ctx.module_context.platforms, device)
    if split > 1:
        target = replace(target, partitioned=True, partitioning=propagation.being_lowered(ctx))
    for watcher in watchers:
        watcher.lowered(call_jaxpr, options, target)
    failure: tuple[Exception, list[str]] | None = None
    while (outcome := rewrite(call_jaxpr, options, target)).applied:
        try:
            with compat.undone_on_failure(ctx):
                results = lowered(outcome.jaxpr)
            break
        except Exception as error:
            # Kernels are the likely cause, and the other rewrites are still worth having.
            suspects = _kernel_rules(outcome) or [entry.rule for entry in outcome.applied]
            failure = error, [*(failure[1] if failure else ()), *suspects]
            options = replace(options, disable=options.disable | set(_kernel_rules(outcome) or ["all"]))
    else:
        # If the original cannot be lowered either, the fault is the user's to see, and raises here.
        results = lowered(call_jaxpr)
    for watcher in watchers:
        watcher.rewritten(call_jaxpr, outcome, target)
    if failure is not None:
        tolerate(failure[0], f"rewrites ({', '.join(dict.fromkeys(failure[1]))})")
    return results


def _kernel_rules(outcome: pipeline.Outcome) -> list[str]:
    nodes = (node for graph in outcome.graph.walk() for node in graph.nodes) if outcome.graph else ()
    return [node.lineage[-1].rule for node in nodes if node.lineage and node.is_kernel]
