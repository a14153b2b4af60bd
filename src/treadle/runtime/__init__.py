"""What operators run on: devices, memory, the kernel compiler, and the replay of recorded kernels."""
