"""Files of rates, and `graphopt calibrate`."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from typer.testing import CliRunner

from graphopt.cli import app
from graphopt.cost import calibration, devices, model, probes, rates
from graphopt.engine import target
from graphopt.engine.failures import GraphoptWarning
from tests.support import spec

CPU = devices.shipped("cpu")


def test_fitting_finds_a_rate_and_does_not_call_the_others_measured():
    jaxpr = jax.make_jaxpr(jnp.negative)(spec(2**22))
    seconds = model.predict(jaxpr, replace(CPU, bandwidth=7e9)).seconds
    timings = [calibration.Timing(name, jaxpr, seconds) for name in ("bandwidth", "butterflies")]
    found = calibration.fitted(CPU, timings, "a test")
    assert found.bandwidth == pytest.approx(7e9, rel=0.02)
    assert (found.measured, found.butterflies) == (("bandwidth",), CPU.butterflies)


def test_calibrate_stores_a_file_that_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHOPT_CACHE_DIR", str(tmp_path / "a folder"))
    first = next(probes.probes(True))
    monkeypatch.setattr(probes, "probes", lambda _: [first._replace(function=jnp.negative)])
    result, kind = CliRunner().invoke(app, ["calibrate"]), jax.devices()[0].device_kind
    assert result.exit_code == 0 and str(devices.calibration_path(kind)) in result.output
    assert rates.read(devices.calibration_path(kind)).name == kind


def test_calibrate_refuses_a_folder(tmp_path):
    result = CliRunner().invoke(app, ["calibrate", "--output", str(tmp_path)])
    assert result.exit_code == 1 and "is not a regular file" in result.output


def test_a_named_file_is_used_however_it_was_saved(tmp_path, monkeypatch):
    path = tmp_path / "my rates.json"
    path.write_text(rates.to_json(replace(CPU, bandwidth=5e9)), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("GRAPHOPT_RATES", str(path))
    assert target.describe(["cpu"], None).rates.bandwidth == 5e9


@pytest.mark.parametrize(
    ("change", "cause"), [({"version": 2}, "a newer graphopt"), ({"rates": {}}, "not a positive number")]
)
def test_a_bad_file_gets_a_warning_and_the_default_rates(change, cause, tmp_path, monkeypatch):
    (tmp_path / "rates.json").write_text(json.dumps(json.loads(rates.to_json(CPU)) | change))
    monkeypatch.setenv("GRAPHOPT_RATES", str(tmp_path / "rates.json"))
    with pytest.warns(GraphoptWarning, match=cause):
        assert target.describe(["cpu"], None).rates == CPU


def test_calibrating_a_gpu_measures_only_the_rates_that_the_shipped_file_did():
    shipped = devices.published("cuda", "NVIDIA H200", 132)
    assert {probe.rate for probe in probes.probes(is_cpu=False)} == set(shipped.measured)
