import os
from pathlib import Path

import pytest

from longaxis._backends.config import ExecutionConfig, use_config


def pytest_configure(config):
    # The spinning BLAS threads of parallel workers would compete for the same cores. The tests of
    # threading set their own counts.
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared():
    """The directory of real data and R's answers, which is not part of the repository."""
    directory = os.environ.get("LONGAXIS_DATA")
    if not directory:
        pytest.skip("LONGAXIS_DATA is not set")
    return Path(directory)


@pytest.fixture(params=["blas", "kernels"])
def execution(request):
    """Run small inputs as large ones run: in blocks, on threads, and with or without kernels."""
    config = ExecutionConfig(
        thread_count=3,
        use_kernels=request.param == "kernels",
        max_small_flops=0,
        min_kernel_flops=0,
        min_flops_per_thread=1,
        min_lazy_cells=0,
    )
    with use_config(config):
        yield
