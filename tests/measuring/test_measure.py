"""`select="measure"` and its cache. The clock is scripted wherever a test depends on who is faster."""

import io
import json
import os
import stat
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import graphopt
from graphopt import pipeline
from graphopt.engine import target
from graphopt.engine.failures import GraphoptWarning
from graphopt.engine.options import Options
from graphopt.engine.patterns import Op, Var
from graphopt.engine.rules import Catalog, Replacement, candidate
from graphopt.ir.capture import capture
from graphopt.measuring import cache, excerpt, machine, meter
from tests.rewrites.convolution.drawn import depthwise
from tests.support import assert_close, rand

X = rand(4, 5)


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_CACHE_DIR", str(tmp_path / "my cache"))
    return tmp_path / "my cache" / "measurements.json"


class Clock:
    """Charges a program for each of its operations, and counts the programs that it is shown."""

    def __init__(self):
        self.prices, self.timed = {"sin": 10.0, "cos": 10.0, "tan": 2.0, "sinh": 5.0}, 0

    def __call__(self, programs, *_):
        self.timed += len(programs)
        return {
            name: self.price([node.op for node in capture(program.jaxpr).schedule()])
            for name, program in programs.items()
        }

    def price(self, ops):
        return self.prices.get(tuple(ops)) or sum(self.prices.get(op, 0.1) for op in ops)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(meter, "_time", Clock())
    return meter._time


@pytest.fixture(autouse=True)
def estimates(prices):
    prices.update(sin=10e-5, cos=10e-5, tan=11e-5, sinh=1e-5, cosh=5e-5)


def offering(name, pattern, build):
    return replace(candidate(pattern, numerics="strict")(lambda x: Replacement(build, [x], "")), name=name)


SIN = Op("sin", Var("x"))
# The cost model prefers the one that the clock finds slower.
RIVALS = offering("by_tan", SIN, jnp.tan), offering("by_sinh", SIN, jnp.sinh)


def run(fn, *rules, args=(X,)):
    cache._caches.clear()  # as in a new process
    here = target.describe(["cpu"], jax.devices("cpu")[0])
    return pipeline.run(jax.make_jaxpr(fn)(*args), Options(select="measure"), here, catalog=Catalog(rules))


def winners(fn, *rules, **options):
    return [entry.rule for entry in run(fn, *rules, **options).applied]


def test_nothing_is_timed_on_a_device_that_is_only_described(monkeypatch):
    (device, *_) = jax.devices("cpu")
    assert target.describe(["cpu"], device).device is device
    monkeypatch.setattr("jax._src.xla_bridge.backends", dict)
    assert target.describe(["cpu"], device).device is None


def test_the_fastest_candidate_wins_and_is_remembered(clock, stored, capsys):
    outcome = run(jnp.sin, *RIVALS)
    ((won,), (lost,)) = outcome.applied, outcome.declined
    assert (won.rule, won.estimate.before, won.estimate.after, won.estimate.measured) == (
        "by_tan",
        10,
        2,
        True,
    )
    assert lost.reason == "by_tan is measured to be faster"
    assert "graphopt: timing sin (f32[4,5])" in capsys.readouterr().err

    document = json.loads(stored.read_text())
    assert document["version"] == 1
    assert any(f"cpu | JAX {jax.__version__} | sin(f32[4,5])" in key for key in document["seconds"])
    clock.timed, clock.prices["tan"] = 0, 99.0
    assert winners(jnp.sin, *RIVALS) == ["by_tan"] and not clock.timed
    assert winners(jnp.sin, *RIVALS, args=(X[:2],)) == ["by_sinh"]


def test_the_original_is_kept_if_the_whole_function_is_faster_that_way(clock):
    clock.prices["tan", "exp"] = 50.0
    outcome = run(lambda x: jnp.exp(jnp.sin(x)), RIVALS[0])
    assert not outcome.applied and "whole function" in outcome.declined[0].reason


@pytest.mark.parametrize(("alone", "rivals"), [(2.0, RIVALS), (99.0, RIVALS[1:])])
def test_the_models_choice_is_kept_if_the_whole_function_is_faster_that_way(clock, alone, rivals):
    clock.prices |= {"tan": alone, "sinh": 20.0, ("sinh", "exp"): 1.0}
    assert winners(lambda x: jnp.exp(jnp.sin(x)), *rivals) == ["by_sinh"]


@pytest.mark.parametrize(("fused_seconds", "expected"), [(11.0, "fused"), (13.0, "by_tan")])
def test_a_fused_candidate_is_timed_against_the_best_treatment_of_its_parts(clock, fused_seconds, expected):
    clock.prices["cosh"] = fused_seconds
    fused = offering("fused", Op("cos", SIN), jnp.cosh)
    assert winners(lambda x: jnp.cos(jnp.sin(x)), RIVALS[0], fused) == [expected]


@pytest.mark.parametrize(
    ("cosh_seconds", "expected"), [(20.0, []), (4.0, ["by_cosh", "cosh_by_tan"])], ids=["loses", "wins"]
)
def test_a_site_inside_a_candidate_is_timed_only_once_that_has_won(clock, capsys, cosh_seconds, expected):
    clock.prices["cosh"] = cosh_seconds
    rules = offering("by_cosh", SIN, jnp.cosh), offering("cosh_by_tan", Op("cosh", Var("x")), jnp.tan)
    assert winners(jnp.sin, *rules) == expected
    assert ("timing cosh" in capsys.readouterr().err) == bool(expected)


def test_rivals_share_one_compiled_original(monkeypatch):
    compiled = []
    monkeypatch.setattr(meter.timing, "stopwatch", lambda *_: compiled.append(1) or (lambda: 1.0))
    monkeypatch.setattr(meter.Meter, "time_function", lambda *_: None)
    run(jnp.sin, *RIVALS)
    assert len(compiled) == 1 + len(RIVALS)


@pytest.mark.parametrize(("sin_seconds", "expected"), [(10.0, ["roomy"]), (2.5, [])])
def test_a_measured_gain_earns_the_memory_that_an_estimated_one_does(clock, prices, sin_seconds, expected):
    clock.prices |= {"sin": sin_seconds, "optimization_barrier": 0.0}
    clock.price = lambda ops: 1e-4 * sum(clock.prices.get(op, 0.1) for op in ops) / 10
    prices.update(sin=1e-5, tan=2e-5)
    roomy = offering("roomy", SIN, lambda x: jnp.tan(lax.optimization_barrier(x.T).T))
    assert winners(jnp.sin, roomy, args=(np.ones((100, 100), np.float32),)) == expected


def test_past_the_budget_the_cost_model_decides(clock, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_MEASURE_SECONDS", "0")
    assert winners(jnp.sin, *RIVALS) == ["by_sinh"] and clock.timed == 2  # the whole function, both ways
    monkeypatch.setenv("GRAPHOPT_MEASURE_SECONDS", "soon")
    with pytest.raises(ValueError, match="GRAPHOPT_MEASURE_SECONDS must be a number"):
        graphopt.optimize(select="measure")


def test_a_pinned_cache_is_only_read_even_as_an_editor_saved_it(clock, stored, monkeypatch):
    run(jnp.sin, *RIVALS)
    saved = b"\xef\xbb\xbf" + stored.read_bytes().replace(b"\n", b"\r\n")
    stored.write_bytes(saved)
    monkeypatch.setenv("GRAPHOPT_CACHE_PINNED", "1")
    clock.timed = 0
    assert winners(jnp.sin, *RIVALS) == ["by_tan"]
    assert winners(jnp.sin, *RIVALS, args=(X[:2],)) == ["by_sinh"]
    assert not clock.timed and stored.read_bytes() == saved


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (b'{"version": 1, "sec', 0o644, "not valid JSON"),
        (b"\xff\x00\xfe", 0o644, "not valid JSON"),
        (b'{"version": 1, "seconds": {"a": {"original": "fast"}}}', 0o644, "not a table"),
        (b"[]", 0o644, "not a table"),
        (b'{"version": 2, "times": []}', 0o644, "format 2"),
        (b'{"version": 1, "seconds": {}}', 0o444, "read-only"),
    ],
)
def test_an_unusable_cache_gives_one_warning_and_is_left_as_it_is(clock, stored, content, mode, cause):
    stored.parent.mkdir()
    stored.write_bytes(content)
    stored.chmod(mode)
    with pytest.warns(GraphoptWarning, match=cause) as warned:
        assert winners(jnp.sin, *RIVALS) == ["by_tan"]
    assert len(warned) == 1 and stored.read_bytes() == content


def test_a_cache_folder_that_cannot_be_made_gives_one_warning(clock, stored):
    stored.parent.write_text("a file")
    with pytest.warns(GraphoptWarning, match="my cache") as warned:
        assert winners(jnp.sin, *RIVALS) == ["by_tan"]
    assert len(warned) == 1


def test_processes_lose_none_of_each_others_times_and_agree_on_shared_ones(stored):
    script = (
        "import sys; from graphopt.measuring import cache; me = int(sys.argv[1])\n"
        "for n in range(20): cache.current().add(f'{me} {n}', {'original': 1.0})\n"
        "print(cache.current().add('shared', {'original': me})['original'])"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, me], stdout=subprocess.PIPE) for me in "123"]
    assert len({writer.communicate()[0] for writer in writers}) == 1
    assert len(json.loads(stored.read_text())["seconds"]) == 61


def test_nothing_that_could_hang_or_act_on_made_up_inputs_is_run_whole(clock):
    def waits(x):
        return lax.while_loop(lambda y: y.sum() != 7, lambda y: y + 1, jnp.sin(x))

    def prints(x):
        jax.debug.print("{}", x)
        return jnp.sin(x)

    for fn in waits, prints:
        assert winners(fn, RIVALS[0]) == ["by_tan"]
    assert clock.timed == 2


def test_a_fingerprint_follows_operations_and_indices_but_not_weights_or_names():
    def of(indices, weight, op=jnp.sin):
        return excerpt.fingerprint(jax.make_jaxpr(lambda x: op(x[np.array(indices)] * weight))(X))

    assert of([0, 1], X[0]) == of([0, 1], X[1], jax.jit(lambda renamed: jnp.sin(renamed)))
    assert len({of([0, 1], X[0]), of([0, 0], X[0]), of([0, 1], X[0], jnp.cos)}) == 3


def test_real_timing_works_in_a_loop_and_while_another_function_is_traced(monkeypatch):
    monkeypatch.setattr(meter, "_SECONDS_PER_FUNCTION", 0.0)
    monkeypatch.setattr(meter, "_SECONDS_PER_SITE", 0.0)
    # With so few samples, the model's own choice could win the last comparison by chance.
    monkeypatch.setattr(pipeline, "MIN_MEASURED_SPEEDUP", float("inf"))
    ids = np.array([2, 0, 0, 1, 2])

    def fn(x, w):
        return lax.map(lambda x: depthwise(x, w).at[0, ids, ids].add(1.0), x)

    args = rand(2, 1, 6, 6, 3), rand(2, 2, 1, 3)
    fast = graphopt.optimize(fn, select="measure")
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(lambda: fast.lower(*args) and None)
    report = graphopt.explain(fast, *args)
    assert any(entry.estimate and entry.estimate.measured for entry in (*report.applied, *report.declined))
    assert_close(fast(*args), jax.jit(fn)(*args))


def test_nothing_is_timed_for_several_devices_or_another_platform(clock):
    fast = graphopt.optimize(lambda x, w: depthwise(x, w), select="measure")
    x, w, mesh = rand(4, 6, 6, 3), rand(2, 2, 1, 3), jax.sharding.Mesh(jax.devices("cpu")[:4], "d")
    fast.lower(jax.device_put(x, jax.NamedSharding(mesh, jax.P("d"))), w)
    fast.trace(x, w).lower(lowering_platforms=("tpu",))
    jax.jit(jax.shard_map(fast, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))).lower(x, w)
    assert not clock.timed


@pytest.mark.parametrize("pinned", ["0", "1"])
def test_times_stored_by_the_first_release_still_decide(clock, stored, monkeypatch, pinned):
    released = Path(__file__).parents[1] / "data" / "measurements-v1.json"
    stored.parent.mkdir()
    stored.write_text(released.read_text().replace("JAX 0.11.2", f"JAX {jax.__version__}"))
    monkeypatch.setenv("GRAPHOPT_CACHE_PINNED", pinned)
    (won,) = run(jnp.sin, *RIVALS).applied
    assert (won.rule, won.estimate.after, won.estimate.measured, clock.timed) == ("by_tan", 2, True, 0)


def test_a_renamed_rule_keeps_its_pinned_times(clock, monkeypatch):
    run(jnp.sin, *RIVALS)
    monkeypatch.setenv("GRAPHOPT_CACHE_PINNED", "1")
    renamed = [replace(each, name=f"new_{each.name}", formerly=(each.name,)) for each in RIVALS]
    (won,) = run(jnp.sin, *renamed).applied
    assert (won.rule, won.estimate.measured) == ("new_by_tan", True)


def test_a_new_rule_does_not_upset_pinned_times(clock, monkeypatch):
    run(jnp.sin, RIVALS[0])
    monkeypatch.setenv("GRAPHOPT_CACHE_PINNED", "1")
    assert winners(jnp.sin, *RIVALS) == ["by_tan"]


def test_another_processor_is_timed_afresh(clock, monkeypatch):
    assert winners(jnp.sin, *RIVALS) == ["by_tan"]
    monkeypatch.setattr(machine, "_processor", lambda: "another")
    clock.prices["sinh"] = 1.0
    assert winners(jnp.sin, *RIVALS) == ["by_sinh"]


def test_the_cache_follows_the_umask_and_then_keeps_its_mode(stored):
    modes, umask = [], os.umask(0o027)
    try:
        for key, mode in ("a", 0o664), ("b", 0o600), ("c", 0o600):
            cache.current().add(key, {"original": 1.0})
            modes.append(stat.S_IMODE(stored.stat().st_mode))
            stored.chmod(mode)
    finally:
        os.umask(umask)
    assert modes == [0o640, 0o664, 0o600]


@pytest.mark.parametrize("is_missing", [True, False])
def test_progress_needs_no_stream(clock, monkeypatch, is_missing):
    (closed := io.StringIO()).close()
    monkeypatch.setattr(sys, "stderr", None if is_missing else closed)
    assert winners(jnp.sin, *RIVALS) == ["by_tan"]
