"""The devices that a run will use, or that a dry run imagines."""

from typing import NamedTuple

import torch

from treadle.errors import TreadleError
from treadle.launch.ranks import RankInfo
from treadle.runtime.devices import is_hopper_or_newer, pick_device, runs_triton
from treadle.runtime.dispatch import has_bf16_kernels
from treadle.settings.training import TrainSettings


class Hardware(NamedTuple):
    device: torch.device
    processes: int
    local_processes: int  # how many of them share this machine
    imagined: bool = False

    @property
    def has_bf16(self) -> bool:
        if self.device.type != "cuda":
            return has_bf16_kernels(self.device)
        return self.imagined or torch.cuda.is_bf16_supported(including_emulation=False)

    @property
    def compiles(self) -> bool:
        return self.device.type == "cuda" and (
            self.imagined or (runs_triton(self.device) and is_hopper_or_newer(self.device))
        )


def find_hardware(settings: TrainSettings, rank_info: RankInfo | None) -> Hardware:
    """`rank_info` is where a launcher has put this process. Without one, a run takes all local accelerators."""
    least = settings.tensor_parallel * settings.pipeline_parallel
    if settings.dry_run and settings.memory and settings.device in ("cuda", "tpu", "xpu"):
        return Hardware(
            torch.device(settings.device if settings.device == "cuda" else "meta"), settings.procs or least, 1, True
        )
    device = pick_device(settings.device)
    if rank_info:
        if settings.procs not in (None, rank_info.local_world_size):
            raise TreadleError(
                f"--procs is {settings.procs}, but the launcher started {rank_info.local_world_size}. Leave it out."
            )
        if device.index is not None and rank_info.local_world_size > 1:
            raise TreadleError(
                f"{rank_info.local_world_size} processes cannot share '{device}'. Use --device {device.type}."
            )
        return Hardware(device, rank_info.world_size, rank_info.local_world_size)
    if device.type == "cpu":
        return Hardware(device, settings.procs or least, settings.procs or least)
    present = torch.accelerator.device_count() if device.index is None else 1
    fed = min(present // least, settings.batch or present)  # a process with no row would be idle
    count = settings.procs or least * max(1, fed)
    if count > present:
        raise TreadleError(
            f"{count} processes need a device each, and '{device}' names {present}. Lower --procs, or plan for "
            "devices that are elsewhere with --dry-run --device cuda --memory 80GiB."
        )
    return Hardware(device, count, count)
