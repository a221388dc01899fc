"""`graphopt.explain`."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.extend.core as jex

from graphopt import compat, flat_call, overrides, pipeline, region
from graphopt.compat import Jaxpr, shardy
from graphopt.cost.model import Model, predict
from graphopt.engine import shards
from graphopt.engine import target as targets
from graphopt.engine.options import Options, check_choice
from graphopt.engine.propagation import Partitioning
from graphopt.engine.target import Target
from graphopt.ir.capture import capture
from graphopt.report import pricing
from graphopt.report.pricing import UNPRICED, Pricing, by_line_and_kind
from graphopt.report.provenance import Provenance, Surroundings
from graphopt.report.record import Entry, Whole
from graphopt.report.views import Report

_TOP_LEVEL = Surroundings()


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports the rewrites that graphopt applies to `fn(*args, **kwargs)`, and those it declines.

    `fn` is traced and not run, so arguments may be `jax.ShapeDtypeStruct`s. If it is optimised, or calls
    optimised functions (as `jax.grad` of one does), the report covers those, each with its own options.
    Otherwise it says what `graphopt.optimize(fn)` would do.
    """
    return _explain(fn, args, kwargs)


def explain_for(target: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """As `explain`, for a device that you need not have: "cpu", "h100" or "h200"."""
    check_choice("target", target, targets.BY_NAME)
    with overrides.changing(lambda options: replace(options, target=targets.BY_NAME[target])):
        return _explain(fn, args, kwargs)


def _explain(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
    name = getattr(fn, "__name__", None)
    if not isinstance(fn, jax.stages.Wrapped) and flat_call.has_own_jit(fn):
        (fn, args), kwargs = flat_call.of_arrays(fn, args, kwargs), {}
    traced = (fn if isinstance(fn, jax.stages.Wrapped) else compat.jit(fn)).trace(*args, **kwargs)
    traced = getattr(traced, "traced", traced)  # `nnx.jit` wraps JAX's
    jaxpr = compat.drop_dead_code(compat.lowerable_jaxpr(traced))
    target = target_of(
        jaxpr, (args, kwargs), compat.declared_shardings(traced), shardy.traced_shardings(traced)
    )
    arguments = compat.open_jaxpr(traced.jaxpr).debug_info.arg_names or ()
    return explain_program(name or traced.fun_name, jaxpr, target, arguments)


def explain_program(name: str, jaxpr: Jaxpr, target: Target, arguments: Sequence[str] = ()) -> Report:
    parts = list(_regions(jaxpr, arguments, target, None, _TOP_LEVEL))
    if not parts:
        return explain_region(name, jaxpr, Options(), target, arguments)
    reports = [report for report, _ in parts]
    return Report(
        function=name,
        target=reports[0].target,
        applied=[entry for part in reports for entry in part.applied],
        declined=[entry for part in reports for entry in part.declined] + _outside_regions(jaxpr, target),
        remaining=by_line_and_kind(each for part in reports for each in part.remaining),
        regions=[drawn for part in reports for drawn in part.regions],
        workarounds=[entry for part in reports for entry in part.workarounds],
        whole=_whole(jaxpr, parts, target),
    )


def _whole(jaxpr: Jaxpr, parts: Sequence[tuple[Report, int]], target: Target) -> Whole | None:
    """The program as written, less what each region saves each time that it runs."""
    wholes = [(report.whole, runs) for report, runs in parts if report.whole]
    if len(wholes) < len(parts):
        return None
    if wholes[0][0].measured_before is not None and _is_one_region(jaxpr):
        return wholes[0][0]
    options = next(filter(None, (region.options_of(eqn.primitive) for eqn in compat.equations(jaxpr))))
    if target.partitioned:
        regions = {eqn.primitive for eqn in compat.equations(jaxpr) if region.options_of(eqn.primitive)}
        jaxpr = shards.per_shard(jaxpr, target.partitioning, regions)
    price = predict(jaxpr, (overrides.effective(options).target or target).rates)
    seconds = price.seconds - sum(runs * (each.seconds_before - each.seconds_after) for each, runs in wholes)
    peak = price.peak_bytes - sum(each.peak_bytes_before - each.peak_bytes_after for each, _ in wholes)
    seconds = max(seconds, *(each.seconds_after for each, _ in wholes))
    return Whole(
        price.seconds, seconds, price.peak_bytes, max(peak, *(e.peak_bytes_after for e, _ in wholes))
    )


def _is_one_region(jaxpr: Jaxpr) -> bool:
    if len(jaxpr.eqns) != 1:
        return False
    [eqn] = jaxpr.eqns
    if eqn.primitive.name == "jit":
        return _is_one_region(eqn.params["jaxpr"])
    return region.options_of(eqn.primitive) is not None


def explain_region(
    name: str,
    jaxpr: Jaxpr,
    options: Options,
    target: Target,
    arguments: Sequence[str] = (),
    around: Surroundings = _TOP_LEVEL,
) -> Report:
    outcome = region.rewrite(jaxpr, options, target)
    target = overrides.effective(options).target or target
    if compat.name_of(jaxpr).endswith(compat.BACKWARD):
        around = replace(around, in_backward_pass=True)
    provenance = Provenance(outcome.history, around, _pricing(target))
    merged = {eqn.primitive for eqn in compat.equations(jaxpr) if region.options_of(eqn.primitive) == options}
    before, after = outcome.compared(jaxpr)
    drawn = provenance.region(name, arguments, capture(before, merged), outcome.graph)
    return Report(
        function=name,
        target=target.name if outcome.per_shard is None else f"one {target.name} of the mesh",
        applied=list(map(provenance.applied, outcome.applied)),
        declined=list(map(provenance.declined, outcome.declined)),
        remaining=by_line_and_kind(provenance.remaining(drawn)),
        regions=[drawn],
        workarounds=list(map(provenance.located, outcome.workarounds)),
        whole=pricing.whole(before, after, target.rates, outcome.times) if target.has_cost_model else None,
    )


def name_of(jaxpr: Jaxpr) -> str:
    return compat.name_of(jaxpr).replace(compat.BACKWARD, f" {compat.BACKWARD}")


def _pricing(target: Target) -> Pricing:
    return Pricing(Model(target.rates, inside_loop=target.inside_loop)) if target.has_cost_model else UNPRICED


def _regions(
    jaxpr: Jaxpr, arguments: Sequence[str], target: Target, enclosing: Options | None, around: Surroundings
) -> Iterator[tuple[Report, int]]:
    """Each region's report, and how often it runs."""
    names = dict(zip(map(id, compat.open_jaxpr(jaxpr).invars), arguments, strict=False))
    for eqn in jaxpr.eqns:
        if not (bodies := list(jex.jaxprs_in_params(eqn.params))):
            continue
        inside = around.inside(eqn.primitive.name, eqn.params, eqn.source_info)
        options = region.options_of(eqn.primitive)
        is_call = options is not None or eqn.primitive.name == "jit"
        passed = [names.get(id(operand), "") for operand in eqn.invars if is_call]
        if options is not None and options != enclosing:
            body = eqn.params["call_jaxpr"]
            yield explain_region(name_of(body), body, options, target, passed, inside), inside.runs or 1
        with pipeline.target_inside(eqn.primitive.name, eqn.params, target) as inner_target:
            for body in bodies:
                yield from _regions(body, passed, inner_target, options or enclosing, inside)


def _outside_regions(jaxpr: Jaxpr, target: Target) -> list[Entry]:
    reason = "it lies outside the optimised functions; put @graphopt.optimize on the caller"
    inside = filter(None, (region.options_of(eqn.primitive) for eqn in compat.equations(jaxpr)))
    # GRAPHOPT_DISABLE may name the user's own rules.
    own = tuple(dict.fromkeys(rule for each in inside for rule in each.rules))
    options = replace(overrides.effective(Options(rules=own)), select="model", rules=())
    if "all" in options.disable:
        return []
    outcome = pipeline.run(jaxpr, options, region.retargeted(target, options))
    missed = map(Provenance(outcome.history, _TOP_LEVEL).applied, outcome.applied)
    return [
        replace(each, reason=reason, after=None) for each in missed if not (each.incidental or each.follow_up)
    ]


def _sharding(argument: Any) -> Any:
    if isinstance(argument, jax.core.Tracer) or (isinstance(argument, jax.Array) and not argument.committed):
        return None
    return getattr(argument, "sharding", None)


def target_of(
    jaxpr: Jaxpr,
    arguments: Any,
    declared: Sequence[Any] = (),
    boundary: tuple[Sequence[Any], Sequence[Any]] | None = None,
) -> Target:
    """What jax.jit would compile for, given the shardings and meshes that the call involves."""
    placements = [
        *map(_sharding, jax.tree.leaves(arguments)),
        *declared,
        *map(_sharding, compat.consts_of(jaxpr)),
    ]
    for eqn in compat.equations(jaxpr):
        placements += [eqn.params.get("mesh"), eqn.params.get("sharding")]
        if eqn.primitive.name == "jit":
            placements += [*eqn.params["in_shardings"], *eqn.params["out_shardings"]]
    shardings = [each for each in placements if isinstance(each, jax.sharding.Sharding)]
    meshes = [each for each in placements if isinstance(each, jax.sharding.Mesh | jax.sharding.AbstractMesh)]
    partitioned = any(each.num_devices > 1 for each in shardings) or any(mesh.size > 1 for mesh in meshes)
    concrete = (
        each for each in shardings if not isinstance(getattr(each, "mesh", None), jax.sharding.AbstractMesh)
    )
    devices = [min(each.device_set, key=operator.attrgetter("id")) for each in concrete]
    devices += [
        mesh.devices.flat[0] for mesh in meshes if isinstance(mesh, jax.sharding.Mesh) and not mesh.empty
    ]
    device = devices[0] if devices else compat.default_device()
    target = targets.describe(platforms := [compat.lowering_platform(device)], device)
    if not partitioned:
        return target
    ins, outs = boundary or (list(map(_sharding, jax.tree.leaves(arguments))), [None] * len(jaxpr.out_avals))
    return replace(target, partitioned=True, partitioning=Partitioning(jaxpr, ins, outs, platforms))
