"""A rewrite that leaves cores idle is chosen only where there are few, or where it gains all the same."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from graphopt.cost import threads
from graphopt.engine import target as targets
from graphopt.engine.options import Options
from graphopt.engine.target import CPU
from tests.rewrites.blocking.test_batch import LARGE, step
from tests.support import applied, chosen, report, spec

MANY = replace(CPU, cores=16)


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def test_a_batch_is_taken_in_blocks_only_on_few_cores():
    assert "batch_in_blocks" in chosen(step, *LARGE, target=replace(CPU, cores=1))
    assert "batch_in_blocks" not in chosen(step, *LARGE, target=MANY)
    assert "batch_in_blocks" in applied(step, *LARGE, options=Options(select="always", target=MANY))


def test_a_loop_over_tiles_is_declined_for_the_cores_that_it_leaves_idle():
    args = [spec(1, 1024, 4, 128)] * 3
    assert "stream_in_blocks" in chosen(attention, *args, target=CPU)
    found = report(attention, *args, options=Options(target=MANY))
    reasons = [entry.reason for entry in found.declined if entry.rule == "stream_in_blocks"]
    assert any("faster on 16 cores" in reason for reason in reasons)


def test_a_long_sequence_is_streamed_on_many_cores_in_tiles_that_keep_them_busy():
    assert "stream_in_blocks" in chosen(attention, *[spec(1, 2**15, 4, 128)] * 3, target=MANY)


def test_a_large_gain_outweighs_the_idle_cores():
    def filter_gradient(x, w):
        return jax.grad(
            lambda w: lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=64).sum()
        )(w)

    args = spec(8, 64, 56, 56), spec(64, 1, 7, 7)
    assert chosen(filter_gradient, *args, target=MANY) == chosen(filter_gradient, *args, target=CPU) != set()


def test_work_that_was_serial_already_loses_nothing():
    def totals(x):
        return lax.fori_loop(1, len(x), lambda i, y: y.at[i].set(jnp.tanh(y[i - 1]) + x[i]), x)

    assert threads.seconds_on(64, 3.0, serial=1) == 3 > threads.seconds_on(64, 3.0, serial=0.5)
    assert chosen(totals, spec(4096, 64), target=MANY) == chosen(totals, spec(4096, 64), target=CPU)


@pytest.mark.parametrize(("processes", "cores"), [(1, 6), (2, threads.MANY_CORES)])
def test_only_a_process_that_is_alone_goes_by_its_own_cores(processes, cores, monkeypatch):
    monkeypatch.setattr(threads, "available_cores", lambda: 6)
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    assert targets.describe(["cpu"], jax.devices("cpu")[0]).cores == cores


def test_a_step_that_is_barely_worth_splitting_pays_to_wake_the_threads():
    def slope(state):
        u, v, w = state
        return jnp.stack([9 * (v - u), u * (20 - w) - v, u * v - 3 * w])

    def advance(state, _):
        a = slope(state)
        b = slope(state + 0.003 * a)
        c = slope(state + 0.003 * b)
        return state + 0.001 * (a + 2 * b + 2 * c + slope(state + 0.006 * c)), None

    def rules(lanes):
        return chosen(lambda start: lax.scan(advance, start, length=100)[0], spec(3, lanes), target=CPU)

    assert (rules(1500), rules(50_000)) == (set(), {"loop_on_scalars"})
