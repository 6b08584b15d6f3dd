"""Dense kernels against integer arithmetic, for every signature and at the edges of their tiles."""

import numpy as np
import pytest

from longaxis._backends.cpu.kernels import dense, scatter
from longaxis._backends.cpu.kernels.abi import DENSE_DTYPES
from longaxis._backends.cpu.kernels.buffers import FLOAT32, FLOAT64, allocate_aligned, round_up
from longaxis._backends.cpu.kernels.loader import has_integer_products

pytestmark = pytest.mark.usefixtures("kernel_library")

LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "column slice": lambda x: np.hstack([x, x, x])[:, : x.shape[1]],
}
SHAPES = [(1, 1, 1), (7, 3, 2), (33, 16, 16), (541, 37, 9), (70, 600, 33), (150, 20, 270)]
NO_TRANSFORM = None, None


def allocate_scatter(d):
    return allocate_aligned((d, round_up(d, 32)), FLOAT64)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("storage_dtype", "compute_dtype"), DENSE_DTYPES)
def test_products_of_integers_are_exact(layout, storage_dtype, compute_dtype):
    dtype = np.dtype(compute_dtype)
    assert dense.is_supported(np.dtype(storage_dtype), dtype)
    for n, d, k in SHAPES:
        rng = np.random.default_rng(n)
        values = rng.integers(0 if storage_dtype[0] == "u" else -4, 9, (n, d))
        x = LAYOUTS[layout](values.astype(storage_dtype))
        v, y, offset = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(d, k), (n, k), k])
        weights = rng.integers(0, 3, n) ** 2.0
        for shift in None, rng.integers(0, 9, d) + 0.0:
            z = values - (0.0 if shift is None else shift)
            scores, actual = z @ v - offset, np.empty((n, k), dtype)
            dense.matmat([(x, shift, actual)], v, offset)
            np.testing.assert_array_equal(actual, scores)
            np.testing.assert_array_equal(dense.rmatmat([(x, shift, y)], d, k, dtype), z.T @ y)
            product, sums = dense.normal_matmat([(x, shift, weights)], v, offset)
            np.testing.assert_array_equal(product, z.T * weights @ scores)
            np.testing.assert_array_equal(sums, weights @ scores)
        column_sums = scatter.compute_column_sums(x, weights, shift)
        np.testing.assert_array_equal(column_sums, [weights @ z, weights @ z**2])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("storage_dtype", "compute_dtype"), DENSE_DTYPES)
def test_scatter_of_integers_is_exact(layout, storage_dtype, compute_dtype):
    for n, d in (1, 1), (7, 3), (541, 37), (531, 101), (270, 401):
        rng = np.random.default_rng(n)
        values = rng.integers(0 if storage_dtype[0] == "u" else -4, 9, (n, d))
        x = LAYOUTS[layout](values.astype(storage_dtype))
        a, b, p, q = (rng.integers(0, 3, length) + 0.0 for length in (n, d, n, d))
        # Without factors, wide matrices take the 16-bit products.
        for transforms, z, factor in [
            (((a, None), (b, None)), values - a[:, None] - b, np.ones(n)),
            (((a, p), (b, q)), (values - a[:, None] - b) * np.outer(p, q), p),
        ]:
            out = allocate_scatter(d)
            sums = scatter.add_scatter(out, None, x, np.dtype(compute_dtype), *transforms, 0)
            np.testing.assert_array_equal(np.tril(out[:, :d]), np.tril(z.T @ z))
            np.testing.assert_array_equal(sums, factor @ z)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_products_write_only_their_own_rows(dtype):
    rng = np.random.default_rng(0)
    for n in *range(1, 20), 517, 529, 1033:
        for k in 1, 2, 3, 5, 9, 17, 25, 129:
            x, v = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(n, 5), (5, k)])
            padded = np.full((n + 64, k), np.inf, dtype)
            dense.matmat([(x, None, padded[32:-32])], v, np.zeros(k, dtype))
            np.testing.assert_array_equal(padded[32:-32], x @ v)
            assert np.isinf(padded[:32]).all()
            assert np.isinf(padded[-32:]).all()


def test_scatter_writes_only_its_own_rows():
    for d in *range(1, 20), 97, 193, 199:
        x, out = np.full((5, d), 0.5), allocate_aligned((d + 8, round_up(d, 32)), FLOAT64)
        scatter.add_scatter(out[:d], None, x, FLOAT64, (np.ones(5), None), NO_TRANSFORM, 0)
        np.testing.assert_array_equal(np.tril(out[:d, :d]), 1.25 * np.tri(d))
        assert not out[d:].any()


def test_quantization_error_is_unbiased_and_within_its_recorded_step():
    if not has_integer_products():
        pytest.skip("this target has no integer products")
    n, d = 8192, 100
    x = np.random.default_rng(0).normal(size=(n, d)).astype(FLOAT32)
    out, step_squares = allocate_scatter(d), np.zeros(d)
    scatter.add_scatter(out, step_squares, x, FLOAT32, NO_TRANSFORM, NO_TRANSFORM, 0)
    assert step_squares.all()
    errors = (out[:, :d] - x.T.astype(float) @ x)[np.tril_indices(d, -1)]
    # Each of two factors has a rounding error of variance step² / 6.
    expected_deviation = np.sqrt(n * step_squares.mean() / 3)
    assert 0.5 * expected_deviation < errors.std() < expected_deviation
    assert abs(errors.mean()) < 4 * expected_deviation / np.sqrt(len(errors))


@pytest.mark.parametrize("dtype", [">f8", "?", "u8", "g", "c8"])
def test_other_dtypes_are_rejected_not_misread(dtype):
    if np.dtype(dtype).str == FLOAT64.str:
        pytest.skip("long double is float64 here")
    assert not dense.is_supported(np.dtype(dtype), FLOAT64)
    with pytest.raises(AttributeError):
        scatter.compute_column_sums(np.ones((3, 2), dtype), None, None)


def test_mismatched_buffers_are_rejected():
    x, v = np.ones((4, 3)), np.ones((3, 2))
    with pytest.raises(ValueError, match="C-order"):
        dense.matmat([(x, None, np.empty((4, 2), order="F"))], v, v[0])
    with pytest.raises(ValueError, match="2 columns, but v has 3 rows"):
        dense.normal_matmat([(x[:, :2], None, None)], v, v[0])
    with pytest.raises(ValueError, match="at least"):
        scatter.add_scatter(np.zeros((3, 3)), None, x, FLOAT64, NO_TRANSFORM, NO_TRANSFORM, 0)
