"""How a row of quantised weights is stored.

In 8 bits, each weight is one signed byte. In 4 bits, 64 weights take a block of 36 bytes:

    bytes 0 to 31     byte i has the code of weight i in its low half, and that of weight 32 + i in its high half
    bytes 32 to 35    a signed scale for each group of 16 weights

A weight is then the integer (INT4_LEVELS[code] * scale) >> INT4_SHIFT.
"""

from typing import Any

from treadle.runtime.jit import helper
from treadle.runtime.kernel import ELEMENT_BYTES, INT4

INT4_BLOCK = 64
INT4_GROUP = 16
INT4_BLOCK_BYTES = INT4_BLOCK // 2 + INT4_BLOCK // INT4_GROUP
INT4_SHIFT = 3  # which keeps sums of products within 32 bits

# The levels lie closer together near zero, where most weights are. They reach further on one side, and the sign of a
# group's scale turns that side to its largest weight. A curve gives them, so that its inverse finds the nearest one.
INT4_ZERO = 8.0
INT4_SLOPE = 10.3
INT4_BEND = 0.697
INT4_LEVELS = tuple(round((code - INT4_ZERO) * (INT4_SLOPE + INT4_BEND * abs(code - INT4_ZERO))) for code in range(16))


@helper
def row_bytes(storage: int, count: Any) -> Any:
    """Of a row's first `count` numbers."""
    if storage == INT4:
        return (count + INT4_BLOCK - 1) // INT4_BLOCK * INT4_BLOCK_BYTES
    return count * ELEMENT_BYTES[storage]


@helper
def largest_integer(storage: int) -> int:
    return (127 * 127 >> INT4_SHIFT) + 1 if storage == INT4 else 127
