"""Kernels that overlap their neighbours.

A decoding step is some hundreds of kernels of a few microseconds. From Hopper on, each may start before the last
has ended (programmatic dependent launch), so weights stream in while the small kernels between products run.
Until a kernel has called `wait_turn`, it may read only weights, and write nothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from treadle.runtime.devices import is_hopper_or_newer


@triton.jit
def wait_turn(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **options: Any) -> None:
    early = is_hopper_or_newer(first.device)
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, EARLY=early, launch_pdl=early, **options)
