"""scikit-learn's own checks and tests of TruncatedSVD and KernelPCA."""

import os
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn.decomposition
from reference import make_harmonic
from sklearn.utils.estimator_checks import parametrize_with_checks

from longaxis import InputError, KernelPCA, TruncatedSVD


@parametrize_with_checks(
    [TruncatedSVD(), KernelPCA(), KernelPCA(2, kernel="rbf"), KernelPCA(2, kernel="precomputed")]
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_scikit_learns_own_tests_pass(tmp_path):
    modules = [f"sklearn.decomposition.tests.test_{n}" for n in ("truncated_svd", "kernel_pca")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "drop_in", "--pyargs", *modules]
    paths = [str(Path(__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]


@pytest.mark.parametrize("estimator_type", [TruncatedSVD, KernelPCA])
def test_parameters_and_defaults_equal_scikit_learns(estimator_type):
    expected = getattr(sklearn.decomposition, estimator_type.__name__)().get_params()
    assert estimator_type().get_params() == expected


@pytest.mark.parametrize(
    "estimator", [TruncatedSVD(2), KernelPCA(2, kernel="rbf", fit_inverse_transform=True)], ids=repr
)
def test_pickle_names_only_the_public_class_and_has_a_version(estimator):
    x = make_harmonic(40, 5)
    data = pickle.dumps(estimator.fit(x))
    strings = {value for _, value, _ in pickletools.genops(data) if isinstance(value, str)}
    assert {value for value in strings if value.startswith("longaxis")} == {"longaxis"}
    np.testing.assert_array_equal(pickle.loads(data).transform(x), estimator.transform(x))
    state = estimator.__getstate__() | {"_longaxis_state_version": 1000}
    with pytest.raises(InputError, match="Upgrade"):
        type(estimator)().__setstate__(state)


@pytest.mark.parametrize("estimator", [TruncatedSVD(2), KernelPCA(2)], ids=repr)
def test_missing_value_error_recommends_no_absent_parameter(estimator):
    x = make_harmonic(40, 5)
    estimator.fit(x)
    x[7, 3] = np.nan
    for method in estimator.transform, estimator.fit:
        with pytest.raises(InputError, match=r"row 7 .*column 3.*Impute it first"):
            method(x)
