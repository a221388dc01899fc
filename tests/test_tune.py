"""`graphopt.tune`, with a scripted clock that looks at the arrays that it is given."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import graphopt
from graphopt import compat, rewrites
from graphopt.engine.patterns import Op, Var
from graphopt.engine.rules import Catalog, Replacement, candidate
from graphopt.measuring import cache, meter
from tests.cli.support import command, write

pytestmark = pytest.mark.cpu

SEVENS = np.full((300, 300), 7, np.float32)


@candidate(Op("sin", Var("x")), numerics="default")
def another_way(x):
    """Its second variant is the costlier to the model, and the quicker on sevens."""
    yield Replacement(jnp.tan, [x], "first")
    yield Replacement(lambda x: jnp.sinh(jnp.tan(x)), [x], "second")


@pytest.fixture(autouse=True)
def seen(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(rewrites, "catalog", lambda: Catalog([replace(another_way, family="test")]))
    found = []

    def seconds(program):
        names = {eqn.primitive.name for eqn in compat.equations(program.jaxpr)}
        found.append(program.arrays)
        is_sevens = program.arrays is not None and any(np.all(each == 7) for each in program.arrays)
        return 2.0 if "sin" in names else 1.0 if is_sevens and "sinh" in names else 3.0

    monkeypatch.setattr(meter, "_time", lambda programs, *_: {k: seconds(v) for k, v in programs.items()})
    return found


def reasons(fn, *args):
    cache._caches.clear()  # as in a new process
    return [
        entry.reason for entry in graphopt.explain(graphopt.optimize(fn, select="measure"), *args).applied
    ]


def test_it_replaces_times_that_were_taken_on_made_up_inputs_and_tries_every_variant(seen):
    assert reasons(jnp.sin, SEVENS) == []
    assert [entry.reason for entry in graphopt.tune(jnp.sin, SEVENS).applied] == ["second"]
    seen.clear()
    assert reasons(jnp.sin, SEVENS) == ["second"] and not seen


@pytest.mark.parametrize("fn", [jnp.sin, graphopt.optimize(jnp.sin)], ids=["plain", "optimised"])
def test_the_headline_is_what_was_measured(fn):
    report = graphopt.tune(fn, SEVENS)
    assert "The whole function (measured): 2 s -> 1 s, 2x faster" in report.to_text()
    whole = json.loads(report.to_json())["whole"]
    assert (whole["measured_before"], whole["measured_after"]) == (2, 1)


def test_the_headline_is_an_estimate_where_only_a_part_was_measured():
    report = graphopt.tune(lambda x: jnp.exp(graphopt.optimize(jnp.sin)(x)), SEVENS)
    assert report.applied and "The whole function (estimated)" in report.to_text()


@dataclass(frozen=True)
class Tiled:
    """Stands for a kernel, whose second variant is the quick one."""

    function: Callable = jnp.tan

    def seconds(self, bandwidth):
        return 0.0

    def variants(self):
        return map(Tiled, (jnp.cosh, jnp.sinh, jnp.cos))


def test_a_kernel_s_variants_are_timed_only_by_tuning(monkeypatch, seen):
    @candidate(Op("sin", Var("x")), numerics="default")
    def by_kernel(x):
        return Replacement(lambda kernel, x: kernel.function(x), [x], "", template=(), kernel=Tiled())

    def lowered():
        cache._caches.clear()
        return graphopt.optimize(lambda x: jnp.sin(x), select="measure").lower(SEVENS).as_text()

    monkeypatch.setattr(rewrites, "catalog", lambda: Catalog([replace(by_kernel, family="test")]))
    assert "stablehlo.sine" in lowered() and len(seen) <= 4
    graphopt.tune(jnp.sin, SEVENS)
    seen.clear()
    assert "sinh" in lowered() and not seen


def in_a_scan(x):
    return lax.scan(lambda c, row: (c, jnp.sin(row + c)), 4.0, jnp.stack([x, x - 4]), reverse=True)[1]


def in_a_while(x):
    return lax.while_loop(lambda c: c[0] < x[0, 0], lambda c: (c[0] + 1, jnp.sin(c[1])), (0.0, x))[1]


def in_a_branch(x):
    return lax.cond(x[0, 0] > 0, lambda y: jnp.sin(y / 2), jnp.cos, 2 * x)


@pytest.mark.parametrize("fn", [in_a_scan, in_a_while, in_a_branch])
def test_an_operation_is_timed_on_the_values_that_reach_it(fn):
    assert reasons(fn, SEVENS) == []
    graphopt.tune(fn, SEVENS)
    assert reasons(fn, SEVENS) == ["second"]


def test_a_tuned_script_needs_no_timing_when_it_is_run(project, seen):
    lines = "import jax, numpy", "f = jax.jit(lambda a, b: jax.numpy.sin(b) @ a, donate_argnums=1)"
    write("train.py", "\n".join([*lines, "f(numpy.ones((300, 300)), jax.numpy.full((300, 300), 7.0, 'f'))"]))
    result = command("tune", "--json", "train.py", "--epochs", "1")
    assert [entry["reason"] for entry in json.loads(result.stdout)["calls"][0]["applied"]] == ["second"]
    seen.clear()
    with graphopt.install(select="measure"):
        text = jax.jit(lambda a, b: jnp.sin(b) @ a).lower(SEVENS, SEVENS).as_text()
    assert "sinh" in text and not seen


def test_nothing_is_donated():
    x = jnp.array(SEVENS)
    graphopt.tune(graphopt.optimize(jnp.sin, donate_argnums=0), x)
    assert not x.is_deleted()


def test_what_cannot_be_tuned_is_refused(monkeypatch, capsys):
    with pytest.raises(ValueError, match=r"no side effects, and it has debug_"):
        graphopt.tune(lambda x: jax.debug.print("ran {}", x[0, 0]), SEVENS)
    assert "ran" not in capsys.readouterr().out
    monkeypatch.setenv("GRAPHOPT_CACHE_PINNED", "1")
    with pytest.raises(ValueError, match="GRAPHOPT_CACHE_PINNED"):
        graphopt.tune(jnp.sin, SEVENS)
