"""The vector arithmetic that the CPU's kernels share: register tiles and elementary functions."""
