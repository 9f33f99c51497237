"""Numba kernels for the CPU. They read float32 or bfloat16 and always compute in float32."""
