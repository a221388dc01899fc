"""Whole programs at the size of real ones: what is rewritten in them, and what is left to XLA."""

import re

import jax
import pytest

from benchmarks.inputs import shapes_of
from benchmarks.workloads import CASES
from graphopt.decorator import jit_with
from graphopt.engine.options import Options
from graphopt.engine.target import CPU, H100
from tests.support import applied, forcing, report, spec


@pytest.mark.parametrize("target", [CPU, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize("big", [False, True])
@pytest.mark.parametrize("name", ["transformer_train", "mlp_train", "ode_solve"])
def test_products_that_xla_does_well_are_kept(name, big, target):
    program = CASES[name].build(big)
    entries = report(program.fn, *shapes_of(program.args), options=Options(target=target)).applied
    # What there is to win lies in an embedding's gradient, in attention, in a loop and in a CPU's memory.
    families = {entry.family for entry in entries if not entry.incidental}
    assert families <= {"indexing", "streaming", "lanes", "blocking"}


def test_what_xla_matches_on_a_gpu_reaches_it_as_it_was_written():
    def block(x, w, bias):
        hidden = jax.nn.gelu(x @ w + bias).reshape(8, 512, 8, 64)
        return jax.nn.relu(jax.nn.dot_product_attention(hidden, hidden, hidden).reshape(x.shape) @ w + bias)

    def operations(jitted):
        shapes = (spec(*shape, dtype="bfloat16") for shape in ((4096, 512), (512, 512), (512,)))
        text = jitted.trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
        return sorted(re.findall(r"stablehlo\.\w+", text))

    step = jax.grad(lambda *args: block(*args).astype("float32").var(), (0, 1, 2))
    assert operations(jit_with(step, Options(target=H100, disable=frozenset({"streaming"})))) == operations(
        jax.jit(step)
    )


@pytest.mark.gpu
def test_cudnn_attention_and_cublas_epilogues_survive_a_rewrite_beside_them():
    def loss(table, w, bias, tokens):
        hidden = jax.nn.relu(table[tokens] @ w + bias).reshape(8, 512, 8, 64)
        attended = jax.nn.dot_product_attention(hidden, hidden, hidden, implementation="cudnn")
        return jax.nn.gelu(attended.reshape(4096, 512) @ w + bias).astype("float32").var()

    shapes = [spec(*shape, dtype="bfloat16") for shape in ((1000, 512), (512, 512), (512,))]
    shapes.append(spec(4096, dtype="int32"))

    def library_calls(jitted):
        # Without Triton's products, no timing decides which ones go to cuBLAS.
        text = jitted.lower(*shapes).compile({"xla_gpu_enable_triton_gemm": False}).as_text()
        return sorted(re.findall(r'custom_call_target="__cu(?:dnn|blas)[^"]*"|"epilogue":"\w+"', text))

    step = jax.value_and_grad(loss, (0, 1, 2))
    beside = forcing("scatter_add_in_float32")
    with jax.default_matmul_precision("default"):
        assert applied(step, *shapes, options=beside)
        theirs = library_calls(jax.jit(step))
        assert "fmha" in str(theirs) and "BIAS" in str(theirs)
        assert library_calls(jit_with(step, beside)) == theirs
