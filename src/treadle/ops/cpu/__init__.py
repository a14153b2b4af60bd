"""Numba kernels for the CPU. Only `treadle.ops` calls them, and PyTorch twins judge them in the tests."""
