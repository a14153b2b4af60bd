"""Compile, or read from the disk, all that sampling may call, so that no request has to wait for a compiler."""

import functools

import numpy as np
import torch

from treadle import ops
from treadle.console import progress
from treadle.runtime.jit import has_compiled
from treadle.runtime.kernel import Kernel
from treadle.sampling import scans


def compile_all(device: torch.device) -> None:
    logits = np.zeros(2, np.float32)
    ids = np.zeros(2, np.int64)
    tasks = [
        functools.partial(scans.log_total, logits),
        functools.partial(scans.largest, logits, 1),
        functools.partial(scans.above, logits, 0.0),
        functools.partial(scans.draw, logits, ids, 0),
        functools.partial(scans.repeat_end, ids, 1),
    ]
    if device.type == "cpu":
        kernels = [
            kernel for kernel in Kernel.ALL if kernel.name.startswith("treadle.") and "backward" not in kernel.name
        ]
        tasks += [functools.partial(kernel.compile) for kernel in kernels]
    with progress("Compiling", len(tasks)) as show:
        for done, task in enumerate(tasks, 1):
            task()
            show(done)


@functools.cache
def compile_all_on_first_use(device: torch.device) -> None:
    """On a new machine, do it at once and with a progress bar, and not in pauses within the first text."""
    if device.type == "cpu":
        ops.add(None, torch.zeros(1, 1))
        if has_compiled():
            compile_all(device)
