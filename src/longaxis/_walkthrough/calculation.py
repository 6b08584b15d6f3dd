"""`longaxis.steps` and its result."""

from collections.abc import Iterator
from typing import Any, Literal, Unpack

import numpy as np

from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions, is_integer
from longaxis._io.options import ReadKeywords, make_read_options
from longaxis._io.table import to_table
from longaxis._report.chart import Chart
from longaxis._report.document import Document, Element, Paragraph
from longaxis._report.messages import Language, format_reader_notes, use_language, validate_language
from longaxis._solvers.criteria import count_components_for_fraction
from longaxis._text import to_jsonable
from longaxis._walkthrough.decomposition import MAX_MATRIX_ORDER, Decomposition, read_input_table
from longaxis._walkthrough.narration import describe_steps
from longaxis._walkthrough.plots import plot_projection
from longaxis.exceptions import InputError, Option, OptionError, check_memory

# How many components are computed when both dimensions exceed `MAX_MATRIX_ORDER`.
LEADING_COMPONENT_COUNT = 10
DEFAULT_VARIANCE_FRACTION = 0.9


class Steps(Decomposition, Document):
    """A PCA with every intermediate result. Print it, or display it in a notebook.

    The shapes are for n rows, d columns and m = min(n, d) components. If m exceeds 500, only the
    leading components are computed.

    Attributes
    ----------
    features : list of str
        The names of the d columns.
    data, centered : ndarray of shape (n, d)
        The table X, and Z: X minus `mean`, divided by `scale` if there is one.
    mean, scale : ndarray of shape (d,)
        `scale` is None unless the columns were standardized.
    covariance : ndarray of shape (d, d) or None
        C. None if d exceeds 500.
    eigenvalues, shares : ndarray of shape (m,)
        The variance of each component, and its fraction of the total.
    components : ndarray of shape (m, d)
        P, with a unit eigenvector in each row.
    diagonalized : ndarray of shape (m, m)
        P C Pᵀ.
    scores, reduced : ndarray of shape (n, m) and (n, k)
    n_components : int
        k, the number of components in `reduced` and `reconstruction`.
    reconstruction : ndarray of shape (n, d)
    variance_kept, variance_lost : float
        The fraction of the variance in k components, and the sum of the other eigenvalues.
    notes : list of str
        What the reader assumed about the table.

    Examples
    --------
    >>> import longaxis
    >>> result = longaxis.steps([(1, 1), (1, 3), (2, 3), (4, 4), (2, 4)], ddof=0)
    >>> result.to_dict()["eigenproblem"]["eigenvalues"]
    ['2', '2/5']
    """

    notes: list[str]

    def chart(self) -> Chart:
        """Plot a table of two columns with its ellipse, its axes and its projection on PC1."""
        with use_language(self.lang):
            return plot_projection(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the numbers as plain lists, as ``longaxis steps --json`` prints them."""
        problem = self.eigenproblem
        return to_jsonable(
            {
                "n_samples": len(self.data),
                "features": self.features,
                "n_components": self.n_components,
                "ddof": self.ddof,
                "mean": self.mean,
                "scale": self.scale,
                "centered": self.centered,
                "covariance": self.covariance,
                "eigenvalues": self.eigenvalues,
                "shares": self.shares,
                "components": self.components,
                "diagonalized": self.diagonalized,
                "scores": self.scores,
                "reconstruction": self.reconstruction,
                "variance_kept": self.variance_kept,
                "variance_lost": self.variance_lost,
                "left_out": {name: str(reason) for name, reason in self.table.excluded.items()},
                "eigenproblem": problem
                and {
                    "covariance": problem.covariance,
                    "polynomial": problem.polynomial,
                    "eigenvalues": problem.eigenvalues,
                    "eigenvectors": [v for space in problem.eigenspaces for v in space.vectors],
                },
            }
        )

    def _iter_elements(self) -> Iterator[Element]:
        yield from map(Paragraph, self.notes)
        yield from describe_steps(self)


def steps(
    data: object,
    n_components: int | None = None,
    *,
    scale: bool = False,
    ddof: float = 1,
    missing: Literal["raise", "drop"] = "raise",
    lang: Language = "en",
    **read_options: Unpack[ReadKeywords],
) -> Steps:
    """Compute a PCA one step at a time, and explain each step.

    For two or three columns, it also expands the characteristic polynomial, finds its roots and
    solves for each eigenvector, in exact fractions where the data allows.

    Parameters
    ----------
    data : path, DataFrame, dict of columns or array-like of shape (n, d)
    n_components : int, optional
        How many components the reconstruction keeps. By default the fewest that explain more than
        90% of the variance, discarding at least one.
    scale : bool, default=False
        Divide each column by its standard deviation.
    ddof : float, default=1
        Variances are divided by n - ddof. Many textbooks use 0.
    missing : {"raise", "drop"}, default="raise"
        Reject missing values, or drop the rows that have them.
    lang : {"en", "zh"}, default="en"
        The language of the text and the chart.
    **read_options
        Options of the table reader, such as `ignore`, `sheet`, `separator` and `transpose`.

    Returns
    -------
    Steps

    Examples
    --------
    >>> import longaxis
    >>> result = longaxis.steps([(1, 1), (1, 3), (2, 3), (4, 4), (2, 4)], ddof=0)
    >>> result.eigenvalues.round(6).tolist()
    [2.0, 0.4]
    """
    lang = validate_language(lang)
    options = FitOptions(scale=scale, ddof=ddof).validate()
    source = to_table(data, make_read_options(read_options))
    table = read_input_table(source, missing)
    _validate_input(table.values, n_components)
    check_memory(2 * table.values.nbytes, "Storing the intermediate results", "Use longaxis fit.")
    max_count = min(table.values.shape)
    if max_count > MAX_MATRIX_ORDER:
        options = options._replace(n_components=max(LEADING_COMPONENT_COUNT, n_components or 0))
    fitted = fit_pca(table.values, options)
    if n_components is None:
        count = count_components_for_fraction(fitted.ratios, DEFAULT_VARIANCE_FRACTION)
        n_components = max(1, min(count, max_count - 1))
    result = Steps(table, fitted, int(n_components))
    with use_language(lang):
        # A caller that opened the table reports its notes.
        result.lang, result.notes = lang, [] if source is data else format_reader_notes(source)
    return result


def _validate_input(values: np.ndarray, n_components: int | None) -> None:
    row_count, column_count = values.shape
    if (values == values[0]).all():
        problem = "only one row" if row_count == 1 else f"{row_count:,} identical rows"
        raise InputError(f"The table has {problem}, so its variance is 0.", "Add rows that differ.")
    max_count = min(values.shape)
    if n_components is not None and not (is_integer(n_components, 1) and n_components <= max_count):
        raise OptionError(
            t"{Option('n_components', n_components)} is invalid for a table of {row_count:,} rows "
            t"and {column_count:,} columns.",
            f"Pass an integer from 1 to {max_count:,}.",
        )
