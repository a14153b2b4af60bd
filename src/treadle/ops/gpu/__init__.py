"""Triton kernels for NVIDIA GPUs: attention, the loss and a decoding step's. The rest is compiled from PyTorch."""

from treadle.ops.gpu.cached import attend_cached, store_cached
from treadle.ops.gpu.flash import attend
from treadle.ops.gpu.linear import LONGEST_ROW, linear
from treadle.ops.gpu.loss import cross_entropy_
from treadle.ops.gpu.rowwise import activate, add, normalize, rotate

__all__ = [
    "LONGEST_ROW",
    "activate",
    "add",
    "attend",
    "attend_cached",
    "cross_entropy_",
    "linear",
    "normalize",
    "rotate",
    "store_cached",
]
