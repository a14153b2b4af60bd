"""What a quantised matrix stands for, in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from treadle.ops.simd.formats import INT4_BLOCK, INT4_BLOCK_BYTES, INT4_GROUP, INT4_LEVELS, INT4_SHIFT


class Quantized(NamedTuple):
    """A matrix that stands for centre + spread * scales[:, None] * integers. `linear` and `look_up` take it.

    Taking out each input's centre and spread is what lets GPT-2's output head survive in 8 bits:
    the few features with huge activations have weights that are large but nearly constant.
    """

    values: Tensor  # the integers as int8, or in 4 bits as the uint8 blocks of `ops/simd/formats.py`
    scales: Tensor  # one for each output
    centre: Tensor  # one for each input
    spread: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), len(self.centre)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)

    def rows(self, which: Tensor | slice) -> Tensor:
        integers = self.values[which]
        if integers.dtype == torch.uint8:
            integers = _from_4_bits(integers)[..., : len(self.centre)]
        return self.centre + self.spread * self.scales[which, None] * integers


def _from_4_bits(values: Tensor) -> Tensor:
    blocks = values.unflatten(-1, (-1, INT4_BLOCK_BYTES))
    pairs = blocks[..., : INT4_BLOCK // 2].long()
    scales = blocks[..., INT4_BLOCK // 2 :].view(torch.int8).repeat_interleave(INT4_GROUP, -1)
    levels = torch.tensor(INT4_LEVELS)[torch.cat([pairs & 15, pairs >> 4], -1)]
    return (levels * scales >> INT4_SHIFT).flatten(-2)
