"""The text of `longaxis.steps`: for each step, its purpose, its formula and its result."""

from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from longaxis._report.document import Element, Formula, Heading, Paragraph, TextTable
from longaxis._report.messages import describe_exclusions, format_name_list, join_sentences
from longaxis._walkthrough import _, ngettext
from longaxis._walkthrough.decomposition import Decomposition
from longaxis._walkthrough.eigenproblem import (
    Eigenproblem,
    Eigenspace,
    Number,
    subtract_from_eigenvalue,
)
from longaxis._walkthrough.formatting import (
    MAX_SHOWN_COLUMNS,
    MAX_SHOWN_ROWS,
    format_number,
    format_percent,
    format_polynomial,
    format_square_root,
    format_sum,
    format_vector,
    make_formula,
    make_matrix_formula,
    make_matrix_table,
)
from longaxis.exceptions import Option

# Relative magnitudes below this are rounding errors, and are shown as 0.
ROUNDING_THRESHOLD = 1e-12
# A polynomial with a larger denominator is also shown in decimals.
MAX_READABLE_DENOMINATOR = 100


def describe_steps(pca: Decomposition) -> Iterator[Element]:
    """Yield the document, from the input table to its reconstruction."""
    yield from _describe_table(pca)
    sections = (
        _describe_means,
        _describe_centering,
        _describe_covariance,
        _describe_eigenvalues,
        _describe_eigenvectors,
        _describe_diagonalization,
        _describe_scores,
        _describe_reconstruction,
    )
    for number, describe_section in enumerate(sections, 1):
        heading, *elements = describe_section(pca)
        yield Heading(f"{number}. {heading.to_text()}")
        yield from elements


def _make_data_table(pca: Decomposition, values: np.ndarray, reference: np.ndarray) -> TextTable:
    return make_matrix_table(values, pca.table.row_labels, pca.features, np.ptp(reference, axis=0))


def _get_component_names(pca: Decomposition) -> list[str]:
    return [f"PC{index + 1}" for index in range(len(pca.eigenvalues))]


def _describe_table(pca: Decomposition) -> Iterator[Element]:
    row_count, column_count = pca.data.shape
    sentences = [
        ngettext(
            "It has {rows:,} rows and {count:,} column.",
            "It has {rows:,} rows and {count:,} columns.",
            column_count,
            rows=row_count,
        ),
        describe_exclusions(pca.table.excluded, pca.table.dropped_row_count),
    ]
    if pca.table.ambiguous_features:
        names = format_name_list(pca.table.ambiguous_features)
        option = Option("ignore", pca.table.ambiguous_features[0])
        sentences.append(
            _("Use {option} if {names} only labels the rows.", option=option, names=names)
        )
    yield Heading(_("The table, X"))
    yield Paragraph(join_sentences(*sentences))
    yield _make_data_table(pca, pca.data, pca.data)


def _describe_means(pca: Decomposition) -> Iterator[Element]:
    yield Heading(_("Compute the means"))
    yield Paragraph(_("The means are the center of the points, and the origin of the new axes."))
    ranges = np.ptp(pca.data, axis=0)
    rows = {_("mean μ"): pca.mean}
    if pca.scale is not None:
        rows[_("standard deviation σ")] = pca.scale * (ranges > 0)
    yield make_matrix_table(np.array(list(rows.values())), list(rows), pca.features, ranges)


def _describe_centering(pca: Decomposition) -> Iterator[Element]:
    if pca.scale is None:
        yield Heading(_("Center the columns"))
        yield Paragraph(
            _(
                "Subtracting the means leaves only the differences between the rows. Each column "
                "keeps its units; use {option} if they are not comparable.",
                option=Option("scale", True),
            )
        )
        yield make_formula("Z = X - μ")
    else:
        yield Heading(_("Standardize the columns"))
        purpose = _(
            "Subtracting the means leaves only the differences between the rows, and dividing by "
            "the standard deviations removes the effect of each column's units."
        )
        has_constant_column = not np.ptp(pca.data, axis=0).all()
        remark = _("A constant column is not divided.") if has_constant_column else ""
        yield Paragraph(join_sentences(purpose, remark))
        yield make_formula("Z = (X - μ) / σ")
    yield _make_data_table(pca, pca.centered, pca.centered)


def _describe_covariance(pca: Decomposition) -> Iterator[Element]:
    yield Heading(_("Compute the covariance matrix"))
    purpose = _(
        "Its diagonal holds the variance of each column. The other entries measure how two "
        "columns vary together, which is the redundancy that PCA removes."
    )
    remark = "" if pca.scale is None else _("After standardization it is the correlation matrix.")
    yield Paragraph(join_sentences(purpose, remark))
    definition = f"C = Z'Z / {pca.divisor:.12g}"
    if pca.eigenproblem and pca.eigenproblem.is_exact:
        yield make_matrix_formula(f"{definition} = ", _format_cells(pca.eigenproblem.covariance))
    else:
        yield make_formula(definition)
    block = pca.compute_covariance(MAX_SHOWN_COLUMNS)
    yield make_matrix_table(block, pca.features, pca.features, max_row_count=MAX_SHOWN_COLUMNS)
    yield Paragraph(
        _(
            "The divisor here is {divisor}. Tools differ: R and scikit-learn use n - 1 "
            "({sample}), and many textbooks use n ({population}). The components and their "
            "variance ratios are the same either way.",
            divisor=f"n - {pca.ddof:g}" if pca.ddof else "n",
            sample=Option("ddof", 1),
            population=Option("ddof", 0),
        )
    )


def _describe_eigenvalues(pca: Decomposition) -> Iterator[Element]:
    yield Heading(_("Find the eigenvalues"))
    yield Paragraph(
        _(
            "Each eigenvalue is the variance along one new axis, so sorting them ranks the axes. "
            "They sum to the total variance, {total}.",
            total=format_number(pca.total_variance),
        )
    )
    yield make_formula("C v = λ v")
    if pca.eigenproblem:
        yield from _describe_polynomial(pca.eigenproblem)
        yield from _describe_roots(pca.eigenproblem)
    ratios = pca.shares[:MAX_SHOWN_ROWS]
    columns = (_get_component_names(pca), pca.eigenvalues, ratios, ratios.cumsum())
    rows: list[tuple[str, float, float, float]] = list(zip(*columns, strict=False))
    if omitted_count := len(pca.features) - len(rows):
        ratio = 1 - ratios.sum() if ratios.sum() < 1 - ROUNDING_THRESHOLD else 0
        rows.append(
            (_("{count:,} more", count=omitted_count), ratio * pca.total_variance, ratio, 1)
        )
    header = ["", _("eigenvalue"), _("variance ratio"), _("cumulative")]
    body = [[name, format_number(value), *map(format_percent, rest)] for name, value, *rest in rows]
    yield TextTable([header, *body])


def _format_cells(matrix: np.ndarray) -> list[list[str]]:
    return [[format_number(value) for value in row] for row in matrix]


def _format_linear_factor(root: Number) -> str:
    return f"({format_polynomial([1, -root])})" if root else "λ"


def _describe_polynomial(problem: Eigenproblem) -> Iterator[Element]:
    c = problem.covariance
    yield Paragraph(_("A nonzero v exists only where the characteristic polynomial is zero:"))
    cells = _format_cells(-c)
    for index, variance in enumerate(c.diagonal()):
        cells[index][index] = format_polynomial([1, -variance])
    yield make_matrix_formula("det(λI - C) = ", cells, is_determinant=True)
    factors = [_format_linear_factor(variance) for variance in c.diagonal()]
    terms = [(1, "".join(factors))]
    if len(c) == 2:
        terms.append((-(c[0, 1] ** 2), ""))
    else:
        # The rule of Sarrus, for a symmetric matrix.
        terms.append((-2 * c[0, 1] * c[0, 2] * c[1, 2], ""))
        terms += [(-(c[i - 1, i - 2] ** 2), factor) for i, factor in enumerate(factors)]
    lines = [f"= {format_sum(terms)}", f"= {format_polynomial(problem.polynomial)}"]
    multiplicities = Counter(root for root in problem.eigenvalues if isinstance(root, Fraction))
    if multiplicities:
        factors = [
            _format_linear_factor(r) + ("", "²", "³")[m - 1] for r, m in multiplicities.items()
        ]
        if len(problem.irrational_factor) > 1:
            factors.append(f"({format_polynomial(problem.irrational_factor)})")
        lines.append(f"= {''.join(factors)}")
    elif any(getattr(x, "denominator", 1) > MAX_READABLE_DENOMINATOR for x in problem.polynomial):
        lines.append(f"≈ {format_polynomial([float(x) for x in problem.polynomial])}")
    yield make_formula(*lines)


def _format_root(index: int, root: Number) -> str:
    return f"λ{index + 1} {'=' if isinstance(root, Fraction) else '≈'} {format_number(root)}"


def _describe_roots(problem: Eigenproblem) -> Iterator[Element]:
    lines = []
    if len(problem.irrational_factor) == 3:
        yield Paragraph(_("The quadratic formula gives the roots:"))
        linear, constant = problem.irrational_factor[1:]
        if problem.is_exact:
            offset = linear**2 / 4 - constant
        else:
            offset = ((problem.eigenvalues[0] - problem.eigenvalues[1]) / 2) ** 2
        lines.append(f"λ = {format_number(-linear / 2)} ± {format_square_root(offset)}")
    elif len(problem.irrational_factor) == 4:
        yield Paragraph(_("The roots of this cubic are found numerically:"))
    else:
        yield Paragraph(_("Its roots are the eigenvalues:"))
    roots = "; ".join(_format_root(index, root) for index, root in enumerate(problem.eigenvalues))
    yield make_formula(*lines, roots)


def _describe_eigenvectors(pca: Decomposition) -> Iterator[Element]:
    yield Heading(_("Find the unit eigenvectors, the rows of P"))
    yield Paragraph(
        _(
            "They are the directions of the new axes. They are orthogonal, and PC1 is the "
            "direction of the largest variance."
        )
    )
    if pca.eigenproblem:
        for space in pca.eigenproblem.eigenspaces:
            yield from _describe_eigenspace(space, pca.eigenproblem.covariance)
        yield Paragraph(_("The unit eigenvectors form P:"))
    yield make_matrix_table(pca.components, _get_component_names(pca), pca.features, 1.0)
    signs = _(
        "The sign of an axis is arbitrary: another tool may negate a row of P, and its scores "
        "with it. Here the largest entry of each row is positive."
    )
    has_ties = (np.abs(np.diff(pca.eigenvalues)) <= 1e-9 * pca.eigenvalues[1:]).any()
    ties = _("Axes with equal eigenvalues can also be rotated among themselves.")
    yield Paragraph(join_sentences(signs, ties if has_ties else ""))


def _describe_eigenspace(space: Eigenspace, covariance: np.ndarray) -> Iterator[Element]:
    root = _format_root(space.indices[0], space.eigenvalue)
    if len(space.indices) == 1:
        text = _(
            "For {root}, solve (λI - C) v = 0, and divide a solution by its length:", root=root
        )
    else:
        text = _(
            "For {root}, a root of multiplicity {count}, solve (λI - C) v = 0, orthogonalize the "
            "solutions (Gram-Schmidt), and divide each by its length:",
            root=root,
            count=len(space.indices),
        )
    yield Paragraph(text)
    matrix = subtract_from_eigenvalue(space.eigenvalue, covariance)
    matrix[abs(matrix) < ROUNDING_THRESHOLD * space.eigenvalue] = 0
    yield make_matrix_formula("", _format_cells(matrix), " v = 0")
    equations = []
    for row in space.equations:
        pivot = np.flatnonzero(row)[0]
        others = [(-row[j], f"v{j + 1}") for j in range(pivot + 1, len(row))]
        equations.append(f"v{pivot + 1} = {format_sum(others)}")
    lines = ["; ".join(equations)] if equations else []
    for index, vector, unit in zip(space.indices, space.vectors, space.unit_vectors, strict=True):
        sides = [f"e{index + 1} = {format_vector(vector)}"]
        if (length := format_square_root(vector @ vector)) != "1":
            divisor = f"({length})" if "√" in length[1:] else length
            sides.append(f"/ {divisor} ≈ {format_vector(unit)}")
        lines.append(" ".join(sides))
    yield make_formula(*lines)


def _describe_diagonalization(pca: Decomposition) -> Iterator[Element]:
    block = pca.diagonalized[:MAX_SHOWN_COLUMNS, :MAX_SHOWN_COLUMNS].copy()
    is_noise = np.abs(block) < ROUNDING_THRESHOLD * pca.eigenvalues[0]
    np.fill_diagonal(is_noise, pca.eigenvalues[:MAX_SHOWN_COLUMNS] == 0)
    block[is_noise] = 0
    yield Heading(_("Check that P diagonalizes C"))
    yield Paragraph(
        _(
            "This is the covariance matrix on the new axes. The eigenvalues are on its diagonal, "
            "and the zeros show that the components are uncorrelated."
        )
    )
    yield make_formula("P C P' = Λ")
    names = _get_component_names(pca)
    yield make_matrix_table(block, names, names, max_row_count=MAX_SHOWN_COLUMNS)


def _describe_scores(pca: Decomposition) -> Iterator[Element]:
    yield Heading(_("Change basis to get the scores"))
    yield Paragraph(
        _(
            "The dot product of a row of Z with an axis is its coordinate on that axis, so the "
            "scores are the same points in new coordinates."
        )
    )
    yield make_formula("T = Z P'")
    names, ranges = _get_component_names(pca), np.ptp(pca.scores, axis=0)
    yield make_matrix_table(pca.scores, pca.table.row_labels, names, ranges)


def _describe_reconstruction(pca: Decomposition) -> Iterator[Element]:
    k = pca.n_components
    yield Heading(
        ngettext(
            "Keep {count:,} component and reconstruct the table",
            "Keep {count:,} components and reconstruct the table",
            k,
        )
    )
    yield Paragraph(_("The reconstruction from the kept scores shows what they preserve."))
    text, latex = ("", "") if pca.scale is None else (" σ", r" \sigma")
    yield Formula(
        f"X ≈ T[:, :{k}] P[:{k}]{text} + μ", rf"X \approx T_{{{k}}} P_{{{k}}}{latex} + \mu"
    )
    reconstruction = pca.reconstruct_rows(slice(MAX_SHOWN_ROWS))
    yield _make_data_table(pca, reconstruction, pca.data)
    if pca.variance_lost <= ROUNDING_THRESHOLD**2 * pca.total_variance:
        yield Paragraph(_("This keeps 100% of the variance: nothing is lost."))
        return
    yield Paragraph(_("The residuals are the table minus its reconstruction:"))
    yield _make_data_table(pca, pca.data[:MAX_SHOWN_ROWS] - reconstruction, pca.data)
    yield Paragraph(
        _(
            "This keeps {ratio} of the variance. In the units of Z, the sum of the squared "
            "residuals divided by {divisor:.12g} is {lost}, the sum of the discarded eigenvalues.",
            ratio=format_percent(pca.variance_kept),
            divisor=pca.divisor,
            lost=format_number(pca.variance_lost),
        )
    )
