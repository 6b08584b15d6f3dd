"""Thread count, kernel use and the size thresholds at which execution changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class ExecutionConfig(NamedTuple):
    """How a job is executed. No field changes what is computed, except by rounding.

    A row source takes the current configuration when it is created and passes it on in its
    backend. Flops are those of `MatrixInfo.estimated_flops`.
    """

    thread_count: int | None = None
    """None follows the BLAS setting and the container's CPU quota."""
    use_kernels: bool = True
    max_small_flops: int = 2**22
    """Up to this size an array is centered in one float64 copy, without blocks or a cost model."""
    min_kernel_flops: int = 2**22
    """About 0.2 ms. In smaller jobs, laying out the kernels' buffers costs more than it saves."""
    min_flops_per_thread: int = 2**27
    min_triton_flops: int = 2**34
    """Smaller jobs on a GPU run in float64 and do not wait for the Triton compiler."""
    max_block_cells: int = 2**26
    """Bounds the latency of Ctrl-C and the length of float32 sums."""
    max_device_chunk_cells: int = 2**24
    min_lazy_cells: int = 2**21
    """Smaller frames and chunked arrays are converted to one NumPy array."""
    min_partial_eigh_order: int = 48
    """From this order on, only the requested eigenpairs are computed, which imports SciPy."""


_current_config = ContextVar("longaxis_config", default=ExecutionConfig())  # noqa: B039
get_config = _current_config.get


@contextmanager
def use_config(config: ExecutionConfig) -> Iterator[None]:
    """Apply `config` to the jobs that start within the block."""
    token = _current_config.set(config)
    try:
        yield
    finally:
        _current_config.reset(token)
