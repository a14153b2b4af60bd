"""The vector arithmetic that the CPU's kernels share: two matrix products, packing for them, and elementary functions.

Numba cannot unroll a tile of accumulators, so the inner loops are emitted as LLVM vector operations. LLVM picks the
instructions, and the host sets the width of a vector and the size of a tile.
"""
