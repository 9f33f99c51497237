"""Attention on GPUs. Each module imports its library when it is first chosen."""
