"""Memory for large tensors that live long, and how much is left."""

import contextlib
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

_HUGE_PAGE = 2**21
_SMALLEST = 2**20  # from here on, a mapping of its own also keeps a tensor from pinning malloc's heap


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    """Like `torch.empty`, but in huge pages where Linux has them: they fill and stream faster."""
    size = math.prod(shape) * dtype.itemsize
    if torch.device(device).type != "cpu" or size < _SMALLEST or sys.platform != "linux":
        return torch.empty(tuple(shape), dtype=dtype, device=device)
    return torch.frombuffer(huge_pages(size), dtype=dtype).resize_(tuple(shape))


def huge_pages(size: int) -> memoryview:
    """Fresh memory on Linux, which is given back when the last view of it goes."""
    room = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(room, dtype=torch.uint8, count=1).data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # the kernel may be built without them
        room.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return memoryview(room)[start : start + size]


def available_memory() -> int:
    """Bytes that this process could still take, within the limits of its container, Slurm job or service."""
    import psutil

    free = psutil.virtual_memory().available
    for limit in _limit_files(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")):
        with contextlib.suppress(OSError, ValueError):  # no such file, or the word "max"
            free = min(free, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return free


def free_memory(device: torch.device) -> int:
    """On a GPU, what PyTorch has reserved and not used counts as free. Other devices are taken to share the host's."""
    if device.type != "cuda":
        return available_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _limit_files(memberships: Path, root: Path) -> Iterator[Path]:
    """Of this process's control group and all above it, in either version of the interface."""
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            yield from (root / controllers / folder / name for folder in (own, *own.parents))
