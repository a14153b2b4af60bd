"""Choosing where to run, and what is known about a device."""

import functools
import importlib.util
import os
import re
import shutil

import numpy as np
import torch
from torch import Tensor

from treadle.errors import TreadleError

_PEAK_TFLOPS = {"B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def pick_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    kind, _, index = name.partition(":")
    count = torch.accelerator.device_count() if accelerator and kind == accelerator.type else int(kind == "cpu")
    if not (index or "0").isdigit() or int(index or 0) >= count:
        present = f"cpu and {accelerator.type}" if accelerator else "cpu"
        raise TreadleError(f"There is no device '{name}'. This machine has {present}.")
    return torch.device(name if kind != "cpu" else "cpu")


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Triton needs an NVIDIA GPU from Ampere on, and a C compiler to build its launchers."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return bool(importlib.util.find_spec("triton") and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))))


@functools.cache
def is_hopper_or_newer(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (9, 0)


def peak_flops(device: torch.device) -> float | None:
    """The maker's figure for dense bf16 products, for the cards that we know."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * rate for model, rate in _PEAK_TFLOPS.items() if re.search(rf"\b{model}\b", name)), None)


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
