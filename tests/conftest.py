import gc
import os
import signal
import sys
from unittest import mock

import jax
import pytest
from hypothesis import HealthCheck, settings
from jax.experimental.compilation_cache import compilation_cache

from graphopt.cost import threads
from tests.cli import support as cli_support

os.environ["GRAPHOPT_STRICT"] = "1"
# Autotuning takes most of a test's time on a GPU, and nothing here is timed.
_FLAGS = "--xla_gpu_autotune_level=0"
# The workers keep every core busy already, so compiling one program in parts only adds work.
_FLAGS += " --xla_cpu_parallel_codegen_split_count=1"
os.environ["XLA_FLAGS"] = f"{_FLAGS} {os.environ.get('XLA_FLAGS', '')}".strip()
# JAX's caches grow to millions of objects, which each full collection would walk.
gc.set_threshold(100_000, 50, 1000)
jax.config.update("jax_num_cpu_devices", 4)
# A shell's background job ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

_seeded = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=6, derandomize=True, **_seeded)
settings.register_profile("brief", max_examples=2, derandomize=True, **_seeded)
settings.register_profile("long", max_examples=300, **_seeded)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True, scope="session")
def _quick_compiles(tmp_path_factory):
    """The time goes into LLVM: skip its passes (not XLA's), and compile equal HLO once."""
    if jax.default_backend() == "cpu":
        jax.config.update("jax_disable_most_optimizations", True)
    else:
        jax.config.update("jax_default_matmul_precision", "highest")  # TF32 would hide small errors
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("xla")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True, scope="session")
def _the_same_choices_on_any_machine():
    with mock.patch.object(threads, "available_cores", return_value=threads.FITTED_CORES):
        yield


@pytest.fixture(autouse=True)
def _device_by_marker(request):
    with jax.default_device("cpu" if request.node.get_closest_marker("cpu") else None):
        yield


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder that holds model.py, and no trace afterwards of what was imported from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    cli_support.write("model.py", cli_support.MODEL)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        device = jax.devices()[0]
        if not str(getattr(device, "compute_capability", "")).startswith("9."):
            pytest.skip("needs a Hopper GPU")


@pytest.fixture
def prices(monkeypatch):
    """Has the cost model take these seconds for each elementwise operation, whatever its size."""
    table = {}
    monkeypatch.setattr(
        "graphopt.cost.elementwise.seconds_each",
        lambda node, rates: table.get(node.op, 0.0) / max(1, node.outputs[0].size),
    )
    return table
