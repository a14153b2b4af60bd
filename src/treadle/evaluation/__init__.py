"""Measuring a model: on data, on benchmarks, and against itself."""
