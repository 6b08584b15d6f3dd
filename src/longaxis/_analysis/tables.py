"""The result tables, as polars frames whose first column labels the rows.

Column names and flags are English, as Python callers receive them. `outputs` translates them.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from longaxis._analysis.state import AnalysisState
from longaxis._analysis.statistics import rank_descending
from longaxis._io.inference.schema import make_unique_names

type Columns = Mapping[str, np.ndarray | pl.Series | Sequence[object]]


def make_component_names(count: int, prefix: str = "PC") -> list[str]:
    """Return PC1, PC2 and so on."""
    return [f"{prefix}{i + 1}" for i in range(count)]


def name_components(matrix: np.ndarray, prefix: str = "PC") -> dict[str, np.ndarray]:
    """Map component names to the columns of `matrix`."""
    return dict(zip(make_component_names(matrix.shape[1], prefix), matrix.T, strict=True))


def build_frame(*parts: Columns) -> pl.DataFrame:
    """Concatenate columns. NaN becomes null, and repeated names are numbered."""
    names = make_unique_names(name for part in parts for name in part)
    columns = (column for part in parts for column in part.values())
    series = [pl.Series(n, c, nan_to_null=True) for n, c in zip(names, columns, strict=True)]
    return pl.DataFrame(series)


def _to_text(cells: Sequence[str] | np.ndarray) -> pl.Series:
    return pl.Series(list(cells), dtype=pl.String)


def build_variance_table(state: AnalysisState, rotated: bool = False) -> pl.DataFrame:
    """The eigenvalue and the fraction of the variance of each component."""
    variances = state.spectrum.variances[: state.rank]
    variances = state.require_rotation().variances if rotated else variances
    fractions = variances / state.spectrum.total_variance
    names = make_component_names(len(variances), "RC" if rotated else "PC")
    measures = {"variance": variances, "share": fractions, "cumulative": fractions.cumsum()}
    return build_frame({"component": names}, measures)


def build_column_table(state: AnalysisState) -> pl.DataFrame:
    """The role of each column of the input, and the moments of the active numeric ones."""
    dataset, roles = state.dataset, state.dataset.roles
    role_names = {name: f"left out: {reason}" for name, reason in roles.excluded.items()}
    role_names |= dict.fromkeys(roles.supplementary, "supplementary")
    for name, role in ((roles.weights, "weights"), (roles.group, "group"), (roles.id, "ID")):
        role_names |= {name: role} if name else {}
    role_names |= dict.fromkeys([*roles.numeric, *roles.categorical], "used")
    names = [name for name in dataset.table.column_names if name in role_names]
    numeric = np.arange(len(roles.numeric))
    means = dataset.decode_values(state.spectrum.column_means[numeric], numeric)
    scale = dataset.encoder.scale[numeric] if dataset.encoder else 1
    measures = {
        "mean": means if state.has_rows else means * np.nan,
        "deviation": np.sqrt(state.spectrum.column_variances[numeric]) * scale,
    }
    if state.is_missing.any():
        measures["estimated cells"] = state.is_missing.sum(axis=0)[numeric]
    frame = build_frame({"column": names, "role": [role_names[name] for name in names]})
    if labels := dataset.table.column_labels:
        frame.insert_column(1, pl.Series("label", [labels.get(name) for name in names], pl.String))
    moments = build_frame({"column": _to_text(roles.numeric)}, measures)
    return frame.join(moments, on="column", how="left", maintain_order="left")


def label_features(state: AnalysisState, columns: Columns) -> pl.DataFrame:
    """Prepend the feature names to columns of length d."""
    return build_frame({"column": state.dataset.features}, columns)


def label_matrix(state: AnalysisState, matrix: np.ndarray, prefix: str = "PC") -> pl.DataFrame:
    """Label the kept components of a matrix with one row per feature."""
    return label_features(state, name_components(matrix[:, : state.k], prefix))


def build_correlation_matrix(state: AnalysisState) -> pl.DataFrame:
    """The correlations between the features."""
    features = state.dataset.features
    return label_features(state, dict(zip(features, state.correlation_matrix, strict=True)))


def build_rotated_correlation_table(state: AnalysisState) -> pl.DataFrame:
    """The correlations between the rotated components."""
    correlations = name_components(state.require_rotation().correlations, "RC")
    return build_frame({"component": list(correlations)}, correlations)


def build_supplementary_table(state: AnalysisState) -> pl.DataFrame:
    """The correlations of the supplementary numeric columns with the kept components."""
    names = _to_text(state.dataset.roles.supplementary_numeric)
    correlations = state.supplementary_correlations[:, : state.k]
    return build_frame({"column": names}, name_components(correlations))


def build_category_table(state: AnalysisState, v_tests: bool = False) -> pl.DataFrame:
    """The size and the centroid, or else the v-tests, of each category of the grouping columns."""
    groups = state.groups.values()
    labels = {
        "column": _to_text([c for c, (levels, _) in state.groups.items() for _ in levels.names]),
        "category": _to_text([name for levels, _ in groups for name in levels.names]),
    }
    matrices = [found.v_tests if v_tests else found.centroids for _, found in groups]
    matrix = np.vstack([np.empty((0, state.scored_count)), *matrices])[:, : state.k]
    sizes = np.concatenate([[], *(found.sizes for _, found in groups)])
    sizes = sizes.astype(int) if state.dataset.weights is None else sizes
    return build_frame(labels, {} if v_tests else {"size": sizes}, name_components(matrix))


def build_group_table(state: AnalysisState, v_tests: bool = False) -> pl.DataFrame:
    """The rows of `build_category_table` that belong to the group column."""
    is_group = pl.col("column").eq_missing(state.dataset.roles.group)
    frame = build_category_table(state, v_tests).filter(is_group)
    return frame.drop("column").rename({"category": "group"})


def build_eta_squared_table(state: AnalysisState) -> pl.DataFrame:
    """The fraction of each component's variance between the categories of each grouping column."""
    rows = [found.eta_squared[: state.k] for _, found in state.groups.values()]
    matrix = np.reshape(rows, (len(rows), state.k))
    return build_frame({"column": _to_text(list(state.groups))}, name_components(matrix))


def build_composite_weight_table(state: AnalysisState) -> pl.DataFrame:
    """The weight of each column in the composite score."""
    composite = state.composite
    return label_features(state, {"weight": composite.weights, "negated": composite.signs < 0})


def get_composite_columns(state: AnalysisState) -> dict[str, np.ndarray]:
    """Return the composite score and the rank of each analyzed row."""
    scores = state.composite_scores
    return {"composite": scores, "rank": rank_descending(scores)}


def get_distance_columns(state: AnalysisState) -> dict[str, np.ndarray]:
    """Return T², Q and the outlier mask of each analyzed row."""
    is_outlier = np.zeros(len(state.values), bool)
    is_outlier[state.outliers.indices] = True
    return {"T2": state.distances.t2, "Q": state.distances.q, "unusual": is_outlier}


def expand_rows(state: AnalysisState, columns: Columns) -> dict[str, pl.Series]:
    """Extend columns of the analyzed rows to the table's length, with nulls in the other rows."""
    row_indices, row_count = state.dataset.row_indices, len(state.dataset.cells)
    series = {name: pl.Series(name, column) for name, column in columns.items()}
    if len(row_indices) == row_count:
        return series
    sources = pl.repeat(None, row_count, dtype=pl.Int64, eager=True)
    sources.scatter(row_indices, np.arange(len(row_indices)))
    return {name: column.gather(sources) for name, column in series.items()}


def label_rows(state: AnalysisState, columns: Columns) -> pl.DataFrame:
    """Prepend the ID, or else the number from 1, of each row of the table."""
    dataset, id_column = state.dataset, state.dataset.roles.id
    labels = dataset.get_labels(id_column) if id_column else np.arange(len(dataset.cells)) + 1
    return build_frame({id_column or "row": labels}, expand_rows(state, columns))


def _locate_rows(state: AnalysisState, rows: np.ndarray) -> Columns:
    dataset, indices = state.dataset, state.dataset.row_indices[rows]
    return {"row": indices + 1, "id": dataset.get_labels(dataset.roles.id).gather(indices)}


def build_ranking_table(state: AnalysisState) -> pl.DataFrame:
    """The rows by decreasing composite score, with their component scores."""
    columns = get_composite_columns(state)
    order = np.argsort(columns["rank"], kind="stable")
    return build_frame(
        {"rank": columns["rank"][order]},
        _locate_rows(state, order),
        {"composite": columns["composite"][order]},
        name_components(state.scores[order, : state.k]),
    )


def build_outlier_table(state: AnalysisState) -> pl.DataFrame:
    """The outliers, the most severe first, each with the value that contributes most."""
    dataset, distances, outliers = state.dataset, state.distances, state.outliers
    rows, columns = outliers.indices, outliers.columns
    details: Columns = {
        "flag": _to_text(outliers.flags),
        "T2": distances.t2[rows],
        "Q": distances.q[rows],
        "column": _to_text(dataset.features).gather(columns),
        "observed": dataset.decode_values(state.values[rows, columns], columns),
        "expected": dataset.decode_values(outliers.expected, columns),
    }
    return build_frame(_locate_rows(state, rows), details)


def build_imputation_table(state: AnalysisState) -> pl.DataFrame:
    """The location and the estimate of each missing value."""
    rows, columns = np.nonzero(state.is_missing)
    names = _to_text(state.dataset.features).gather(columns)
    estimates = state.dataset.decode_values(state.values[rows, columns], columns)
    return build_frame(_locate_rows(state, rows), {"column": names}, {"estimate": estimates})
