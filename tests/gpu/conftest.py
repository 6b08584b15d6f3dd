import os

import pytest

try:
    import torch
except ImportError:
    collect_ignore_glob = ["*.py"]
else:
    if not torch.cuda.is_available():
        # Triton reads this when it is imported, and then runs kernels on CPU tensors.
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def device():
    """The first card, or else the CPU."""
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
