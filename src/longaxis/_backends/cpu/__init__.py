"""Blocks in host memory, multiplied by BLAS or by compiled kernels."""
