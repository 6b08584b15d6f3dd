import dask.array as da
import numpy as np
import pytest
from reference import assert_accuracy, make_ellipsoid, make_normal
from sklearn.datasets import load_wine

from longaxis import PCA, InputError
from longaxis._core.impute import fit_impute
from longaxis._core.options import FitOptions
from longaxis._core.parallel_analysis import compute_null_variances, select_parallel_rank
from longaxis._io.table import open_table

COMPLETE = make_ellipsoid(300, 12, [5, 4, 3]) + 0.05 * make_normal(5, 300, 12) + 100
IS_MISSING = np.random.default_rng(0).random(COMPLETE.shape) < 0.1
INCOMPLETE = np.where(IS_MISSING, np.nan, COMPLETE)


@pytest.mark.parametrize("k", [3, None])
def test_estimates_are_as_close_as_the_noise_allows(k):
    completed, model = fit_impute(INCOMPLETE, FitOptions(k))
    assert len(model.axes) == 3
    np.testing.assert_array_equal(completed[~IS_MISSING], COMPLETE[~IS_MISSING])
    assert np.sqrt(np.mean((completed - COMPLETE)[IS_MISSING] ** 2)) < 0.08


def test_rows_without_values_do_not_shrink_the_variances():
    padded = np.r_[COMPLETE, np.full_like(COMPLETE, np.nan)]
    assert_accuracy(pca := PCA(2, missing="impute").fit(padded), COMPLETE)
    assert pca.n_samples_ == 300


def test_groups_of_columns_that_share_no_row_are_refused():
    x = COMPLETE.copy()
    x[:150, :5] = x[150:, 5:] = np.nan
    with pytest.raises(InputError, match=r"Columns 0 and 5 .* no row observes together"):
        PCA(2, missing="impute").fit(x)


def test_new_rows_are_scored_from_their_observed_values():
    for train in (INCOMPLETE[:200], COMPLETE[:200]):
        pca = PCA(3, missing="impute").fit(train)
        scores = pca.transform(INCOMPLETE[200:])
        assert np.abs(scores - pca.transform(COMPLETE[200:])).max() < 0.4
        np.testing.assert_allclose(
            pca.transform(da.from_array(INCOMPLETE[200:], 30)).compute(), scores
        )
        np.testing.assert_allclose(pca.transform(np.full((1, 12), np.nan)), 0, atol=1e-12)


def test_weights_and_batches_give_the_same_estimates():
    repeats = np.arange(300) % 3
    expected = (
        PCA(3, missing="impute").fit(np.repeat(INCOMPLETE, repeats, axis=0)).explained_variance_
    )
    pca = PCA(3, missing="impute").fit(iter(np.split(INCOMPLETE, 3)), sample_weight=repeats)
    np.testing.assert_allclose(pca.explained_variance_, expected, rtol=1e-6)


def test_what_cannot_be_estimated_is_refused():
    with pytest.raises(InputError, match="Column 12 has no values"):
        PCA(missing="impute").fit(np.c_[INCOMPLETE, np.full(300, np.nan)])
    with pytest.raises(InputError, match=r"row 300 .* infinity"):
        PCA(missing="impute").fit(np.r_[INCOMPLETE, np.full((1, 12), np.inf)])


@pytest.mark.parametrize(
    ("x", "rank"), [(COMPLETE, 3), (make_normal(1, 300, 12), 0), (COMPLETE[:, :1], 0)]
)
def test_parallel_analysis_finds_the_planted_rank(x, rank):
    variances = PCA(scale=True).fit(x).explained_variance_
    assert (
        select_parallel_rank(
            variances, compute_null_variances(x, len(variances), FitOptions(scale=True))
        )
        == rank
    )


@pytest.mark.filterwarnings("error")
def test_empty_blocks_do_not_become_a_component(shared):
    """Long bonds were first issued after rates had fallen, so their means are far too low."""
    x = open_table(shared / "messy/jgb_yields.csv").read_all(allow_missing=True).values
    completed, _ = fit_impute(x, FitOptions(3, scale=True))
    spreads = (completed[:, 9:] - x[:, [8]])[np.isnan(x[:, 9:])]
    assert np.quantile(spreads, 0.01) > -1.5 and np.quantile(spreads, 0.99) < 4


def test_a_large_table_is_estimated_as_its_rows_are_alone():
    pca = PCA(3, missing="impute").fit(INCOMPLETE)
    alone = np.vstack([pca.transform(row[None]) for row in INCOMPLETE[:50]])
    many = pca.transform(np.tile(INCOMPLETE[:50], (1500, 1)))
    np.testing.assert_allclose(many, np.tile(alone, (1500, 1)), atol=1e-9)


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_estimates_follow_the_unit(unit):
    completed = fit_impute(INCOMPLETE * unit, FitOptions(3))[0]
    np.testing.assert_allclose(
        completed / unit, fit_impute(INCOMPLETE, FitOptions(3))[0], atol=1e-4
    )


@pytest.mark.parametrize("k", [0.8, None, 3])
def test_a_weight_is_a_frequency(k):
    x = load_wine().data[:40]
    x[np.random.default_rng(0).random(x.shape) < 0.2] = np.nan
    weights = np.where(np.arange(40) < 20, 5, 0)
    x[20:] *= np.arange(20)[:, None]
    weighted = PCA(k, scale=True, missing="impute").fit(x, sample_weight=weights)
    repeated = PCA(k, scale=True, missing="impute").fit(np.repeat(x, weights, axis=0))
    np.testing.assert_allclose(weighted.explained_variance_, repeated.explained_variance_, 1e-4)
