"""Randomness as a function of counters.

The arithmetic here uses only operators, so the same lines serve Python integers, tensors and kernels.
"""

from typing import Any, NamedTuple

from numba.extending import register_jitable

_WORD = 0xFFFFFFFF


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
    return mix(key + index * 0x61C88647)


def key_of(*counters: int) -> int:
    key = 0
    for counter in counters:
        key = branch(branch(key, counter & _WORD), counter >> 32 & _WORD)
    return key


class Noise(NamedTuple):
    """The dropout at one site of the model."""

    rate: float
    key: int  # from the seed, the step, the layer and the site
    first_token: int  # where these tokens begin in the step's whole batch

    @property
    def threshold(self) -> int:
        """An element is dropped when its random word is below this."""
        return int(self.rate * 2**32)
