"""What a program is being compiled for."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from graphopt import compat
from graphopt.cost import devices, threads
from graphopt.cost.rates import PLATFORMS, Rates, RatesError
from graphopt.engine.failures import GraphoptWarning
from graphopt.engine.propagation import Partitioning


@dataclass(frozen=True)
class Target:
    # "cpu", "cuda", "rocm" or "tpu"; "several" for a program exported to more than one.
    platform: str
    name: str
    rates: Rates
    compute_capability: tuple[int, ...] | None = None
    # Whether XLA will split operations over devices.
    partitioned: bool = False
    inside_loop: bool = False
    # A CPU's.
    cores: int = threads.FITTED_CORES
    # Where candidates can be timed: the real device, if the program runs on that one alone.
    device: Any = field(default=None, compare=False)
    # The whole program and its shardings, from which automatic splits follow.
    partitioning: Partitioning | None = field(default=None, compare=False)

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def has_cost_model(self) -> bool:
        return self.platform in PLATFORMS

    @property
    def stable_sort_length(self) -> int:
        """XLA sorts up to this many by insertion, which is stable whether or not it was asked to be."""
        return 16 if self.is_cpu else 1

    @property
    def top_k_orders_bits(self) -> bool:
        """Whether `top_k` is known to order every float32 by sign and magnitude, NaNs and zeros included."""
        return self.is_cpu

    @property
    def kernel_refusal(self) -> str | None:
        """Why Pallas kernels cannot be used here, if they cannot."""
        if self.platform != "cuda":
            return f"kernels need an NVIDIA GPU, and the target is {self.name}"
        if self.compute_capability is None:
            return "the GPU is not known at compile time, as when exporting"
        if self.compute_capability[0] != 9:
            return f"kernels have been validated on Hopper GPUs only, and the target is {self.name}"
        if not compat.HAS_MOSAIC_GPU:
            return "kernels need JAX 0.11.2 or newer"
        return None

    @property
    def cudnn_refusal(self) -> str | None:
        """Why cuDNN's attention cannot be used here, if it cannot."""
        if (self.compute_capability or ()) < (8,):
            return f"cuDNN's attention needs an NVIDIA GPU, Ampere or later, and the target is {self.name}"
        return None if compat.has_cudnn_attention() else "it needs JAX 0.11.2 or newer, installed with CUDA"


CPU = Target("cpu", "CPU", devices.shipped("cpu"))
H100 = Target("cuda", "NVIDIA H100", devices.shipped("h100"), compute_capability=(9, 0))
H200 = Target("cuda", "NVIDIA H200", devices.shipped("h200"), compute_capability=(9, 0))
BY_NAME = {"cpu": CPU, "h100": H100, "h200": H200}


def describe(platforms: Sequence[str], device: Any) -> Target:
    """The target for the given lowering platforms, and a device of theirs if one is known."""
    # Processes that timed for themselves could choose different programs, and wait on each other for ever.
    is_at_hand = (
        compat.can_run_on(device)
        and list(platforms) == [compat.lowering_platform(device)]
        and jax.process_count() == 1
        and not compat.has_named_axes()
    )
    return replace(_rated(platforms, device), device=device if is_at_hand else None)


def _rated(platforms: Sequence[str], device: Any) -> Target:
    platform = platforms[0] if len(platforms) == 1 else "several"
    if platform == "cpu":
        cores = threads.available_cores() if jax.process_count() == 1 else threads.MANY_CORES
        return replace(CPU, rates=_calibrated("cpu", "cpu") or CPU.rates, cores=cores)
    capability = getattr(device, "compute_capability", None) if platform == "cuda" else None
    if capability is None:
        return Target(platform, " or ".join(platforms), H100.rates)
    kind, multiprocessors = device.device_kind, getattr(device, "core_count", None)
    rates = _calibrated(platform, kind) or devices.published(platform, kind, multiprocessors)
    generation = tuple(int(part) for part in str(capability).split(".") if part.isdigit())
    return Target(platform, kind, rates, compute_capability=generation)


def _calibrated(platform: str, kind: str) -> Rates | None:
    try:
        return devices.calibrated(platform, kind, alone=jax.process_count() == 1)
    except RatesError as error:
        warnings.warn(f"graphopt is using its default rates: {error}", GraphoptWarning, stacklevel=2)
        return None
