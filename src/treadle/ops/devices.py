"""Choosing where to run."""

import torch

from treadle.errors import TreadleError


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
