"""`Analysis`: the public tables, text and charts of an analysis."""

import html
from collections.abc import Callable
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, Concatenate

import numpy as np
import polars as pl

from longaxis._analysis import charts, tables, text
from longaxis._analysis.outputs import write_outputs
from longaxis._analysis.state import AnalysisState
from longaxis._analysis.statistics import Adequacy
from longaxis._core.control_limits import calibrate_limits
from longaxis._io.atomic import PathLike
from longaxis._model.model import Model
from longaxis._report.chart import Chart
from longaxis._report.messages import use_language
from longaxis._text import to_jsonable
from longaxis.exceptions import Option, UnavailableError

# A pandas, polars or Arrow table: the input decides which, and two of the three are optional.
type Frame = Any


def _localize[**P, R](
    method: Callable[Concatenate[Analysis, P], R],
) -> Callable[Concatenate[Analysis, P], R]:
    """Run a method in the language of its analysis."""

    @wraps(method)
    def run_method(self: Analysis, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with use_language(self._state.options.lang):
            return method(self, *args, **kwargs)

    return run_method


class Analysis:
    """The result of `longaxis.analyze`. Each table is computed when it is first read.

    Tables have the type of the input, and are polars frames for files and arrays. In pandas the
    labels are the index; otherwise they are the first column. A table of rows has every row of the
    input, in order, with nulls for rows that were not analyzed.

    Examples
    --------
    >>> import longaxis
    >>> analysis = longaxis.analyze({"x": [1, 1, 2, 4, 2], "y": [1, 3, 3, 4, 4]}, k=1)
    >>> analysis.loadings.columns
    ['column', 'PC1']
    >>> analysis.scores.shape
    (5, 2)
    """

    def __init__(
        self, state: AnalysisState, command: str, library: str = "", index: object = None
    ) -> None:
        self._state, self._command, self._library, self._index = state, command, library, index

    def _convert(self, frame: pl.DataFrame, has_labels: bool = True, index: object = None) -> Frame:
        if self._library == "pyarrow":
            return frame.to_arrow()
        if self._library != "pandas":
            return frame
        import pandas as pd

        if has_labels and index is None:
            index = pd.Index(frame.to_series().to_numpy(), name=frame.columns[0])
        columns = {column.name: column.to_numpy() for column in frame.get_columns()[has_labels:]}
        return pd.DataFrame(columns, index=index)

    @property
    def _row_state(self) -> AnalysisState:
        """The state, for a result that needs rows."""
        if not self._state.has_rows:
            raise UnavailableError(
                t"With {Option('input', self._state.options.input)} there are no rows, and so no "
                t"scores, outliers or model.",
                "Analyze the observations instead.",
            )
        return self._state

    def _convert_rows(self, columns: tables.Columns) -> Frame:
        return self._convert(tables.label_rows(self._row_state, columns), index=self._index)

    def _convert_matrix(self, matrix: np.ndarray, prefix: str = "PC") -> Frame:
        return self._convert(tables.label_matrix(self._state, matrix, prefix))

    @property
    def n_samples(self) -> int:
        """The number of rows in the fit. 0 for a matrix without `n_samples`."""
        return self._state.result.n_samples

    @property
    def n_components(self) -> int:
        """The number of kept components: 0 if the table has no structure."""
        return self._state.k

    @property
    def features(self) -> list[str]:
        """The names of the analyzed columns. With `mixed`, a category is "column=label"."""
        return list(self._state.dataset.features)

    @property
    def explained_variance(self) -> np.ndarray:
        """Shape (n_components,): the eigenvalues."""
        return self._state.result.variances.copy()

    @property
    def explained_variance_ratio(self) -> np.ndarray:
        """Shape (n_components,): the fractions of the total variance."""
        return self._state.result.ratios

    @property
    @_localize
    def summary(self) -> str:
        """The main results in a few lines, as the command prints them."""
        return text.format_summary(self._state)

    @property
    @_localize
    def notes(self) -> list[str]:
        """What the reader assumed about the input, or suspects."""
        return text.list_notes(self._state)

    @property
    def rules(self) -> dict[str, int | None]:
        """The number of components by each rule, or None where a rule does not apply."""
        return dict(self._state.rules)

    @property
    @_localize
    def meanings(self) -> dict[str, str]:
        """A description of each kept component and of each rotated one."""
        meanings = text.list_meanings(self._state) + text.list_meanings(self._state, rotated=True)
        return {meaning.name: meaning.description for meaning in meanings}

    @property
    def adequacy(self) -> Adequacy | None:
        """KMO and Bartlett's test, or None if the correlation matrix is singular."""
        return self._state.adequacy

    @property
    def limits(self) -> dict[str, float]:
        """The limits of T2 and Q for these rows. Infinite for a test that does not apply."""
        distances = self._row_state.distances
        return {"T2": distances.t2_limit, "Q": distances.q_limit}

    @cached_property
    def columns(self) -> Frame:
        """Each column's role, and the mean and standard deviation of the active numeric ones."""
        return self._convert(tables.build_column_table(self._state))

    @cached_property
    def estimated_cells(self) -> Frame:
        """The row (from 1), ID, column and estimate of each missing value."""
        return self._convert(tables.build_imputation_table(self._state), has_labels=False)

    @cached_property
    def correlation_matrix(self) -> Frame:
        """Shape (n_features, n_features): the correlations between the columns."""
        return self._convert(tables.build_correlation_matrix(self._state))

    @cached_property
    def variance(self) -> Frame:
        """The eigenvalue, fraction and cumulative fraction of each component, kept or not."""
        return self._convert(tables.build_variance_table(self._state))

    @cached_property
    def components(self) -> Frame:
        """Shape (n_features, n_components): the unit eigenvectors."""
        return self._convert_matrix(self._state.result.components.T)

    @cached_property
    def loadings(self) -> Frame:
        """Shape (n_features, n_components): the eigenvectors times √eigenvalue."""
        return self._convert_matrix(self._state.loadings)

    @cached_property
    def correlations(self) -> Frame:
        """Shape (n_features, n_components): between the columns and the scores."""
        return self._convert_matrix(self._state.correlations)

    @cached_property
    def contributions(self) -> Frame:
        """Shape (n_features, n_components): each column's fraction of each component."""
        return self._convert_matrix(self._state.result.components.T**2)

    @cached_property
    def cos2(self) -> Frame:
        """Shape (n_features, n_components): the squared `correlations`."""
        return self._convert_matrix(self._state.correlations**2)

    @cached_property
    def communalities(self) -> Frame:
        """The fraction of each column's variance that the kept components hold."""
        columns = {"communality": self._state.communalities}
        return self._convert(tables.label_features(self._state, columns))

    @cached_property
    def score_coefficients(self) -> Frame:
        """Shape (n_features, n_components): the eigenvectors over √eigenvalue."""
        return self._convert_matrix(self._state.score_coefficients)

    @property
    def score_equations(self) -> dict[str, str]:
        """The equation of each score (PC), unit-variance score (F) and rotated score (RC)."""
        return text.list_score_equations(self._state)

    @cached_property
    def scores(self) -> Frame:
        """Shape (n_rows, n_components): the coordinates of each row."""
        return self._convert_rows(tables.name_components(self._state.scores[:, : self._state.k]))

    @cached_property
    def row_contributions(self) -> Frame:
        """Shape (n_rows, n_components): each row's fraction of each component."""
        return self._convert_rows(tables.name_components(self._row_state.row_contributions))

    @cached_property
    def row_cos2(self) -> Frame:
        """Shape (n_rows, n_components): each squared score over the row's squared norm."""
        return self._convert_rows(tables.name_components(self._row_state.row_cos2))

    @cached_property
    def distances(self) -> Frame:
        """Each row's T2 and Q, and whether it is an outlier ("unusual")."""
        return self._convert_rows(tables.get_distance_columns(self._row_state))

    @cached_property
    def outliers(self) -> Frame:
        """The outliers (rows from 1), the most severe first, each with its main cause."""
        return self._convert(tables.build_outlier_table(self._row_state), has_labels=False)

    @cached_property
    def supplementary(self) -> Frame:
        """The correlation of each supplementary numeric column with each component."""
        return self._convert(tables.build_supplementary_table(self._state))

    @cached_property
    def group_means(self) -> Frame:
        """The size and the mean scores of each group."""
        return self._convert(tables.build_group_table(self._state))

    @cached_property
    def group_tests(self) -> Frame:
        """The v-test of each group's mean score. Beyond ±2, it is significant at about 5%."""
        return self._convert(tables.build_group_table(self._state, v_tests=True))

    @cached_property
    def group_shares(self) -> np.ndarray:
        """Shape (n_components,): η², the fraction of the variance between the groups."""
        state, group = self._state, self._state.dataset.roles.group
        return state.groups[group][1].eta_squared[: state.k] if group else np.zeros(state.k)

    @cached_property
    def category_means(self) -> Frame:
        """`group_means` for the group and every supplementary or active categorical column."""
        return self._convert(tables.build_category_table(self._state), has_labels=False)

    @cached_property
    def category_tests(self) -> Frame:
        """`group_tests` for the same columns."""
        return self._convert(tables.build_category_table(self._state, True), has_labels=False)

    @cached_property
    def category_shares(self) -> Frame:
        """`group_shares` for the same columns."""
        return self._convert(tables.build_eta_squared_table(self._state))

    @cached_property
    def rotated_variance(self) -> Frame:
        """`variance` after rotation."""
        return self._convert(tables.build_variance_table(self._state, rotated=True))

    @cached_property
    def rotated_loadings(self) -> Frame:
        """Shape (n_features, n_components): `loadings` after rotation. For promax, the pattern."""
        return self._convert_matrix(self._state.require_rotation().loadings, "RC")

    @cached_property
    def rotated_score_coefficients(self) -> Frame:
        """Shape (n_features, n_components): `score_coefficients` after rotation."""
        return self._convert_matrix(self._state.rotated_score_coefficients, "RC")

    @cached_property
    def rotated_scores(self) -> Frame:
        """Shape (n_rows, n_components): the rotated scores, with unit variances."""
        return self._convert_rows(tables.name_components(self._state.rotated_scores, "RC"))

    @cached_property
    def rotated_correlations(self) -> Frame:
        """Shape (n_components, n_components): between the rotated scores."""
        return self._convert(tables.build_rotated_correlation_table(self._state))

    @cached_property
    def composite(self) -> Frame:
        """Each row's composite score and rank (1 is the highest). Needs ``composite=True``."""
        return self._convert_rows(tables.get_composite_columns(self._row_state))

    @cached_property
    def composite_weights(self) -> Frame:
        """Each column's weight in the composite score, after negation of `negative` columns."""
        return self._convert(tables.build_composite_weight_table(self._state))

    @cached_property
    def model(self) -> Model:
        """The kept components and the preprocessing, to transform and monitor new rows."""
        state, dataset = self._row_state, self._state.dataset
        values = dataset.values[state.active_rows]
        return Model(
            state.result,
            dataset.roles.numeric if dataset.table.has_column_names else None,
            state.options.missing == "impute",
            calibrate_limits(state.result, values, state.options.fit_options),
            preprocessor=dataset.preprocessor,
            encoder=dataset.encoder,
        )

    @_localize
    def scree_plot(self) -> Chart:
        """Plot the eigenvalues and the thresholds of parallel analysis."""
        return Chart(charts.make_scree_plot(self._state))

    @_localize
    def correlation_plot(self) -> Chart:
        """Plot `correlations` as a heat map, or as lines if the columns are ordered."""
        return Chart(charts.make_correlation_plot(self._state))

    @_localize
    def loading_plot(self) -> Chart:
        """Plot `loadings` as lines over the columns, in their order."""
        return Chart(charts.make_loading_plot(self._state))

    @_localize
    def rotation_plot(self) -> Chart:
        """Plot the rotated loadings of the standardized columns."""
        return Chart(charts.make_correlation_plot(self._state, rotated=True))

    @_localize
    def correlation_circle(self, x: int = 1, y: int = 2, *, rotated: bool = False) -> Chart:
        """Plot the numeric columns as arrows. `score_map` describes the parameters."""
        return Chart(
            charts.make_correlation_circle(self._state, charts.View(x - 1, y - 1, rotated))
        )

    @_localize
    def category_map(self, x: int = 1, y: int = 2, *, rotated: bool = False) -> Chart:
        """Plot the centroids of all categories. `score_map` describes the parameters."""
        return Chart(charts.make_category_map(self._row_state, charts.View(x - 1, y - 1, rotated)))

    @_localize
    def score_map(
        self, x: int = 1, y: int = 2, *, color: str | None = None, rotated: bool = False
    ) -> Chart:
        """Plot the rows on two components, with 95% ellipses for the groups.

        Parameters
        ----------
        x, y : int
            The components, counted from 1.
        color : str, optional
            Any column of the input. By default, the group.
        rotated : bool, default=False
            Whether to plot rotated components.

        Returns
        -------
        Chart
        """
        view, row_charts = charts.View(x - 1, y - 1, rotated), self._prepare_rows(color, max(x, y))
        return Chart(row_charts.apply_coloring(row_charts.make_score_map(view), view))

    @_localize
    def biplot(
        self, x: int = 1, y: int = 2, *, color: str | None = None, rotated: bool = False
    ) -> Chart:
        """Plot the rows and the loadings together. `score_map` describes the parameters."""
        view, row_charts = charts.View(x - 1, y - 1, rotated), self._prepare_rows(color, max(x, y))
        return Chart(row_charts.apply_coloring(row_charts.make_biplot(view)))

    @_localize
    def time_plot(self) -> Chart:
        """Plot the scores over time, or over the row number if the rows have no dates."""
        return Chart(charts.make_time_plot(self._row_state))

    @_localize
    def outlier_plot(self) -> Chart:
        """Plot T² against Q, with their limits."""
        row_charts = self._prepare_rows(None, 0)
        return Chart(row_charts.apply_coloring(row_charts.make_outlier_plot()))

    def _prepare_rows(self, color: str | None, axis_count: int) -> charts.RowCharts:
        dataset = self._row_state.dataset
        column = dataset.roles.group if color is None else str(color)
        if column is not None and column not in dataset.passthrough:
            column = dataset.table.resolve_columns([column])[0]
        return charts.RowCharts(self._state, [column] if column else [], axis_count)

    def to_dict(self) -> dict[str, object]:
        """Return the main results under the keys that ``longaxis analyze --json`` prints."""
        state, roles, adequacy = self._state, self._state.dataset.roles, self.adequacy
        result = {
            "n_samples": self.n_samples or None,
            "n_rows_read": len(state.dataset.cells),
            "features": self.features,
            "id": roles.id,
            "group": roles.group,
            "supplementary": roles.supplementary,
            "left_out": dict(roles.excluded),
            "scaled": state.options.scale,
            "n_estimated_cells": state.imputed_count,
            "n_components": state.k,
            "rules": self.rules,
            "explained_variance": self.explained_variance,
            "explained_variance_ratio": self.explained_variance_ratio,
            "correlations": state.correlations[:, : state.k].copy(),
            "rotated_loadings": state.rotation.loadings.copy() if state.rotation else None,
            "adequacy": adequacy
            and {
                "kmo": adequacy.kmo,
                "kmo_by_column": adequacy.kmo_by_column,
                "chi_square": adequacy.chi_square,
                "degrees_of_freedom": adequacy.degrees_of_freedom,
                "p_value": adequacy.p_value,
            },
            "limits": self.limits if state.has_rows else None,
            "outliers": tables.build_outlier_table(state).to_dicts() if state.has_rows else [],
            "composite": self._export_composite() if state.options.composite else None,
            "summary": self.summary,
        }
        return to_jsonable(result)

    def _export_composite(self) -> dict[str, object]:
        state = self._state
        columns = tables.expand_rows(state, tables.get_composite_columns(state))
        return {
            "scores": columns["composite"].to_list() if state.has_rows else None,
            "ranks": columns["rank"].to_list() if state.has_rows else None,
            "weights": state.composite.weights.copy(),
        }

    @_localize
    def save(self, folder: PathLike, *, command: str | None = None) -> dict[str, Path]:
        """Write report.html, results.xlsx and model.npz: all of them, or none.

        Parameters
        ----------
        folder : str or path
            The output directory, which is created if necessary.
        command : str, optional
            What the report's methods show as the command. By default, the call to `analyze`.

        Returns
        -------
        dict of str to Path
            The paths under "report", "workbook" and, unless the input was a matrix, "model".
        """
        model = self.model if self._state.has_rows else None
        return write_outputs(folder, self._state, model, command or self._command)

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self.summary, "\n".join(self.notes)]))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
