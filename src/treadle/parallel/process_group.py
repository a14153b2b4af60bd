"""The processes of one job, and the small things that they must agree on. Alone, each of these costs nothing."""

import contextlib
import datetime
import gc
import importlib
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from treadle.launch.ranks import RankInfo
from treadle.parallel.split import AXES, Split

T = TypeVar("T")
_TIMEOUT = datetime.timedelta(days=7)  # tokenising may take hours, and it is the watchdog that detects a hang
_meshes: list[Any] = []  # those made since this process joined its group


def device_mesh(split: Split, device: torch.device) -> Any:
    """The processes as a grid, with a group along each axis of the split."""
    sizes = tuple(getattr(split, axis) for axis in AXES)
    _meshes.append(mesh := dist.device_mesh.init_device_mesh(device.type, sizes, mesh_dim_names=AXES))
    # These groups would give up after half an hour. Up to PyTorch 2.13 the function that changes that is private.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    for group in mesh.get_all_groups():
        set_timeout(_TIMEOUT, group)
    return mesh


def _leave() -> None:
    """Destroy the groups, and make sure that their threads end.

    A gloo thread ends only when nothing refers to its group. A mesh refers to all of its groups, and DTensor's caches
    keep a mesh for good. A thread that lives on may free its last tensor while Python shuts down, which aborts.
    """
    dist.destroy_process_group()
    while _meshes:
        getattr(_meshes.pop(), "_pg_registry", {}).clear()
    gc.collect()  # FSDP and the pipeline refer to their groups from within cycles


class ProcessGroup(NamedTuple):
    rank_info: RankInfo = RankInfo()

    @property
    def is_first(self) -> bool:
        """The first process speaks for the job, and writes its folder."""
        return self.rank_info.rank == 0

    @property
    def size(self) -> int:
        return self.rank_info.world_size

    def own(self, device: torch.device) -> torch.device:
        """This process's device of that kind, which becomes its current one."""
        if device.type in ("cpu", "mps"):
            return device
        index = self.rank_info.local_rank % torch.accelerator.device_count() if device.index is None else device.index
        torch.accelerator.set_device_index(index)
        return torch.device(device.type, index)

    @contextlib.contextmanager
    def joined(self, device: torch.device, wanted: bool) -> Iterator[None]:
        if not wanted:
            yield
            return
        rank_info = self.rank_info
        backends = {"cpu": "gloo", device.type: dist.get_default_backend_for_device(device)}
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // rank_info.local_world_size))
        store = dist.HashStore() if rank_info.world_size == 1 else _unused_store(rank_info)
        backend = ",".join(f"{kind}:{name}" for kind, name in backends.items())
        # Imported any later, this module would keep the default group for good, in its default arguments.
        importlib.import_module("torch.distributed.nn.functional")
        dist.init_process_group(
            backend, timeout=_TIMEOUT, world_size=rank_info.world_size, rank=rank_info.rank, store=store
        )
        try:
            yield
            self.barrier()
        except BaseException:
            if rank_info.world_size == 1:  # with other ranks, leaving could wait for one that has died
                _leave()
            raise
        _leave()

    def total(self, *values: float) -> list[float]:
        return self._all_reduce(values, dist.ReduceOp.SUM)

    def maximum(self, *values: float) -> list[float]:
        return self._all_reduce(values, dist.ReduceOp.MAX)

    def barrier(self) -> None:
        self.maximum(0)

    def broadcast(self, value: T) -> T:
        """The first process's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    @contextlib.contextmanager
    def one_on_each_host_first(self) -> Iterator[None]:
        """For work that leaves its result in a cache."""
        if self.rank_info.local_rank:
            self.barrier()
        yield
        if not self.rank_info.local_rank:
            self.barrier()

    def _all_reduce(self, values: tuple[float, ...], how: Any) -> list[float]:
        both = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(both, how)
        return both.tolist()


def _unused_store(rank_info: RankInfo) -> dist.Store:
    """torchrun keeps its store when it starts a job again, dead processes' addresses and all. So number the attempts.

    An attempt begins once every rank has claimed its place, and a place can be claimed once. So none joins an old one.
    """
    store, _, _ = next(dist.rendezvous(rank_info.rendezvous, rank_info.rank, rank_info.world_size, timeout=_TIMEOUT))
    attempt = 0 if rank_info.rank else store.add("attempt", 1)
    if rank_info.rank == 0:
        store.wait([f"{attempt}/rank {rank}" for rank in range(1, rank_info.world_size)], _TIMEOUT)
        store.set(f"{attempt}/begun", "")
    while not store.check([f"{attempt}/begun"]):
        newest = store.add("attempt", 0)
        if newest > attempt and store.add(f"{newest}/rank {rank_info.rank}", 1) == 1:
            attempt = newest
        time.sleep(0.02)
    return dist.PrefixStore(str(attempt), store)
