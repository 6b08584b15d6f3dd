"""The hand calculation of `longaxis.steps`, checked against NumPy and exact arithmetic."""

import re
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import longaxis

FIVE_POINTS = [(1, 1), (1, 3), (2, 3), (4, 4), (2, 4)]
RNG = np.random.default_rng(0)
TABLES = {
    "five points": FIVE_POINTS,
    "decimals": np.array(FIVE_POINTS) / 10 + 0.7,
    "irrational roots": [(1, 2), (2, 5), (4, 4), (5, 9)],
    "one rational root": [(2, 2, 1), (1, 3, 2), (3, 5, 2), (2, 2, 3)],
    "double root": np.eye(3),
    "triple root": np.vstack([np.eye(3), -np.eye(3)]),
    "irrational double root": np.eye(3) * np.pi,
    "two rows": [(1, 2, 3), (2, 5, 1)],
    "two float rows": RNG.normal(size=(2, 3)),
    "collinear": [(1, 2), (2, 4), (5, 10)],
    "constant column": [(1, 7, 2), (4, 7, 3), (2, 7, 9)],
    "floats": RNG.normal(size=(20, 3)),
    "unequal scales": RNG.normal(size=(20, 3)) * [1e5, 1, 1e-2],
    **{f"integers {i}": RNG.integers(0, 4, (3 + i, 2 + i % 2)) for i in range(8)},
}


def evaluate_expression(text, variables):
    """Evaluate a printed expression as Python."""
    text = re.sub(r"√(\([^)]*\)|[\d.]+)", r"(\1**0.5)", text)
    text = re.sub(r"(?<=[\d)λ²³])(?=[(λv])", "*", text)
    return eval(text.replace("²", "**2").replace("³", "**3"), dict(variables))


def test_five_points_give_the_textbook_fractions():
    result = longaxis.steps(FIVE_POINTS, ddof=0)
    assert result.to_dict()["eigenproblem"] == {
        "covariance": [["6/5", "4/5"], ["4/5", "6/5"]],
        "polynomial": ["1", "-12/5", "4/5"],
        "eigenvalues": ["2", "2/5"],
        "eigenvectors": [["1", "1"], ["1", "-1"]],
    }
    for line in ("= λ² - (12/5)λ + 4/5", "= (λ - 2)(λ - 2/5)", "v1 = -v2", "e1 = (1, 1) / √2"):
        assert line in str(result)
    assert r"\begin{bmatrix} \frac{6}{5} & \frac{4}{5} \\" in result.to_markdown()


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("name", TABLES)
def test_the_solution_is_the_eigendecomposition_shown_in_p(name, scale):
    result = longaxis.steps(TABLES[name], scale=scale)
    covariance = result.centered.T @ result.centered / result.divisor
    to_float = np.vectorize(lambda value: float(Fraction(value)))
    solution = {key: to_float(value) for key, value in result.to_dict()["eigenproblem"].items()}
    eigenvalues, vectors = solution["eigenvalues"], solution["eigenvectors"]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    tolerance = 1e-10 * eigenvalues[0]
    assert_allclose(solution["covariance"], covariance, atol=tolerance)
    assert_allclose(eigenvalues, np.linalg.eigvalsh(covariance)[::-1], atol=tolerance)
    assert_allclose(vectors @ covariance @ vectors.T, np.diag(eigenvalues), atol=tolerance)
    assert_allclose(vectors @ vectors.T, np.eye(len(vectors)), atol=1e-10)
    assert_allclose(vectors[: len(result.components)], result.components, atol=1e-10)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("name", TABLES)
def test_every_printed_equation_holds(name, scale):
    result = longaxis.steps(TABLES[name], scale=scale)
    text, size = str(result), len(result.features)
    tolerance = 1e-12 if result.eigenproblem.is_exact else 1e-3
    point = -result.total_variance
    determinant = np.linalg.det(point * np.eye(size) - result.covariance)
    expansions = re.findall(r"^    = (.*)", text, re.M)
    assert len(expansions) >= 2
    for expansion in expansions:
        assert evaluate_expression(expansion, {"λ": point}) == pytest.approx(determinant, tolerance)
    for center, offset in re.findall(r"λ = (.*) ± (.*)", text):
        root = evaluate_expression(f"{center} + {offset}", {})
        assert np.isclose(root, result.eigenvalues, tolerance, 0).any()
    sections = text.split("For λ")[1:]
    for section, space in zip(sections, result.eigenproblem.eigenspaces, strict=True):
        equations = re.findall(r"(v\d) = ([^;\n]*)", section)
        assert len(equations) == size - len(space.indices)
        for vector in space.unit_vectors:
            variables = {f"v{j + 1}": value for j, value in enumerate(vector)}
            magnitudes = {name: abs(value) for name, value in variables.items()}
            for left, right in equations:
                # Each printed coefficient has four significant digits.
                magnitude = evaluate_expression(right.replace(" - ", " + ").lstrip("-"), magnitudes)
                expected = pytest.approx(variables[left], abs=5e-4 * magnitude + 1e-12)
                assert evaluate_expression(right, variables) == expected
        for vector, length in re.findall(r"e\d = (\(.*?\)) / (.*) ≈", section):
            expected = pytest.approx(np.linalg.norm(evaluate_expression(vector, {})), 1e-3)
            assert evaluate_expression(length, {}) == expected


def test_decimals_are_exact_and_irrational_correlations_are_not():
    assert "λ1 = 1/50; λ2 = 1/250" in str(longaxis.steps((np.array(FIVE_POINTS) / 10), ddof=0))
    assert "λ1 = 5/3; λ2 = 1/3" in str(longaxis.steps(FIVE_POINTS, scale=True))
    assert "λ1 ≈ 1.806" in str(longaxis.steps(TABLES["irrational roots"], scale=True))


@pytest.mark.parametrize("column_count", [1, 4])
def test_other_widths_have_no_hand_calculation(column_count):
    result = longaxis.steps(np.random.default_rng(0).normal(size=(9, column_count)))
    assert result.to_dict()["eigenproblem"] is None and "det(" not in str(result)
