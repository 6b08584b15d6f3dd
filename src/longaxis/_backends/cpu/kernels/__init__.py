"""Compiled kernels: these modules lay out buffers and call the library built from `source`."""
