"""The device to check, and what a report says about it."""

import importlib.metadata
import platform
from pathlib import Path

import torch

from ..cpu import extension
from ..dispatch import backends

_PACKAGES = ("lantern-kernels", "torch", "triton", "transformers", "flashinfer-python", "sglang")


def find_device(name: str | torch.device | None = None) -> torch.device:
    """The device with its index, as tensors give it. By default, a GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use device {name}: {str(error).splitlines()[0]}") from None
    if device.type == "meta":
        raise ValueError("cannot use device meta: it holds no values")
    return device


def versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        found += [f"{name} {x.version}" for x in importlib.metadata.distributions(name=name)][:1]
    return ", ".join(found)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        return f"{name} (sm_{major}{minor}, CUDA {torch.version.cuda})"
    if device.type != "cpu":
        return str(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    threads = torch.get_num_threads()
    vectors = "" if backends.why_not("cpu", device) else f", {extension.instruction_set()}"
    return f"{(names or [platform.machine()])[0]}{vectors}, {threads} thread{'s' * (threads > 1)}"
