"""The direct eigensolver, on matrices whose spectra are known."""

import numpy as np
import pytest

from longaxis._backends.config import ExecutionConfig
from longaxis._backends.cpu import eigh
from longaxis._backends.cpu.backend import CpuBackend

EPS = np.finfo(float).eps


@pytest.fixture(params=["kernels", "lapack"])
def backend(request):
    if request.param == "kernels":
        request.getfixturevalue("kernel_library")
    return CpuBackend(ExecutionConfig(use_kernels=request.param == "kernels"))


def make_matrix(values):
    q = np.linalg.qr(np.random.default_rng(0).normal(size=(len(values),) * 2))[0]
    matrix = q * values @ q.T
    return (matrix + matrix.T) / 2, np.sort(values)[::-1]


def make_second_differences(n):
    values = 4 * np.sin(np.arange(n, 0, -1) * np.pi / (2 * n + 2)) ** 2
    return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1), values


DISTINCT_SPECTRA = {
    "harmonic": lambda n: make_matrix(1 / np.arange(1, n + 1)),
    "steep": lambda n: make_matrix(np.logspace(0, -9, n)),
    "flat": lambda n: make_matrix(np.linspace(1, 1.001, n)),
    "close pairs": lambda n: make_matrix(1 + np.arange(n) // 2 + 1e-8 * np.arange(n)),
    "diagonal": lambda n: (np.diag(np.arange(n) + 1.0), np.arange(n, 0.0, -1)),
    "tridiagonal": make_second_differences,
}
REPEATED_SPECTRA = {
    "pairs": lambda n: make_matrix(1.0 + np.arange(n) // 2),
    "low rank": lambda n: make_matrix(np.maximum(np.arange(n) - n + 6.0, 0)),
    "identity": lambda n: (np.eye(n), np.ones(n)),
}


def assert_eigenpairs(backend, matrix, expected, k, magnitude=1.0):
    values, vectors = backend.eigh(matrix * magnitude, lambda _: k)
    values, tolerance = values / magnitude, 50 * EPS * expected[0]
    np.testing.assert_allclose(values, expected[:k], rtol=0, atol=tolerance)
    assert np.linalg.norm(matrix @ vectors - vectors * values, axis=0).max() < tolerance
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(k), atol=50 * EPS)


@pytest.mark.parametrize("n", [48, 49, 55, 131])
@pytest.mark.parametrize("case", DISTINCT_SPECTRA | REPEATED_SPECTRA)
def test_known_spectra(backend, case, n, monkeypatch):
    if case in DISTINCT_SPECTRA and backend.has_kernels:
        # The kernels must not fall back to LAPACK.
        monkeypatch.setattr("scipy.linalg.eigh_tridiagonal", None)
    for k in 1, 9, 33, n:
        assert_eigenpairs(backend, *(DISTINCT_SPECTRA | REPEATED_SPECTRA)[case](n), k)


@pytest.mark.parametrize("magnitude", [1e-250, 1e250])
def test_any_magnitude(backend, magnitude):
    assert_eigenpairs(backend, *DISTINCT_SPECTRA["harmonic"](60), 10, magnitude)


def test_large_matrices_are_reduced_by_lapack(backend, monkeypatch):
    monkeypatch.setattr(eigh, "MAX_KERNEL_REDUCTION_BYTES", 0)
    assert_eigenpairs(backend, *DISTINCT_SPECTRA["harmonic"](60), 10, 1e6)


def test_the_count_may_depend_on_the_values(backend):
    matrix, expected = DISTINCT_SPECTRA["harmonic"](200)
    values, _ = backend.eigh(matrix, lambda leading: int((leading > 1 / 90.5).sum()) + 1)
    np.testing.assert_allclose(values, expected[:91])


@pytest.mark.parametrize("case", DISTINCT_SPECTRA)
def test_vectors_for_float32_are_orthogonal_in_float32(backend, case):
    _, vectors = backend.eigh(DISTINCT_SPECTRA[case](90)[0], lambda _: 90, eps=2.0**-23)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(90), atol=2.0**-23)
