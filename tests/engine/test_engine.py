"""The engine, on small rules of its own."""

import functools
from dataclasses import replace

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import pytest
from jax import lax

from graphopt import pipeline
from graphopt.engine.failures import GraphoptWarning
from graphopt.engine.options import Options
from graphopt.engine.patterns import Op, Var
from graphopt.engine.rules import Catalog, Replacement, candidate, require, rule
from graphopt.engine.simplify import NoFixedPointError
from graphopt.engine.target import CPU
from graphopt.ir.capture import capture
from graphopt.ir.printing import source_line
from graphopt.ir.subgraph import Subgraph
from graphopt.rewrites.indexing.blockwise import Blockwise
from graphopt.rewrites.streaming.reading import Reader
from tests.support import applied, assert_close, rand, spec

X = rand(4, 5)


def run(fn, *rules, args=(X,), target=CPU, **options):
    return pipeline.run(jax.make_jaxpr(fn)(*args), Options(**options), target, catalog=Catalog(rules))


def ops_of(outcome):
    return [node.op for graph in capture(outcome.jaxpr).walk() for node in graph.schedule()]


@rule(Op("neg", Op("neg", Var("x"))), numerics="strict")
def double_negation(x):
    return Replacement(lambda a: a, [x], "two negations cancel")


@rule(Op("add", Var("x"), Op("neg", Var("y"))), numerics="default")
def add_negation(x, y):
    require(x.ndim == 2, "only for matrices")
    return Replacement(lambda a, b: a - b, [x, y], "one operation, not two")


@rule(Op("mul", Var("x"), Var("x")), numerics="strict")
def squaring(x):
    return Replacement(lax.square, [x], "a square")


def test_rules_run_to_a_fixed_point():
    outcome = run(lambda x: jnp.sin(x) + lax.neg(lax.neg(-x)), double_negation, add_negation)
    assert ops_of(outcome) == ["sin", "sub"]
    assert_close(jex.jaxpr_as_fun(outcome.jaxpr)(X), [jnp.sin(X) - X])


def test_only_commutative_operations_match_either_way_round():
    assert ops_of(run(lambda x: -x + jnp.sin(x), add_negation)) == ["sin", "sub"]
    one_way = replace(add_negation, pattern=Op("sub", Var("x"), Op("neg", Var("y"))))
    assert not run(lambda x: -x - jnp.sin(x), one_way).applied


def test_a_guard_that_refuses_one_order_gets_the_other():
    outcome = run(lambda x, s: lax.add(-s, -x), add_negation, args=(X, X[0, 0]))
    assert len(outcome.applied) == 1 and not outcome.declined


def test_a_repeated_name_needs_the_same_value_which_merging_can_reveal():
    assert not run(lambda x: jnp.sin(x) * jnp.cos(x), squaring).applied
    assert ops_of(run(lambda x: jnp.sin(x) * jnp.sin(x), squaring)) == ["sin", "square"]


def test_stateful_operations_are_never_merged():
    def fn(x):
        return lax.rng_uniform(0.0, 1.0, x.shape) - lax.rng_uniform(0.0, 1.0, x.shape) + x * x

    assert ops_of(run(fn, squaring)).count("rng_uniform") == 2


def test_an_untouched_program_is_handed_back_as_it_came():
    jaxpr = jax.make_jaxpr(lambda x: jnp.sin(x) + jnp.sin(x))(X)
    assert pipeline.run(jaxpr, Options(), CPU).jaxpr is jaxpr


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ({"args": (X[0],)}, "only for matrices"),
        ({"numerics": "strict"}, 'needs numerics="default"'),
        ({"disable": frozenset(["add_negation"])}, "disable="),
        ({"target": replace(CPU, partitioned=True)}, "shard_map"),
    ],
)
def test_a_refusal_is_reported_with_its_reason(how, reason):
    outcome = run(lambda x: x + -x, add_negation, **how)
    assert not outcome.applied
    assert reason in outcome.declined[0].reason


def test_replacements_inherit_the_source_line():
    def fn(x):
        return x * x

    outcome = run(fn, squaring)
    line = fn.__code__.co_firstlineno + 1
    assert outcome.applied[0].source == f"test_engine.py:{line}"
    assert [source_line(node) for node in capture(outcome.jaxpr).nodes] == [(__file__, line)]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
        lambda f: lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
        lambda f: lambda x: lax.cond(x[0, 0] > 0, f, f, x),
        lambda f: jax.grad(lambda x: jax.checkpoint(lambda y: jnp.sin(f(y)).sum())(x)),
        lambda f: jax.jit(f, in_shardings=jax.device_put(X).sharding),
        lambda f: jax.shard_map(
            f, mesh=jax.sharding.Mesh(jax.devices("cpu"), "d"), in_specs=jax.P("d"), out_specs=jax.P("d")
        ),
    ],
    ids=["scan", "while", "cond", "remat", "jit", "shard_map"],
)
def test_rules_apply_inside_bodies(wrap):
    fn = wrap(lambda x: x * x)
    outcome = run(fn, squaring)
    assert "square" in ops_of(outcome)
    assert_close(jax.jit(jex.jaxpr_as_fun(outcome.jaxpr))(X), [jax.jit(fn)(X)])


@rule(Op("square", Var("x")), numerics="strict")
def unsquaring(x):
    return Replacement(lambda a: a * a, [x], "a product")


@rule(Op("sin", Var("x")), numerics="strict")
def growing(x):
    return Replacement(lambda a: jnp.sin(a + 0), [x], "never settles")


@rule(Op("sin", Var("x")), numerics="strict")
def wrong_shape(x):
    return Replacement(lambda a: a.T, [x], "is faulty")


@rule(Op("sin", Var("x")), numerics="strict")
def raising(x):
    raise KeyError("oops")


def test_rules_that_undo_each_other_are_named():
    with pytest.raises(NoFixedPointError, match="squaring -> unsquaring -> squaring"):
        run(lambda x: x * x, squaring, unsquaring)


@pytest.mark.parametrize(
    ("faulty", "error"), [(growing, NoFixedPointError), (wrong_shape, TypeError), (raising, KeyError)]
)
def test_a_faulty_rule_is_skipped_with_one_warning_unless_strict(faulty, error, monkeypatch):
    def fn(x):
        return jnp.sin(jnp.sin(x * x))

    with pytest.raises(error):
        run(fn, faulty)
    monkeypatch.delenv("GRAPHOPT_STRICT")
    with pytest.warns(GraphoptWarning, match=faulty.name) as warned:
        outcome = run(fn, faulty, squaring)
    assert len(warned) == 1
    assert "square" in ops_of(outcome)
    assert_close(jex.jaxpr_as_fun(outcome.jaxpr)(X), [fn(X)])


@pytest.fixture
def ten_seconds_each(prices):
    prices.update(sin=10.0, cos=10.0, tan=2.0, sinh=5.0, cosh=9.5, asinh=11.0, atan=13.0)


def offering(name, pattern, build):
    return replace(candidate(pattern, numerics="strict")(lambda x: Replacement(build, [x], "")), name=name)


SIN, BOTH = Op("sin", Var("x")), Op("cos", Op("sin", Var("x")))


def winners(fn, *rules, **options):
    return [entry.rule for entry in run(fn, *rules, **options).applied]


def test_the_cheapest_candidate_wins_and_the_others_say_why(ten_seconds_each):
    outcome = run(jnp.sin, offering("slow", SIN, jnp.sinh), offering("quick", SIN, jnp.tan))
    ((won,), (lost,)) = outcome.applied, outcome.declined
    assert (won.rule, won.estimate.before, won.estimate.after) == (
        "quick",
        pytest.approx(10),
        pytest.approx(2),
    )
    assert (lost.rule, lost.reason) == ("slow", "quick is estimated to be faster")


def test_the_original_wins_close_calls_unless_told_otherwise(ten_seconds_each):
    marginal = offering("marginal", SIN, jnp.cosh)
    assert winners(jnp.sin, marginal) == []
    assert winners(jnp.sin, marginal, select="always") == ["marginal"]


def test_nothing_is_chosen_for_a_target_with_no_cost_model(ten_seconds_each):
    assert winners(jnp.sin, offering("quick", SIN, jnp.tan), target=replace(CPU, platform="tpu")) == []


@pytest.mark.parametrize(("fused", "expected"), [(lax.asinh, "fused"), (lax.atan, "part")])
def test_a_fused_candidate_must_beat_the_best_treatment_of_its_parts(fused, expected, ten_seconds_each):
    rules = offering("part", SIN, jnp.tan), offering("fused", BOTH, fused)
    assert winners(lambda x: jnp.cos(jnp.sin(x)), *rules) == [expected]


def test_a_candidate_gets_no_credit_for_work_that_others_still_need(ten_seconds_each):
    def fn(x):
        inner = jnp.sin(x)
        return jnp.cos(inner), inner

    assert winners(fn, offering("fused", BOTH, lax.asinh)) == []


def sibling_sines(x, site):
    """Every sine of an array of this shape, at once."""
    sines = [user for user in SINES if user.output.is_used]
    if len(sines) < 2 or site.node is not sines[0]:
        return None
    operands, results = [node.inputs[0] for node in sines], [node.output for node in sines]

    def build(*arrays):
        half = lax.optimization_barrier(jnp.tan(lax.optimization_barrier(jnp.stack(arrays)) / 2))
        return lax.optimization_barrier(tuple(2 * half / (1 + half**2)))

    return Replacement(build, operands, "at once", replaces=results)


SINES = []


@rule(SIN, numerics="strict")
def note_sines(x, site):
    SINES.extend([site.node] * (site.node not in SINES))


def merged(fn, *rules):
    SINES.clear()
    together = candidate(SIN, numerics="default")(sibling_sines)
    outcome = run(fn, note_sines, together, *rules)
    assert_close(jex.jaxpr_as_fun(outcome.jaxpr)(X), [fn(X)])
    return [entry.rule for entry in outcome.applied]


def test_siblings_are_replaced_together_though_one_is_used_before_the_other_has_its_operand(ten_seconds_each):
    assert merged(lambda x: jnp.exp(jnp.sin(x)) + jnp.sin(jnp.tanh(x) * 2)) == ["sibling_sines"]


def test_values_that_depend_on_each_other_are_not_replaced_together(ten_seconds_each):
    assert merged(lambda x: jnp.sin(jnp.tanh(jnp.sin(x)))) == []


def test_an_offer_between_two_siblings_is_priced_again_on_their_replacement(ten_seconds_each):
    rewritten = offering("by_exp", Op("cos", Var("x")), lambda a: jnp.exp(1j * a).real)
    assert merged(lambda x: jnp.cos(jnp.sin(x)) + jnp.sin(2 * x), rewritten)[:2] == [
        "sibling_sines",
        "by_exp",
    ]


def test_a_node_with_several_results_is_replaced_whole():
    @rule(Op("split", Var("x")), numerics="strict")
    def split_as_slices(x):
        return Replacement(lambda a: (a[:2], a[2:]), [x], "slices")

    assert ops_of(run(lambda x: jnp.split(x, 2)[1], split_as_slices)) == ["slice"]


def test_a_required_candidate_wins_whatever_it_costs(ten_seconds_each):
    @candidate(SIN, numerics="strict")
    def demanded(x):
        return Replacement(lax.atan, [x], "an option demands it", required=True)

    assert winners(jnp.sin, demanded) == ["demanded"]


def test_rules_do_not_each_follow_a_residual_stream_back_to_its_start(monkeypatch):
    def layers(x):
        return functools.reduce(lambda y, _: jnp.tanh(y @ y) + y, range(100), x)

    searches = (Reader, "read"), (Blockwise, "leading_to"), (Subgraph, "leading_to")
    for owner, name in searches:
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    assert not applied(layers, spec(256, 256))
