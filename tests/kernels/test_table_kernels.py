"""Column gathering and imputation, which also have NumPy implementations."""

import numpy as np
import pytest

from longaxis._backends.cpu.kernels.abi import COLUMN_DTYPES
from longaxis._backends.cpu.kernels.columns import create_column_matrix
from longaxis._backends.cpu.kernels.imputation import MissingIndices

pytestmark = pytest.mark.usefixtures("with_and_without_kernels")


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_columns_of_mixed_dtypes_and_strides_are_gathered(dtype):
    x = np.random.default_rng(0).integers(0, 2, (70, 7)) * np.array([1, 9, 9, 9, 1, 9, 9])
    column_dtypes = [bool, "u1", "i4", "u2", "i8", "i8", "u1"]
    arrays = [x[:, j].astype(column_dtype) for j, column_dtype in enumerate(column_dtypes)]
    arrays[4], arrays[5] = x[:, 4], x[::-1, 5].copy()[::-1]
    matrix = create_column_matrix(arrays, np.dtype(dtype))
    for key in [np.s_[:], np.s_[3:68], np.s_[:, 2:6], np.s_[69:, 6:], np.array([5, 0, 60])]:
        np.testing.assert_array_equal(np.asarray(matrix[key]), x[key].astype(dtype), strict=True)
    np.testing.assert_array_equal(np.asarray(matrix[10:, 1:][5:9, 2:]), x[15:19, 3:])
    np.testing.assert_array_equal(matrix[10:, 1:][np.array([2])], x[[12], 1:])


@pytest.mark.parametrize(("column_dtype", "dtype"), COLUMN_DTYPES)
def test_every_column_signature_converts_as_numpy_does(column_dtype, dtype):
    column = np.arange(-100, 100).astype(column_dtype)
    matrix = create_column_matrix([column], np.dtype(dtype))
    np.testing.assert_array_equal(np.asarray(matrix), column[:, None].astype(dtype), strict=True)


def test_any_nonzero_byte_of_a_boolean_column_is_one():
    column = np.array([0, 1, 2, 255] * 20, np.uint8).view(bool)
    for dtype in bool, float:
        matrix = create_column_matrix([column], np.dtype(dtype))
        np.testing.assert_array_equal(np.asarray(matrix)[:, 0], [0, 1, 1, 1] * 20)


@pytest.mark.parametrize("column", [np.ones(3, ">f8"), np.ones(3, "f2"), np.array(["a"])])
def test_unreadable_columns_give_no_matrix(column):
    assert create_column_matrix([column], np.dtype(float)) is None


@pytest.mark.parametrize(("n", "d", "k"), [(1, 3, 1), (40, 6, 0), (50, 12, 4), (1500, 60, 20)])
def test_estimates_solve_each_row_system(n, d, k):
    rng = np.random.default_rng(0)
    mean, scale = rng.normal(size=d), rng.uniform(0.5, 2, d)
    components, shrinkage = np.linalg.qr(rng.normal(size=(d, d)))[0][:k], rng.uniform(0.3, 0.99, k)
    table, mask = rng.normal(size=(n, d)), rng.random((n, d)) < 0.15
    mask[0, 0], mask[1:2], mask[2:3] = True, True, False
    projector, expected = components.T * shrinkage @ components, []
    for z, m in zip((table - mean) / scale, mask, strict=True):
        system = np.eye(m.sum()) - projector[np.ix_(m, m)]
        expected += list(mean[m] + scale[m] * np.linalg.solve(system, projector[m] @ (z * ~m)))
    actual = MissingIndices(mask).estimate_values(table, mean, scale, components, shrinkage)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)


def test_a_complete_table_has_no_estimates():
    ones = np.ones(3)
    missing = MissingIndices(np.zeros((2, 3), bool))
    assert missing.estimate_values(np.ones((2, 3)), ones, ones, np.eye(3), ones / 2).size == 0
