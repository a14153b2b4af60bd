"""Rounding a matrix to 8 or 4 bits, on the CPU. It needs no calibration text."""

import torch
from torch import Tensor

from treadle.ops.quantize import cpu
from treadle.ops.quantize.reference import Quantized
from treadle.ops.simd.formats import row_bytes
from treadle.runtime.kernel import STORAGE
from treadle.runtime.kernel_graph import call
from treadle.runtime.memory import allocate
from treadle.settings.loading import Bits


def quantize(weight: Tensor, bits: Bits = 8, tries: int = 12) -> Quantized:
    """In 4 bits, each group of weights takes the best of `tries` scales. Fewer are quicker, and less exact."""
    rows = weight.detach()[:: max(1, len(weight) // 256)]
    sample = allocate(rows.shape, torch.float32).copy_(rows)
    centre = sample.mean(0)
    spread = sample.sub_(centre).square_().mean(0).sqrt_()
    # The floor keeps a column that the sample misjudged from taking up its row's whole range.
    spread.clamp_(min=max(1e-12, 0.02 * float(spread.mean())))
    dtype = torch.int8 if bits == 8 else torch.uint8
    values = allocate((len(weight), row_bytes(STORAGE[dtype], weight.shape[1])), dtype)
    result = Quantized(values, torch.empty(len(weight)), centre, spread)
    call(cpu.quantize, source=weight.contiguous(), **result._asdict(), tries=tries)
    return result
