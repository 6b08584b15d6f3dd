"""Inputs at the margins of precision and range, and batches that differ from one another."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from reference import assert_accuracy, make_ellipsoid, make_harmonic, make_normal

from longaxis import PCA, InputError, load


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("wide", [False, True])
def test_long_sums_of_equal_float32_terms(execution, wide, center):
    levels = np.minimum(np.random.default_rng(0).geometric(0.6, 600_000), 4) - 1
    x = np.float32(1.1) * np.eye(4, dtype="f4")[levels]
    x = x.T if wide else x
    assert_accuracy(PCA(2, svd_solver="krylov", center=center).fit(sp.csr_array(x)), x)


def test_axes_below_the_precision_of_a_wide_float32_stream_are_orthogonal():
    x = (make_ellipsoid(20, 3000, [1e5, *1 / np.arange(2, 20)]) + 1e3).astype("f4")
    assert_accuracy(PCA(10, svd_solver="gram").partial_fit(x), x)


def test_an_uncentered_constant_column_keeps_its_size_beside_extreme_ones():
    x = np.c_[make_normal(0, 30, 2) * 1e200, np.full(30, 5.0)]
    assert_accuracy(PCA(center=False, scale=True).fit(x), x)
    with pytest.raises(InputError, match="too large"):
        PCA(center=False, scale=True).fit(x * [1, 1, 1e200])


@pytest.mark.parametrize("unit", [1e-200, 1e200])
@pytest.mark.parametrize("k", [2, 4])
def test_a_scaled_model_in_extreme_units_scores_and_saves(tmp_path, unit, k):
    x = make_harmonic(40, 4)
    plain, pca = PCA(k, scale=True).fit(x), PCA(k, scale=True).fit(x * unit)
    expected = plain.score_samples(x) - 4 * np.log(unit)
    np.testing.assert_allclose(pca.score_samples(x * unit), expected, rtol=1e-12)
    pca.save(tmp_path / "m.npz")
    scores = load(tmp_path / "m.npz").transform(sp.csr_array(x * unit))
    np.testing.assert_allclose(scores, plain.transform(x), atol=1e-12)


@pytest.mark.parametrize("weights", [np.full(60, 2), np.arange(60) % 7])
def test_a_weighted_column_whose_squares_underflow_is_not_taken_for_empty(execution, weights):
    x = np.c_[make_normal(0, 60, 2), np.eye(60)[1] * 1e-200]
    assert_accuracy(PCA(scale=True).fit(x, sample_weight=weights), x, weights)


@pytest.mark.parametrize("unit", [1e-25, 1e-42])
def test_float32_columns_whose_squares_underflow_but_whose_sums_do_not(unit):
    x = (make_normal(0, 3000, 8) * unit).astype("f4")
    pca = PCA(2, scale=True).fit(x)
    assert_accuracy(pca, x)
    np.testing.assert_allclose(pca.transform(x).var(0, ddof=1), pca.explained_variance_, rtol=1e-4)
    with pytest.raises(InputError, match="float32 cannot hold"):
        PCA(2).fit(x)


@pytest.mark.parametrize("solver", ["auto", "covariance_eigh", "krylov"])
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_a_sparse_row_that_has_nearly_all_the_weight(execution, solver, dtype):
    x = (make_normal(0, 300, 200) * (make_normal(1, 300, 200) > 2.9)).astype(dtype)
    weights = 1 + np.random.default_rng(2).random(300)
    x[7, :3], weights[7] = 30, 1e12
    for scale in False, True:
        pca = PCA(3, svd_solver=solver, scale=scale)
        assert_accuracy(pca.fit(sp.csr_array(x), sample_weight=weights), x, weights)


def test_true_stored_twice_counts_once(execution):
    columns = np.random.default_rng(0).integers(0, 20, 1200)
    x = sp.csr_array((np.ones(1200, bool), columns.copy(), 6 * np.arange(201)))
    assert_accuracy(PCA(3, svd_solver="krylov").fit(x), x)
    np.testing.assert_array_equal(x.indices, columns)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_a_stream_whose_variance_float32_cannot_hold_is_refused(unit):
    pca = PCA(2).partial_fit((make_harmonic(20, 3) * unit).astype("f4"))
    with pytest.raises(InputError, match="float32 cannot hold"):
        pca.transform(np.ones((1, 3)))


def test_a_kept_variance_that_would_lose_its_digits_is_refused():
    x = (make_ellipsoid(20, 2, [1, 1e-4]) * 1e-18).astype("f4")
    assert PCA(1).fit(x).explained_variance_ == pytest.approx(1e-36, rel=1e-4, abs=0)
    with pytest.raises(InputError, match="float32 cannot hold"):
        PCA(2).fit(x)


def test_a_huge_constant_column_in_a_sparse_matrix(execution):
    x = np.c_[make_normal(0, 30, 2), np.full(30, 1e200)]
    assert_accuracy(PCA(2, svd_solver="krylov").fit(sp.csr_array(x)), x)


def test_missing_values_are_estimated_in_extreme_units():
    x, pca = make_harmonic(60, 5), PCA(2, scale=True, missing="impute")
    x[::7, 2] = np.nan
    np.testing.assert_allclose(pca.fit_transform(x * 1e200), pca.fit_transform(x), atol=1e-6)


@pytest.mark.parametrize("scale", [False, True])
def test_an_outlying_first_row_does_not_degrade_float32_totals(scale):
    x = np.where(make_normal(0, 1_000_000, 3) > 0, 0.7, 0.1).astype("f4")
    x[0, :2] = 12345.6, -7654.3
    pca = PCA(2, scale=scale).fit(x)
    assert_accuracy(pca, x)
    np.testing.assert_allclose(pca.var_, x.var(axis=0, dtype=float), rtol=1e-5)


def to_tensor(x):
    return pytest.importorskip("torch").asarray(x)


@pytest.mark.parametrize("solver", ["auto", "krylov"])
@pytest.mark.parametrize("first", [np.int8, np.float64, sp.csr_array])
@pytest.mark.parametrize("later", [np.asarray, sp.csr_array, to_tensor])
def test_batches_of_different_kinds(solver, first, later):
    x = 3 * make_harmonic(60, 5)
    x[:30] = np.rint(x[:30])
    batches = [first(x[:30]), later(x[30:])]
    pca = PCA(2, svd_solver=solver).fit(batches)
    assert_accuracy(pca, x)
    np.testing.assert_allclose(pca.transform(batches), pca.transform(x), atol=1e-12)


def test_a_batch_more_precise_than_the_first_is_refused():
    x = make_harmonic(20, 3)
    with pytest.raises(InputError, match=r"batch 1 .* holds float64, .* float32"):
        PCA().fit([x.astype("f4"), x])


def test_options_may_be_narrow_numpy_scalars():
    x = make_harmonic(400, 300)
    assert_accuracy(PCA(np.uint8(2), ddof=np.float16(1)).fit(x), x)


@pytest.mark.parametrize("solver", ["covariance_eigh", "krylov", "full"])
def test_an_outlying_first_row_costs_the_scale_no_precision(solver):
    x = np.random.default_rng(0).standard_normal((200_000, 4))
    x[0] = [1e9, -3e8, 7e8, 1e7]
    exact = np.asarray(x.astype(np.longdouble, order="F").std(axis=0, ddof=1), float)
    np.testing.assert_allclose(
        PCA(2, scale=True, svd_solver=solver).fit(x).scale_, exact, rtol=1e-13
    )


@pytest.mark.filterwarnings("error")
def test_randomized_is_exact_and_silent_when_its_basis_spans_wide_data():
    x = np.random.default_rng(0).random((4, 150))
    assert_accuracy(PCA(svd_solver="randomized").fit(x), x)


def test_inconsistent_shapes_are_refused():
    x = np.random.default_rng(0).random((40, 6))
    m = sp.csr_array(x)
    for indices, indptr in (
        (m.indices + 1, m.indptr),
        (m.indices - 1, m.indptr),
        (m.indices, np.r_[0, 99, m.indptr[2:]]),
    ):
        with pytest.raises(InputError, match="outside its shape"):
            PCA(2).fit(sp.csr_array((m.data, indices, indptr), shape=x.shape))
    with pytest.raises(InputError, match="12 columns, not the expected 6"):
        PCA(2).fit(da.from_array(x, (20, 6)).map_blocks(lambda b: np.hstack([b, b])))
    for matrix in sp.csc_array(x), sp.coo_array(x), sp.bsr_array(x):
        (matrix.row if matrix.format == "coo" else matrix.indices)[0] = 10**8
        for method in PCA(2).fit, PCA(2).fit(x).transform:
            with pytest.raises(InputError, match="outside its shape"):
                method(matrix)
    pca = PCA(2).fit(x)
    pca.components_, pca.mean_ = pca.components_[:, :3], pca.mean_[:3]
    with pytest.raises(InputError, match="each of the 6 columns"):
        pca.transform(x)


def test_a_scale_without_an_inverse_is_refused():
    with pytest.raises(InputError, match="too large or too small"):
        PCA(2, scale=True).fit(np.random.default_rng(0).random((40, 6)) * 1e-310)


def test_sparse_integers_beyond_float64_are_refused():
    x = np.random.default_rng(0).integers(0, 100, (40, 3)) + np.array([0, 2**60, 0])
    with pytest.raises(InputError, match="beyond 2⁵³"):
        PCA(2).fit(sp.csr_array(x))
