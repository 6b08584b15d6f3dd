"""The kernels' Numba source and its compiler. Used at build time only, and omitted from wheels."""
