"""Where torchrun or Slurm has put this process. No PyTorch here, since the watchdog asks too."""

import os
import re
import subprocess
from typing import NamedTuple


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # on its host
    local_world_size: int = 1
    rendezvous: str = "env://"  # where torch.distributed finds the others


def launcher_rank() -> RankInfo | None:
    """None unless a launcher started this process."""
    environment = os.environ
    if "WORLD_SIZE" in environment and "LOCAL_RANK" in environment:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        rank, size, local_rank, local_size = (int(environment.get(name, 1)) for name in names)
        return RankInfo(rank, size, local_rank, local_size)
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) == 1:  # a single task is free to start its own processes
        return None
    hosts = ["scontrol", "show", "hostnames", environment["SLURM_STEP_NODELIST"]]
    host = environment.get("MASTER_ADDR") or subprocess.check_output(hosts, text=True).split()[0]
    port = environment.get("MASTER_PORT") or 20000 + int(environment["SLURM_JOB_ID"]) % 10000
    rank, size, local_rank = (int(environment[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
    local_size = int(re.split(r"\D", environment["SLURM_STEP_TASKS_PER_NODE"])[0])  # such as "8(x2),4"
    return RankInfo(rank, size, local_rank, local_size, f"tcp://{host}:{port}")
