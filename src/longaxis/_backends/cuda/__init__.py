"""The CUDA backend, on PyTorch and Triton. Only a job large enough to need Triton imports it."""
