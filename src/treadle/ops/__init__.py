"""All of the model's arithmetic.

Each operator has a folder. Its `__init__.py` is the interface, which chooses among `cpu.py` (Numba), `gpu.py` (Triton)
and `reference.py` (plain PyTorch). The reference serves every other device and precision, and judges the kernels in
the tests. Whatever tensors an operator is given, it returns what the reference would, or it raises.
"""

from treadle.ops.activation import activate
from treadle.ops.attention import attend
from treadle.ops.attention.reference import AttentionOptions, Mask
from treadle.ops.attention.spans import Spans
from treadle.ops.attention.visibility import Pattern, Segment
from treadle.ops.cached_attention import PagedKV, attend_cached, store_cached
from treadle.ops.elementwise import add, dropout
from treadle.ops.experts import record_experts
from treadle.ops.linear import copy_into, grouped_linear, linear, look_up, multiply
from treadle.ops.loss import TokenLoss, cross_entropy_, head_loss, losses_of, token_log_probs
from treadle.ops.loss.reference import NO_TARGET
from treadle.ops.noise import Noise, key_of
from treadle.ops.norm import normalize
from treadle.ops.quantize import quantize
from treadle.ops.quantize.reference import Quantized
from treadle.ops.recompute import recompute
from treadle.ops.rope import rope_table, rotate
from treadle.runtime.devices import to_device
from treadle.runtime.dispatch import bf16_products, portable
from treadle.runtime.memory import allocate

__all__ = [
    "NO_TARGET",
    "AttentionOptions",
    "Mask",
    "Noise",
    "PagedKV",
    "Pattern",
    "Quantized",
    "Segment",
    "Spans",
    "TokenLoss",
    "activate",
    "add",
    "allocate",
    "attend",
    "attend_cached",
    "bf16_products",
    "copy_into",
    "cross_entropy_",
    "dropout",
    "grouped_linear",
    "head_loss",
    "key_of",
    "linear",
    "look_up",
    "losses_of",
    "multiply",
    "normalize",
    "portable",
    "quantize",
    "recompute",
    "record_experts",
    "rope_table",
    "rotate",
    "store_cached",
    "to_device",
    "token_log_probs",
]
