"""Randomness as a function of counters.

The arithmetic here uses only operators, so the same lines serve Python integers, tensors and kernels.
"""

from typing import Any, NamedTuple

from numba.extending import register_jitable
from torch import Tensor

_WORD = 0xFFFFFFFF
STRIDE = 0x61C88647  # between a stream's counters


@register_jitable
def mix(x: Any) -> Any:
    """Scramble 32 bits. The multipliers, from Chris Wellons's hash prospector, cannot overflow an int64."""
    x = x & _WORD
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


@register_jitable
def branch(key: Any, counter: Any) -> Any:
    """The key of the `counter`-th random stream under `key`."""
    return mix(key + mix(counter + 1))


@register_jitable
def random_word(key: Any, index: Any) -> Any:
    """The `index`-th 32 random bits of a stream."""
    return mix(key + index * STRIDE)


def key_of(*counters: Any) -> Any:
    key = 0
    for counter in counters:
        key = branch(branch(key, counter & _WORD), counter >> 32 & _WORD)
    return key


class Noise(NamedTuple):
    """The dropout at one site of the model. Where shapes are fixed, what varies from step to step is a tensor."""

    rate: float
    key: int | Tensor  # from the seed, the step, the layer and the site
    places: int | Tensor  # as in `Tokens`: each token's index in the step's whole batch, or only the first token's
    part: int = 0  # which of the layer's equal shares of heads or hidden units this is

    @property
    def threshold(self) -> int:
        """An element is dropped when its random word is below this."""
        return int(self.rate * 2**32)

    def place_of(self, tokens: Tensor) -> Tensor:
        return self.places[tokens] if isinstance(self.places, Tensor) else self.places + tokens

    def stream_of(self, head: Tensor, heads: int, tokens: Tensor) -> Tensor:
        """The key of each query's mask over its attention weights."""
        return branch(branch(self.key, self.part * heads + head), self.place_of(tokens))
