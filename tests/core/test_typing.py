"""A type checker in a user's project finds misspelled attributes and options."""

import subprocess
import sys

import pytest

PROGRAM = """\
import numpy as np
from longaxis import PCA

pca = PCA(2, svd_solver="full").set_output(transform="default").fit(np.eye(3))
print(pca.components_.shape, pca.plan_.route, pca.partial_fit)
print(pca.componets_)
PCA(svd_solver="ful")
"""


def test_mypy_rejects_only_the_misspellings(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [line.split(":")[1] for line in output.splitlines() if ": error:" in line]
    assert errors == ["6", "7"], output
