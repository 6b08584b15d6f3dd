"""`analyze`: from a table to an `Analysis`."""

import warnings
from collections.abc import Sequence
from dataclasses import fields
from typing import Unpack

from numpy.typing import ArrayLike

from longaxis._analysis.dataset import read_dataset
from longaxis._analysis.options import AnalysisOptions, InputKind, MissingPolicy, RotationMethod
from longaxis._analysis.result import Analysis
from longaxis._analysis.state import compute_state
from longaxis._io.options import TableKeywords, make_read_options
from longaxis._model.fitting import rename_weights_in_errors
from longaxis._report.messages import Language

__all__ = ["Analysis", "analyze"]


def analyze(
    table: object,
    k: int | float | str | None = None,
    *,
    scale: bool | None = None,
    id: str | None = None,
    group: str | None = None,
    supplementary: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    weights: str | ArrayLike | None = None,
    rotate: RotationMethod | None = None,
    alpha: float = 0.01,
    ddof: float = 1,
    missing: MissingPolicy = "impute",
    preprocess: str | Sequence[str] = (),
    mixed: bool = False,
    robust: bool = False,
    composite: bool = False,
    negative: str | Sequence[str] = (),
    input: InputKind | None = None,
    n_samples: int | None = None,
    title: str | None = None,
    lang: Language = "en",
    **read_options: Unpack[TableKeywords],
) -> Analysis:
    """Find the principal components of a table, their meaning, and its outliers.

    Parameters
    ----------
    table : path, data frame, Arrow table, dict of columns, or array-like
        The data, of shape (n_samples, n_columns).
    k : int, float or str, optional
        The number of components to keep, a fraction of the variance such as 0.85 or "85%", or
        "kaiser". By default, sequential parallel analysis selects it.
    scale : bool, optional
        Whether to standardize the columns. True by default, except with ``input="covariance"``
        and ``preprocess="pareto"``.
    id, group : str, optional
        The column that names the rows, and the column that groups them. Inferred by default.
    supplementary : str or list of str
        Numeric or categorical columns to relate to the components without fitting them.
    categorical : str or list of str
        Columns of numeric codes to read as categories: supplementary, or active with `mixed`.
    weights : str or array-like of shape (n_samples,), optional
        Frequency weights, or the name of their column. A row of weight 0 is only scored.
    rotate : {"varimax", "promax"}, optional
        Also compute rotated components.
    alpha : float, default=0.01
        The probability that a row of normal data is flagged as an outlier.
    ddof : float, default=1
        Variances are divided by ``n_samples - ddof``.
    missing : {"impute", "drop"}, default="impute"
        Whether to estimate missing values, or to drop their rows.
    preprocess : str or list of str
        Steps to apply in order, which the model stores: "log", "diff", "snv", "pareto", "l2" or
        "savgol:WINDOW:ORDER:DERIVATIVE".
    mixed : bool, default=False
        Whether categorical columns are active too (factor analysis of mixed data, FAMD).
    robust : bool, default=False
        Whether to base all results on the inliers of a robust fit (ROBPCA).
    composite : bool, default=False
        Whether to compute the composite score, the ranking and the indicator weights.
    negative : str or list of str
        The columns in which less is better, which the composite score negates.
    input : {"observations", "correlation", "covariance"}, optional
        What a symmetric table holds. A matrix gives no scores, outliers or model.
    n_samples : int, optional
        The sample size behind such a matrix, for parallel analysis and Bartlett's test.
    title : str, optional
        The title of the report.
    lang : {"en", "zh"}, default="en"
        The language of the summary, the charts, the report and the workbook.
    **read_options
        Options of the reader, such as `ignore`, `use`, `sheet` and `transpose`.

    Returns
    -------
    Analysis

    Raises
    ------
    InputError
        If the data or an option is invalid.

    Examples
    --------
    >>> import longaxis
    >>> table = {"x": [1, 1, 2, 4, 2], "y": [1, 3, 3, 4, 4]}
    >>> analysis = longaxis.analyze(table, k=1, scale=False, ddof=0)
    >>> analysis.explained_variance.round(6)
    array([2.])
    >>> analysis.meanings
    {'PC1': 'high x, y'}
    """
    arguments = locals()
    given = AnalysisOptions(**{f.name: arguments[f.name] for f in fields(AnalysisOptions)})
    options = given.validate()
    reader_options = make_read_options({**read_options, "input": input})
    with rename_weights_in_errors():
        dataset = read_dataset(table, options, reader_options, weights)
    state = compute_state(dataset, options)
    for warning in state.warnings:
        warnings.warn(warning, stacklevel=2)
    if composite:
        _ = state.composite  # Raises now if the score is undefined.

    keywords = {name: v for name, v in vars(given).items() if _differs_from_default(name, v)}
    keywords |= {} if weights is None else {"weights": weights if isinstance(weights, str) else ...}
    keywords |= read_options
    words = [f"{name}={'...' if v is ... else repr(v)}" for name, v in keywords.items()]
    source = repr(dataset.file_name) if dataset.file_name else "table"
    library = "pandas" if hasattr(table, "iloc") else type(table).__module__.partition(".")[0]
    keeps_index = library == "pandas" and id is None and not reader_options.transpose
    index = getattr(table, "index", None) if keeps_index else None
    return Analysis(state, f"longaxis.analyze({', '.join([source, *words])})", library, index)


def _differs_from_default(name: str, value: object) -> bool:
    return repr(value) != repr(getattr(AnalysisOptions, name))
