"""What is known of the machine that times are taken on."""

import functools
import os
import platform
import re
from pathlib import Path
from typing import Any

from graphopt.cost import threads


def device_name(device: Any) -> str:
    """Equal for devices whose times can stand for each other's. JAX calls every processor "cpu"."""
    if device.platform != "cpu":
        return str(device.device_kind)
    return f"{_processor()}, {threads.available_cores()}-core cpu"


def memory_bytes() -> float:
    if not hasattr(os, "sysconf"):  # Windows, which refuses an allocation that it cannot back
        return float("inf")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@functools.cache
def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    text = listing.read_text(errors="replace").partition("\n\n")[0] if listing.exists() else ""
    # A virtual machine may hide the name and still give the model's number. Arm gives only numbers.
    fields = re.findall(r"^(?:model name|model|CPU implementer|CPU part)\s*:(.*)", text, re.MULTILINE)
    return " ".join(" ".join(reversed(fields)).split()) or platform.processor() or platform.machine()
