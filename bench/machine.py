"""Readings of the machine and of this process."""

import ctypes
import gc
import platform
import re
import timeit
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

PACKAGES = (
    "ctranslate2",
    "fusion-backend",
    "onednn-cpu-gomp",
    "torch",
    "onnxruntime",
    "openvino",
    "nncf",
    "transformers",
)


def cores() -> int:
    """The threads that this backend would take, within affinity and quota. All engines get them."""
    from fusion_backend.runtime.cpus import thread_count  # The peers' processes never load it.

    return thread_count()


def describe() -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "cpu": model[1] if model else platform.machine(),
        "isa": torch.backends.cpu.get_cpu_capability(),
        "cores": cores(),
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
    }


def peak_gflops() -> float:
    """The best float32 rate that torch's dense kernels reach on its current threads."""
    matrix = torch.randn(1024, 1024)
    image, filters = torch.randn(2, 256, 34, 34).to_mkldnn(), torch.randn(256, 256, 3, 3)
    kernels = [
        (partial(torch.mm, matrix, matrix), 2 * 1024**3),
        (partial(torch.conv2d, image, filters), 2 * filters.numel() * 2 * 32 * 32),
    ]
    return max(flops / min(timeit.repeat(run, number=1, repeat=20)) for run, flops in kernels) / 1e9


def _status_mb(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def resident_mb() -> float:
    """Resident memory, once garbage and the allocator's free pages are given back."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return _status_mb("VmRSS")


def peak_mb() -> float:
    return _status_mb("VmHWM")


def reset_peak() -> None:
    resident_mb()
    Path("/proc/self/clear_refs").write_text("5")
