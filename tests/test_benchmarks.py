"""The benchmark runner's judgement and bookkeeping. Nothing here depends on how long anything takes."""

import os
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import agreement, choices, hlo, measure, results, tables, workloads
from benchmarks.floor import floor_seconds
from benchmarks.inputs import Normal, on_device
from benchmarks.results import Agreement, Machine, Measurement, Result
from benchmarks.worker import Worker, WorkerError, WorkerLostError
from benchmarks.workloads.layers import LAYERS

H200 = Machine("gpu", "NVIDIA H200", "0.11.2")
ONES = np.ones(10_000, np.float32)


def result(case="warp", jit=2e-3, graphopt=1e-3, verdict="close", **fields):
    contenders = {
        "jit": Measurement(jit, 0.5, 0),
        "graphopt": Measurement(graphopt, 1.0, 2_000_000, Agreement(verdict, 0.0)),
    }
    return replace(Result(case, "core", "indexing", True, H200, contenders), **fields)


def with_first(value):
    return np.concatenate([np.float32([value]), ONES[1:]])


@pytest.mark.parametrize(
    ("got", "want", "precise", "verdict"),
    [
        pytest.param(ONES + 1e-6, ONES, None, "close", id="rounding"),
        pytest.param(0 * ONES, 0 * ONES, None, "close", id="zeros"),
        pytest.param(with_first(np.nan), with_first(np.nan), None, "close", id="the same NaN"),
        pytest.param(ONES, 0.9 * ONES, ONES, "as accurate", id="jit is the inaccurate one"),
        pytest.param(0.9 * ONES, ONES, ONES, "differs", id="graphopt is the inaccurate one"),
        pytest.param(3e-8 * ONES, 1e-8 * ONES, 1e-19 * ONES, "as accurate", id="both are noise"),
        pytest.param(ONES, 1e-8 * ONES, 1e-19 * ONES, "differs", id="more than noise"),
        pytest.param(with_first(1.1), ONES, ONES, "differs", id="one wrong entry"),
        pytest.param(with_first(np.nan), ONES, ONES, "differs", id="a new NaN"),
        pytest.param(ONES, with_first(np.inf), with_first(np.inf), "differs", id="a lost infinity"),
        pytest.param(np.int32([10**9 + 1]), np.int32([10**9]), None, "differs", id="integers are exact"),
        pytest.param(ONES.astype(np.float16), ONES, None, "differs", id="another dtype"),
        pytest.param([ONES], (ONES,), None, "differs", id="another pytree"),
    ],
)
def test_agreement(got, want, precise, verdict):
    assert agreement.compare(got, want, lambda: precise).verdict == verdict


def test_the_precise_run_widens_its_arguments():
    def survives_rounding(x):
        return jax.lax.optimization_barrier(x + 1) - x

    for x in jnp.bfloat16(2**10), jnp.float32(2**30):
        assert survives_rounding(x) == 0
        assert agreement.run_precisely(survives_rounding, (x,)) == [1]


def test_placeholders_become_distinct_repeatable_arrays():
    args = (Normal((100, 50)), [Normal((100, 50), "bfloat16", scale=0.1)], np.arange(3))
    a, [b], c = on_device(args)
    assert (a.shape, b.dtype, c.tolist()) == ((100, 50), jnp.bfloat16, [0, 1, 2])
    assert abs(np.corrcoef(a.ravel(), b.ravel().astype(np.float32))[0, 1]) < 0.1
    np.testing.assert_array_equal(a, on_device(args)[0])


def test_programs_are_the_same_whatever_their_names_and_lines():
    def text(fn):
        return hlo.canonical(jax.jit(fn).lower(ONES).compile().as_text())

    def renamed(other):
        with jax.named_scope("scope"):
            return (other * 2).sum()

    assert text(lambda x: (x * 2).sum()) == text(renamed) != text(lambda x: (x * 3).sum())


def test_choosing_cases():
    assert workloads.choose(["warp*"]) == ["warp", "warp_train"]
    assert workloads.choose(["core"], family="broadcast") == ["alloc_reshape"]
    assert workloads.choose(["warp*"], skip=["*_train"]) == ["warp"]
    with pytest.raises(LookupError, match="wrap"):
        workloads.choose(["wrap"])


def test_cases_and_layer_shapes_are_distinct():
    assert len(workloads.CASES) == sum(map(len, workloads.SUITES.values()))
    shapes = {(layer.channels, layer.side, layer.window, layer.stride, layer.groups) for layer in LAYERS}
    assert len(shapes) == len(LAYERS) >= 64


def test_a_case_is_measured_end_to_end():
    name, settings = "temporal_channelwise_train", measure.Settings(False, outside=True, budget_seconds=0)
    trial = measure.Trial(name, settings)
    while trial.autotune_next():
        pass
    trial.finish_compiling()
    trial.time()
    measured = trial.check()
    assert measured.problem is None
    assert list(measured.contenders) == ["jit", "graphopt", "jit_outside", "graphopt_outside"]
    activation, weights = 2 * 512 * 8 * 7 * 7, 512 * 3
    assert measured.least_bytes == 4 * (4 * activation + 2 * weights)
    assert measured.multiply_adds == 3 * 3 * activation


def run_command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--size", "small", "--seconds", "0.01", *words])
    return command.main()


def test_the_command_saves_results_and_resumes_with_what_failed(monkeypatch, tmp_path, capsys):
    output = tmp_path / "results.jsonl"
    assert run_command(monkeypatch, "few_bins", "--output", str(output), "--timeout", "0.001") == 1
    [failed] = results.load([output])
    assert "ran out of time" in failed.failure
    results.append(output, result("warp", machine=failed.machine, big=False))
    assert run_command(monkeypatch, "few_bins", "warp", "--output", str(output), "--resume") == 0
    assert output.read_text().count("\n") == 3
    assert results.load([output])[0].contenders["graphopt"].agreement.verdict != "differs"
    assert "Geometric mean" in capsys.readouterr().out.splitlines()[-2]


def test_there_are_28_typical_programs():
    assert len(workloads.choose(["programs"])) == 28


def test_choices_name_the_rules_that_changed():
    after = choices.chosen(workloads.CASES["temporal_channelwise"], "h200")
    assert choices.changes({"other": 2, **after}, after) == "other 2 -> 0"
    assert choices.changes({}, after) == "shifted_multiply_add 0 -> 1"


def test_peak_memory_counts_arguments_results_and_temporaries():
    assert result(least_bytes=8_000_000).peak_memory_ratio == 1.25
    assert "Peak memory is at most 1.25x (`warp`)." in tables.totals([result(least_bytes=8_000_000)])


def test_a_worker_outlives_errors_and_crashes():
    worker = Worker(timeout_seconds=120)
    with pytest.raises(WorkerError, match="ValueError: invalid literal"):
        worker.call(int, "text")
    with pytest.raises(WorkerLostError, match="crashed"):
        worker.call(os._exit, 1)
    assert worker.call(int, "3") == 3
    worker.close()


def test_saved_results_come_back_and_the_latest_wins(tmp_path):
    path = tmp_path / "new" / "results.jsonl"
    saved = [result(jit=1.0), result("few_bins", contenders={}, failure="crashed"), result(jit=2.0)]
    for each in saved:
        results.append(path, each)
    assert results.load([path]) == [saved[2], saved[1]]
    path.write_text('{"format": 99}\n')
    with pytest.raises(ValueError, match=r"results.jsonl:1 .* format 99"):
        results.load([path])


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    assert floor_seconds(result(least_bytes=430e6, multiply_adds=1)) == pytest.approx(100e-6)
    assert floor_seconds(result(least_bytes=1, multiply_adds=335e6)) == pytest.approx(10e-6)
    assert floor_seconds(result(least_bytes=430e6)) is None


def test_a_table_shows_wins_ties_losses_and_failures():
    text = tables.render(
        [
            result("few_bins", contenders={}, failure="crashed"),
            result("warp_train", verdict="differs"),
            result("warp", graphopt=4e-3),
            result("interp_linear", same_program=True),
            result("interp_2d", graphopt=5e-4, rules={"linear_index": 4}),
        ]
    )
    assert text.splitlines() == [
        "NVIDIA H200, JAX 0.11.2, big sizes: 1 faster, 1 within 5%, 1 slower, 2 failed."
        " Geometric mean 1.26x, median 1.00x, best 4.00x, worst 0.50x (`warp`)."
        " Compiling grows most on `interp_2d`: 0.5 → 1.0 s.",
        "",
        "| case | jax.jit | graphopt | speed-up | compile, s | temporary, MB | rules |",
        "| --- | ---: | ---: | ---: | ---: | ---: | --- |",
        "| `interp_2d` | 2.00 ms | 500 µs | 4.00x | 0.5 → 1.0 | 0.0 → 2.0 | `linear_index` |",
        "| `interp_linear` | 2.00 ms | 1.00 ms | tie | 0.5 → 1.0 | 0.0 → 2.0 |  |",
        "| `warp` | 2.00 ms | 4.00 ms | 0.50x (loss) | 0.5 → 1.0 | 0.0 → 2.0 |  |",
        "| `warp_train` | 2.00 ms | 1.00 ms | **disagrees** | 0.5 → 1.0 | 0.0 → 2.0 |  |",
        "| `few_bins` |  |  | **failed** |  |  |  |",
    ]


def test_splicing_rewrites_only_the_tables_that_have_results():
    def marked(words, body):
        return f"Prose.\n<!-- benchmarks: {words} -->\n\n{body}\n\n<!-- /benchmarks -->\n"

    saved = [result()]
    page = marked("core gpu", "stale") + marked("core cpu", "kept") + marked("gpu summary", "stale")
    assert tables.splice(page, saved) == (
        marked("core gpu", tables.render(saved))
        + marked("core cpu", "kept")
        + marked("gpu summary", tables.totals(saved)),
        ["<!-- benchmarks: core cpu -->"],
    )
    unmeasured = marked("gpu model", "kept")
    assert tables.splice(unmeasured, saved)[0] == unmeasured
    with pytest.raises(ValueError, match="pairs"):
        tables.splice("<!-- benchmarks: core -->\n" + page, saved)


def test_the_model_agrees_unless_measuring_gives_another_program_that_is_clearly_faster():
    def measured(case, seconds, **fields):
        each = result(case, **fields)
        each.contenders["graphopt_measured"] = Measurement(seconds)
        return each

    saved = [
        measured("close", 0.97e-3),
        measured("noise", 0.5e-3, same_as_measured=True),
        measured("slower", 2e-3),
        measured("missed", 0.5e-3),
        result("not measured"),
    ]
    assert tables.model_agreement(saved).endswith("3 of 4 cases, or 75%. Measuring wins on `missed` (2.00x).")


def test_a_prediction_counts_if_it_is_within_a_factor_of_two():
    predicted = {"low": 0.5e-3, "near": 1.5e-3, "above": 3.9e-3, "high": 9e-3, "none": None}
    text = tables.prediction_quality(
        [result(name, predicted_seconds=each) for name, each in predicted.items()]
    )
    assert text.endswith("2 of 4 cases, or 50%. It is off on `high` (4.50x), `low` (0.25x).")
