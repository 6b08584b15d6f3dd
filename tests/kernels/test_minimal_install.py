"""The estimators and `load` run on arrays with only the `core` dependency group."""

import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
CORE_REQUIREMENTS = PROJECT["dependency-groups"]["core"]

SCRIPT = """
import sys
from importlib.machinery import PathFinder


class CoreFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in sys.argv[1:] else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = CoreFinder

import pickle

import numpy as np
import scipy.sparse

import longaxis

x = np.random.default_rng(0).random((3000, 120))
expected = np.linalg.eigvalsh(np.cov(x.T))[:-6:-1]
for estimator in longaxis.PCA(5), longaxis.IncrementalPCA(5):
    for data in x, scipy.sparse.csr_array(x):
        scores = estimator.fit_transform(data)
        np.testing.assert_allclose(estimator.explained_variance_, expected, rtol=1e-7)
estimator = pickle.loads(pickle.dumps(longaxis.PCA(5).fit(x)))
estimator.save("model.npz")
model = longaxis.load("model.npz")
np.testing.assert_allclose(model.transform(x), estimator.transform(x), atol=1e-12)
assert model.inverse_transform(model.transform(x)).shape == x.shape
x[3, 4] = np.nan
assert np.isfinite(longaxis.PCA(2, missing="impute").fit_transform(x[:200, :10])).all()
"""


def parse_name(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def collect_distributions(requirements):
    """Return the distributions that `requirements` install, following unconditional ones."""
    names = {parse_name(requirement) for requirement in requirements if ";" not in requirement}
    return names.union(*(collect_distributions(metadata.requires(name) or []) for name in names))


def test_the_core_group_is_a_subset_of_the_dependencies():
    assert set(CORE_REQUIREMENTS) < set(PROJECT["project"]["dependencies"])


def test_estimators_and_models_need_only_the_core_group(tmp_path):
    allowed = collect_distributions(CORE_REQUIREMENTS) | {"longaxis"}
    blocked_modules = [
        module
        for module, distributions in metadata.packages_distributions().items()
        if allowed.isdisjoint(map(parse_name, distributions))
        and module not in sys.stdlib_module_names
    ]
    assert "pytest" in blocked_modules
    subprocess.run([sys.executable, "-c", SCRIPT, *blocked_modules], check=True, cwd=tmp_path)
