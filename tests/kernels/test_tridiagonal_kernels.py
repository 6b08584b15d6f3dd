"""The tridiagonal kernels against LAPACK."""

import numpy as np
import pytest

from longaxis._backends.cpu.kernels import tridiagonal

pytestmark = pytest.mark.usefixtures("kernel_library")


@pytest.mark.parametrize("n", [2, 3, 8, 9, 16, 17, 47, 131])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-14), ("f4", 1e-6)])
def test_eigenpairs_match_lapack(n, dtype, tolerance):
    factor = np.random.default_rng(n).normal(size=(n, n))
    matrix = (factor @ factor.T).astype(dtype)
    expected = np.linalg.eigvalsh(matrix.astype(float))[::-1]
    diagonal, off_diagonal, reflectors, tau = tridiagonal.tridiagonalize(matrix, 1 / expected[0])
    assert reflectors.dtype == tau.dtype == dtype
    values = tridiagonal.compute_eigenvalues(diagonal, off_diagonal, 0, n)
    np.testing.assert_allclose(values, expected / expected[0], rtol=0, atol=tolerance)
    vectors, residuals = tridiagonal.compute_eigenvectors(diagonal, off_diagonal, values)
    assert residuals.max() < 1e-14
    for i in reversed(range(n - 1)):
        reflector = np.concatenate([np.zeros(i + 1), [1], reflectors[i + 1 :, i]])
        vectors = vectors - tau[i] * np.outer(reflector, reflector @ vectors)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=0), 1, rtol=10 * tolerance)
    np.testing.assert_allclose(
        matrix / expected[0] @ vectors, vectors * values, rtol=0, atol=tolerance
    )


def test_float32_reflectors_stay_orthogonal_where_squares_underflow():
    scales = np.logspace(0, -16, 40)
    factor = scales[:, None] * np.random.default_rng(0).normal(size=(40, 40)) / 7
    *_, reflectors, tau = tridiagonal.tridiagonalize((factor @ factor.T).astype("f4"), 1)
    squared_norms = 1 + np.square(np.tril(reflectors, -1), dtype=float).sum(axis=0)
    np.testing.assert_allclose((tau * squared_norms)[tau != 0], 2, rtol=1e-6)
