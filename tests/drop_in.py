"""A pytest plugin that runs scikit-learn's own installed tests against our classes.

PYTHONPATH=tests pytest -p drop_in --pyargs sklearn.decomposition.tests.test_pca
"""

import importlib.util
import os
import re

os.environ.setdefault("SCIPY_ARRAY_API", "1")

import numpy as np
import pytest

import longaxis

longaxis.patch_sklearn()

EXPECTED_FAILURES = {
    "::test_pca_svd_solver_auto": "reads the private name _fit_svd_solver",
    "::test_pca_validation": "matches scikit-learn's wording",
    "::test_n_components_mle_error": "matches scikit-learn's wording",
    "::test_fit_mle_too_few_samples": "matches scikit-learn's wording",
    "::test_sparse_pca_solver_error": "a restriction: here every solver takes sparse input",
    "::test_array_api_error_and_warnings": "a restriction: here every solver takes tensors",
    "::test_incremental_pca_sparse": "a restriction: here partial_fit takes sparse input",
    "::test_incremental_pca_validation": "its wording, and a restriction on the first batch",
    "::test_incremental_pca_set_params": "a restriction: here n_components may change midway",
    r"::test_pca_score\[": "needs the fault by which whiten=True changes the likelihood",
    r"::test_too_many_components\[arpack-55": "a restriction: here all components may be requested",
    r"::test_precomputed_kernel_not_psd\[randomized": "needs a solver that selects by magnitude",
}


@pytest.fixture
def global_random_seed():
    return 42


@pytest.fixture(params=["float32", "float64"])
def global_dtype(request):
    return np.dtype(request.param).type


def has_cuda():
    has_torch = importlib.util.find_spec("torch") is not None
    return has_torch and importlib.import_module("torch").cuda.is_available()


def pytest_collection_modifyitems(items):
    for item in items:
        if "torch-cuda" in item.name and not has_cuda():
            # scikit-learn's own check for a device fails on a CUDA build without a GPU.
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        for pattern, reason in EXPECTED_FAILURES.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
