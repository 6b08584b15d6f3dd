import pytest

from longaxis._backends.cpu.kernels import loader


@pytest.fixture
def kernel_library():
    """Skip the test in an installation that runs on BLAS."""
    result = loader.load_library()
    if result.library is None:
        pytest.skip(f"no kernels: {result.reason}")
    return result


@pytest.fixture(params=["kernels", "numpy"])
def with_and_without_kernels(request, monkeypatch):
    if request.param == "kernels":
        request.getfixturevalue("kernel_library")
    else:
        monkeypatch.setattr(loader, "load_library", loader.LoadResult)
