import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn.decomposition
from reference import make_ellipsoid, make_harmonic, make_normal
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from longaxis import PCA, AccuracyWarning, IncrementalPCA, InputError
from longaxis._solvers.criteria import count_components_for_fraction


@parametrize_with_checks([PCA(2), IncrementalPCA(2), PCA(2, scale=True, missing="impute")])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_scikit_learns_own_tests_pass(tmp_path):
    modules = [f"sklearn.decomposition.tests.test_{name}" for name in ("pca", "incremental_pca")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "drop_in", "--pyargs", *modules]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


def test_standardized_wine_keeps_55_percent_in_two_components():
    ratios = PCA(2, scale=True).fit(load_wine().data).explained_variance_ratio_
    assert round(100 * ratios.sum(), 2) == 55.41


def test_attributes_equal_those_of_scikit_learns_svd():
    x = load_digits().data
    ours, theirs = PCA(0.9).fit(x), sklearn.decomposition.PCA(0.9, svd_solver="full").fit(x)
    for name in (name for name in vars(theirs) if name.endswith("_")):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9)
    np.testing.assert_allclose(ours.score_samples(x), theirs.score_samples(x))


@pytest.mark.parametrize("seed", range(12))
def test_minkas_estimate_equals_scikit_learns(seed):
    x = make_ellipsoid(60, 9, np.linspace(3, 0.3, seed % 6 + 1), seed) + 0.4 * make_normal(
        seed + 50, 60, 9
    )
    assert PCA("mle").fit(x).n_components_ == sklearn.decomposition.PCA("mle").fit(x).n_components_


def test_in_a_grid_search_with_frames_out():
    x, y = load_wine(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(PCA(scale=True), LogisticRegression()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 5]}, cv=3).fit(x, y)
    assert search.best_params_ == {"pca__n_components": 5}
    scores = pickle.loads(pickle.dumps(search.best_estimator_))[0].transform(x[10:20])
    assert list(scores) == [f"pca{i}" for i in range(5)]
    assert list(scores.index) == list(range(10, 20))
    assert isinstance(PCA(2).set_output(transform="polars").fit_transform(x), pl.DataFrame)


@pytest.mark.parametrize("shape", [(200, 6), (9, 30)])
@pytest.mark.parametrize("k", [0, 3])
def test_the_likelihood_is_that_of_the_model_covariance(shape, k):
    x = make_harmonic(*shape) * np.arange(1, shape[1] + 1)
    for scale in (False, True):
        pca = PCA(k, whiten=True, scale=scale).fit(x)
        covariance = pca.get_covariance()
        units = np.var(x, axis=0, ddof=1) if scale else 1
        assert (covariance.diagonal() / units).sum() == pytest.approx(
            (x.var(0, ddof=1) / units).sum()
        )
        expected = multivariate_normal(x.mean(axis=0), covariance).logpdf(x)
        np.testing.assert_allclose(pca.score_samples(x), expected)
        np.testing.assert_allclose(pca.get_precision() @ covariance, np.eye(shape[1]), atol=1e-9)
        assert pca.inverse_transform(pca.transform(x)).shape == shape


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_whitening_zeroes_noise_and_keeps_small_columns(execution, dtype):
    deficient = (make_ellipsoid(400, 8, [400, 300, 200]) + 1e3).astype(dtype)
    variances = PCA(whiten=True).fit_transform(deficient).var(axis=0, ddof=1)
    np.testing.assert_allclose(variances, [1, 1, 1, 0, 0, 0, 0, 0], atol=1e-4)
    graded = (make_normal(0, 400, 3) * [1e4, 1, 1e-3]).astype(dtype)
    np.testing.assert_allclose(PCA(whiten=True).fit_transform(graded).var(0, ddof=1), 1, atol=1e-3)


def test_edited_components_are_used():
    x = make_harmonic(50, 4)
    pca = PCA(2).fit(x)
    before = pca.transform(x)
    pca.components_ = -pca.components_
    np.testing.assert_allclose(pca.transform(x), -before)


def test_a_named_solver_is_the_one_that_runs_and_reports_its_error():
    x = make_normal(0, 300, 80)
    with pytest.warns(AccuracyWarning, match=r"relative residual of \d"):
        approximate = PCA(5, svd_solver="randomized", iterated_power=1, random_state=0).fit(x)
    exact = PCA(5).fit(x)
    assert approximate.plan_.route == "randomized"
    errors = exact.singular_values_ - approximate.singular_values_
    assert (errors > 1e-3).all()
    assert (errors < approximate.accuracy_.singular_value_error).all()
    tight, loose = (PCA(2, svd_solver="arpack", tol=tol).fit(x) for tol in (0, 1e-2))
    assert tight.accuracy_.residual.max() < 1e-13 < loose.accuracy_.residual.max() < 1e-1


def test_krylov_falls_back_when_it_converges_slowly():
    steep = PCA(2).fit(make_ellipsoid(3000, 900, 0.5 ** np.arange(30)))
    assert steep.plan_.route == "krylov"
    deviations = np.linspace(1, 0.9, 900)
    flat = PCA(2).fit(make_ellipsoid(3000, 900, deviations))
    assert flat.plan_.route == "covariance"
    np.testing.assert_allclose(flat.explained_variance_, deviations[:2] ** 2, rtol=1e-9)


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, pd.DataFrame, np.transpose])
def test_no_full_copy_is_made(convert):
    x = convert(np.random.default_rng(0).random((300_000, 50)))
    PCA(3).fit(x)
    tracemalloc.start()
    PCA(3).fit(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (0.7 if convert is np.transpose else 0.05) * 120e6


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[1, 2], [3, "x"]], r"row 1 \(counted from 0\), column 1: The value is not a number"),
        ([[1, 2], [3]], "Row 1 .* has 1 values"),
        ([[1, 2], [None, 3]], "row 1 .* NaN"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 3), "row 1 .*, column 0: .* missing value"),
        ([[1.0, 2.0]], "1 sample"),
        (np.empty((0, 3)), "0 sample"),
        ([1.0, 2.0, 3.0], "Reshape"),
        (np.ones((4, 2, 2)), "flattens"),
        (np.ones((3, 2), complex), "Complex"),
        (pd.DataFrame({"a": [1, 2], "b": ["1", "two"]}), "row 1 .*, column 'b'"),
        (pd.DataFrame({"a": [1, 2], "b": pd.array([1, None], "Int64")}), "row 1 .* 'b': .* NaN"),
        (pd.DataFrame({"a": [1, 2], "when": pd.date_range("2020", periods=2)}), "'when' holds"),
        (pl.DataFrame({"a": [1, 2], "b": [3, None]}), "row 1 .* 'b': .* NaN"),
        (pl.DataFrame({"a": [1, 2], "b": ["x", "y"]}), "row 0 .*, column 'b'"),
        (iter([]), "no batches"),
        ([np.ones((2, 3)), np.ones((2, 4))], "batch 1"),
    ],
)
def test_invalid_data_is_named(data, message):
    with pytest.raises(InputError, match=message):
        PCA().fit(data)


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"n_components": 4}, None, "at most 3"),
        ({"n_components": 1.0}, None, "n_components must be"),
        ({"n_components": -1}, None, "n_components must be"),
        ({"n_components": 0.5, "svd_solver": "arpack"}, None, 'Use svd_solver="auto"'),
        ({"svd_solver": "fast"}, None, "one of 'auto'"),
        ({"scale": "yes"}, None, "True or False"),
        ({}, [0.2] * 5, "ddof=0"),
        ({}, np.full(5, 0.2, "f4"), "ddof=0"),
        ({}, [1, 1, -1, 1, 1], "row 2 .*: sample_weight is -1"),
        ({}, [1, 1], "each of the 5 rows"),
    ],
)
def test_invalid_options_are_named(options, weights, message):
    with pytest.raises(InputError, match=message):
        PCA(**options).fit(make_normal(0, 5, 3), sample_weight=weights)


def test_wrong_columns_are_refused_and_a_failed_fit_keeps_the_old_one():
    with pytest.raises(NotFittedError):
        PCA().transform(np.ones((2, 2)))
    frame = pd.DataFrame(make_harmonic(20, 3), columns=[2020, 2021, 2022])
    pca = PCA().fit(frame)
    with pytest.raises(InputError, match="Column 0 is 2022, but in the fit it was 2020"):
        pca.transform(frame[[2022, 2021, 2020]])
    with pytest.raises(ValueError, match="2 features"):
        pca.transform(np.ones((1, 2)))
    with pytest.raises(InputError, match="NaN"):
        pca.fit(np.full((5, 5), np.nan))
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(frame)), frame)


def test_a_job_too_large_for_memory_is_refused_before_it_starts():
    x = np.broadcast_to(np.float64(1), (10**6, 10**6))
    with pytest.raises(InputError, match=r"needs [\d,.]+ GB .* fewer components"):
        PCA().fit(x)


def test_a_small_fit_loads_no_heavy_library():
    script = (
        "import sys, numpy as np; from longaxis._core.fit import FitOptions, fit_pca;"
        "fit_pca(np.random.rand(5000, 20), FitOptions(2));"
        "print({'sklearn', 'numba', 'scipy', 'polars', 'torch', 'dask'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_fraction_must_be_exceeded_not_only_reached():
    assert count_components_for_fraction(np.array([0.5, 0.5]), 0.5) == 2
    assert count_components_for_fraction(np.array([0.5, 0.5]), 0.49) == 1
    assert count_components_for_fraction(np.array([0.5, 0.25]), 0.9) == 2


def test_an_error_has_its_parts_and_survives_pickling():
    with pytest.raises(InputError) as raised:
        PCA(4).fit(make_normal(0, 5, 3))
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.parameter, error.value, str(error)) == ("n_components", 4, str(raised.value))
    assert error.format_message(lambda option: f"-k {option.value}").startswith("-k 4 is too many")
