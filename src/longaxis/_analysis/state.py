"""The fit of an analysis and the arrays derived from it, each computed on first use."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from longaxis._analysis import statistics
from longaxis._analysis.dataset import Dataset
from longaxis._analysis.options import AnalysisOptions
from longaxis._analysis.outliers import Distances, Outliers, collect_outliers, compute_limits
from longaxis._analysis.rotation import Rotation, rotate_loadings
from longaxis._backends.threads import limit_blas_threads
from longaxis._core.distances import compute_distances
from longaxis._core.fit import fit_pca
from longaxis._core.impute import fit_impute, impute_rows
from longaxis._core.options import FitOptions
from longaxis._core.parallel_analysis import ParallelAnalysis, repeat_rows, run_parallel_analysis
from longaxis._core.projection import Projection
from longaxis._core.rank_selection import select_minka_rank
from longaxis._core.result import PCAResult
from longaxis._core.robust import (
    MIN_SCREENED_ROWS,
    RobustOutliers,
    RobustPCA,
    find_robust_outliers,
    fit_robust_pca,
)
from longaxis._data.inputs import to_row_source
from longaxis._report.messages import N_
from longaxis._solvers.criteria import count_components_for_fraction
from longaxis._text import quote_text
from longaxis.exceptions import AccuracyWarning, InputError, Option, OptionError

# With more rows and more columns than this, only the leading components are computed.
MAX_FULL_SPECTRUM, EXTRA_COMPONENTS = 2000, 200
# Rounding the entries of a published correlation matrix can make an eigenvalue this negative.
MIN_EIGENVALUE = -0.02
# Rows sorted by group or by size are autocorrelated too, so undated rows need stronger evidence.
DATED_TREND_THRESHOLD, UNDATED_TREND_THRESHOLD, MIN_TREND_ROWS = 0.5, 0.85, 10
MIN_ADJACENT_CORRELATION = 0.9
MAX_TESTED_IMPUTED_FRACTION, MIN_COMPLETE_ROWS_PER_COLUMN = 0.05, 20


class Trend(NamedTuple):
    """Strong serial correlation between consecutive rows."""

    column_count: int
    autocorrelation: float
    """The median lag-1 autocorrelation of those columns."""


class AnalysisState:
    """A dataset and its PCA. Arrays of rows cover `dataset.values`, including those of weight 0."""

    def __init__(
        self, dataset: Dataset, options: AnalysisOptions, robust_fit: RobustPCA | None = None
    ) -> None:
        self.dataset, self.options, self.robust_fit = dataset, options, robust_fit
        self.is_missing = np.isnan(dataset.values)
        row_count = len(dataset.values)
        self.weights = np.ones(row_count) if dataset.weights is None else dataset.weights.copy()
        if robust_fit is not None:
            self.weights *= robust_fit.is_inlier
        self.active_rows = slice(None) if self.weights.all() else self.weights > 0
        """The rows that take part in the fit."""
        active_weights = self.weights[self.active_rows]
        self._fit_weights = None if (active_weights == 1).all() else active_weights
        # The report repeats the warnings to readers who never see the terminal.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AccuracyWarning)
            fit = self._fit_matrix if options.is_matrix_input else self._fit_rows
            self.values, self.spectrum = fit()
        self.warnings = [warning.message for warning in caught]
        self.rank = int(self.spectrum.resolved.sum())
        self._check_rank()
        self.k = self._select_component_count()
        self.result = self.spectrum.truncate(self.k)

    def _fit_rows(self) -> tuple[np.ndarray, PCAResult]:
        """Return the rows with their missing values imputed, and their PCA."""
        dataset, k, fit_options = self.dataset, self.options.k, self.options.fit_options
        values, weights = dataset.values[self.active_rows], self._fit_weights
        count = min(len(values) - 1, values.shape[1])
        if count > MAX_FULL_SPECTRUM and isinstance(k, int | None):
            count = min(count, EXTRA_COMPONENTS + (k or 0))
        imputation_model = None
        if self.is_missing[self.active_rows].any():
            impute_options = fit_options._replace(n_components=k if isinstance(k, int) else None)
            values, imputation_model = fit_impute(values, impute_options, weights, dataset.features)
        spectrum = fit_pca(values, fit_options._replace(n_components=count), weights)
        spectrum = spectrum._replace(imputation_model=imputation_model)
        if not (is_finite := np.isfinite(spectrum.column_variances)).all():
            column = quote_text(dataset.features[is_finite.argmin()])
            raise InputError(
                "the variance overflows float64.",
                "Correct the values, or express them in a larger unit.",
                location=f"{dataset.table.name}, column {column}",
            )
        if len(values) < len(dataset.values):
            fitted_values, values = values, impute_rows(spectrum, dataset.values)
            values[self.active_rows] = fitted_values
        return values, spectrum

    def _fit_matrix(self) -> tuple[np.ndarray, PCAResult]:
        """Fit the rows of a square root of the given matrix, which have it as their covariance."""
        matrix, options = self.dataset.cells, self.options
        variances, d = matrix.diagonal(), len(matrix)
        is_correlation = options.input == "correlation"
        is_valid = np.isclose(variances, 1, atol=1e-6) if is_correlation else variances > 0
        if not (is_valid := is_valid & np.isfinite(matrix).all(axis=0)).all():
            index = int(is_valid.argmin())
            raise InputError(
                t"{Option('input', options.input)} requires every entry, and a diagonal that is "
                t"{'1' if is_correlation else 'positive'}, got {variances[index]:g}.",
                t"Correct the matrix, or check {Option('input')}.",
                location=f"{self.dataset.table.name}, column "
                f"{quote_text(self.dataset.features[index])}",
            )
        deviations = np.sqrt(variances)
        eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(deviations, deviations))
        if eigenvalues[0] < MIN_EIGENVALUE:
            raise InputError(
                f"the correlation matrix has the negative eigenvalue {eigenvalues[0]:.3g}, so no "
                "data can have these correlations.",
                "Check the entries and their signs.",
                location=self.dataset.table.name,
            )
        eigenvalues[eigenvalues < 1e-14 * d] = 0
        root = (eigenvectors * np.sqrt(d * eigenvalues)).T * (1 if options.scale else deviations)
        spectrum = fit_pca(np.vstack([root, -root]), FitOptions(d, ddof=0))
        n_samples = options.n_samples or 0
        return self.dataset.values, spectrum._replace(
            scale=deviations if options.scale else None,
            column_variances=variances,
            n_samples=n_samples,
            weight=n_samples,
        )

    def _check_rank(self) -> None:
        location, n_samples = self.dataset.table.name, self.options.n_samples
        if self.rank == 0:
            raise InputError(
                "all analyzed rows are equal.",
                t"Check {Option('preprocess')} and {Option('weights')}.",
                location=location,
            )
        if n_samples is not None and n_samples <= self.rank:
            raise OptionError(
                t"{Option('n_samples', n_samples)} cannot give a matrix of rank {self.rank}.",
                "Pass the number of observations, which exceeds the rank.",
                location=location,
            )

    def _select_component_count(self) -> int:
        match k := self.options.k:
            case None if self.parallel_analysis is not None:
                return self.parallel_analysis.n_components
            case None | str():
                return self.kaiser_count or 0
            case float():
                return min(count_components_for_fraction(self.spectrum.ratios, k), self.rank)
        if k > self.rank:
            raise OptionError(
                t"{Option('k', k)} exceeds the rank of the data, {self.rank}.",
                f"Request at most {self.rank} components.",
                location=self.dataset.table.name,
            )
        return k

    @property
    def has_rows(self) -> bool:
        """False for a correlation or covariance matrix."""
        return not self.options.is_matrix_input

    @property
    def has_full_spectrum(self) -> bool:
        max_count = min(self.spectrum.n_samples - 1, len(self.dataset.features))
        return len(self.spectrum.variances) >= max_count

    @property
    def sample_size(self) -> float:
        """The n of the tests: the larger of the weight sum and the row count. NaN if unknown."""
        return max(self.spectrum.weight, self.spectrum.n_samples) or np.nan

    @property
    def imputed_count(self) -> int:
        """The number of missing values. A missing label counts once, not once per indicator."""
        counts, encoder = self.is_missing.sum(axis=0), self.dataset.encoder
        slices = encoder.indicator_slices.values() if encoder else ()
        return int(counts.sum() - sum(counts[columns][1:].sum() for columns in slices))

    @cached_property
    def imputation_check(self) -> Literal["complete rows", "means"] | None:
        """What parallel analysis tests in place of the imputed rows, if those would bias it.

        Imputed values have no noise, which makes spurious components pass. Those of a rank that
        the user chose make that many pass even in pure noise.
        """
        is_missing = self.is_missing[self.active_rows]
        if not is_missing.any():
            return None
        complete_count = len(is_missing) - is_missing.any(axis=1).sum()
        is_sufficient = complete_count >= MIN_COMPLETE_ROWS_PER_COLUMN * is_missing.shape[1]
        if is_sufficient and is_missing.mean() > MAX_TESTED_IMPUTED_FRACTION:
            return "complete rows"
        return "means" if isinstance(self.options.k, int) and self.options.k else None

    def _select_unbiased_rows(self) -> Dataset | None:
        """Return the dataset that `imputation_check` names."""
        if self.imputation_check is None:
            return None
        observed = np.where(self.is_missing, 0, self.values)
        means = self.weights @ observed / (self.weights @ ~self.is_missing)
        is_tested = (self.imputation_check == "means") | ~self.is_missing.any(axis=1)
        values = np.where(self.is_missing, means, observed)
        return replace(self.dataset, values=values, weights=self.weights * is_tested)

    @cached_property
    def parallel_analysis(self) -> ParallelAnalysis | None:
        """None for a matrix whose sample size is unknown."""
        if not self.has_rows:
            return run_parallel_analysis(None, self.spectrum) if self.options.n_samples else None
        if (subset := self._select_unbiased_rows()) is not None:
            found = AnalysisState(subset, replace(self.options, k=None)).parallel_analysis
            return found and found._replace(n_components=min(found.n_components, self.rank))
        values, encoder = self.values[self.active_rows], self.dataset.encoder
        blocks = list(encoder.indicator_slices.values()) if encoder else []
        return run_parallel_analysis(values, self.spectrum, self._fit_weights, blocks=blocks)

    @property
    def kaiser_count(self) -> int | None:
        """The number of eigenvalues above their mean, or None if too few were computed."""
        # The indicators of a categorical column span one dimension fewer than their count.
        dimension = len(self.dataset.features) - len(self.dataset.roles.categorical)
        is_above = self.spectrum.ratios * dimension > 1 + statistics.TIE_TOLERANCE
        return None if is_above.all() and not self.has_full_spectrum else int(is_above.sum())

    @cached_property
    def rules(self) -> dict[str, int | None]:
        """The number of components by each rule, or None where a rule does not apply."""
        spectrum, parallel, d = self.spectrum, self.parallel_analysis, len(self.dataset.features)
        fraction_count = minka_count = None
        if spectrum.ratios.sum() > 0.9:
            fraction_count = count_components_for_fraction(spectrum.ratios, 0.9)
        if len(spectrum.variances) == d < spectrum.n_samples and self.dataset.encoder is None:
            minka_count = select_minka_rank(
                spectrum.variances * spectrum.resolved, self.sample_size
            )
        return {
            N_("parallel analysis"): parallel.n_components if parallel else None,
            N_("Horn's test"): parallel.horn_count if parallel else None,
            N_("Kaiser's rule"): self.kaiser_count,
            N_("90% of the variance"): fraction_count,
            N_("Minka's estimate"): minka_count,
        }

    @property
    def plotted_count(self) -> int:
        """The number of components in the report and in the workbook's rows: a map needs two."""
        return max(self.k, min(2, self.rank))

    @property
    def scored_count(self) -> int:
        """The number of components that have scores, and so can be chosen as axes."""
        return max(self.k, min(3, self.rank))

    @cached_property
    def scores(self) -> np.ndarray:
        """Shape (n, scored_count)."""
        if not self.has_rows:
            return np.empty((0, self.scored_count))
        projection = Projection.from_result(self.spectrum.truncate(self.scored_count))
        return np.asarray(projection.transform(to_row_source(self.values)))

    @cached_property
    def _classical_distances(self) -> tuple[np.ndarray, np.ndarray]:
        with limit_blas_threads():
            return compute_distances(self.result, self.values)

    @property
    def row_cos2(self) -> np.ndarray:
        """Shape (n, k)."""
        squares = np.square(self.scores[:, : self.k])
        norms = squares.sum(axis=1) + self._classical_distances[1]
        return squares / np.where(norms > 0, norms, np.inf)[:, None]

    @property
    def row_contributions(self) -> np.ndarray:
        """Shape (n, k)."""
        squares = np.square(self.scores[:, : self.k]) * self.weights[:, None]
        return squares / squares.sum(axis=0)

    @cached_property
    def loadings(self) -> np.ndarray:
        """Shape (d, rank)."""
        components, variances = self.spectrum.components, self.spectrum.variances
        return components[: self.rank].T * np.sqrt(variances[: self.rank])

    @cached_property
    def deviations(self) -> np.ndarray:
        """Shape (d, 1): the standard deviations after scaling. Infinite for a constant column."""
        scale = 1 if self.spectrum.scale is None else self.spectrum.scale
        deviations = np.sqrt(self.spectrum.column_variances) / scale
        return np.where(deviations > 0, deviations, np.inf)[:, None]

    @cached_property
    def correlations(self) -> np.ndarray:
        """Shape (d, rank): between the columns and the components."""
        return self.loadings / self.deviations

    @property
    def communalities(self) -> np.ndarray:
        """Shape (d,)."""
        return np.square(self.correlations[:, : self.k]).sum(axis=1)

    @property
    def score_coefficients(self) -> np.ndarray:
        """Shape (d, k): they map a centered and scaled row to unit-variance scores."""
        return self.result.components.T / np.sqrt(self.result.variances)

    @cached_property
    def correlation_matrix(self) -> np.ndarray:
        """Shape (d, d)."""
        if self.has_rows and self.has_full_spectrum:
            return self.correlations @ self.correlations.T
        covariance = self.dataset.cells
        if self.has_rows:
            covariance = np.cov(self.values.T, aweights=self.weights, ddof=0)
        deviations = np.sqrt(covariance.diagonal())
        return covariance / np.outer(deviations, deviations)

    @cached_property
    def adequacy(self) -> statistics.Adequacy | None:
        """None unless the correlation matrix is invertible and its spectrum is known."""
        if self.rank < len(self.dataset.features):
            return None
        return statistics.compute_adequacy(self.correlation_matrix, self.sample_size)

    @cached_property
    def rotation(self) -> Rotation | None:
        """None unless a rotation is requested and two or more components are kept."""
        if self.options.rotate is None or self.k < 2:
            return None
        return rotate_loadings(self.loadings[:, : self.k], self.options.rotate)

    def require_rotation(self) -> Rotation:
        """Return the rotation, or raise an error that says why there is none."""
        if self.rotation is None:
            raise InputError(
                t"There is no rotation: got {Option('rotate', self.options.rotate)} and "
                t"{Option('k', self.k)}.",
                t"Pass {Option('rotate', 'varimax')} and keep 2 or more components.",
            )
        return self.rotation

    @cached_property
    def rotated_scores(self) -> np.ndarray:
        """Shape (n, k), with unit variances."""
        unit_scores = self.scores[:, : self.k] / np.sqrt(self.result.variances)
        return unit_scores @ self.require_rotation().score_transform

    @property
    def rotated_score_coefficients(self) -> np.ndarray:
        """Shape (d, k)."""
        return self.score_coefficients @ self.require_rotation().score_transform

    @cached_property
    def supplementary_correlations(self) -> np.ndarray:
        """Shape (supplementary numeric columns, scored_count)."""
        columns = map(self.dataset.get_numbers, self.dataset.roles.supplementary_numeric)
        rows = [statistics.correlate_with_scores(c, self.scores, self.weights) for c in columns]
        return np.reshape(rows, (-1, self.scored_count))

    def get_categories(self, column: str | None) -> statistics.Categories:
        """Return the levels of any column among the analyzed rows. None has no levels."""
        labels = self.dataset.get_labels(column).gather(self.dataset.row_indices)
        return statistics.factorize_labels(labels)

    @cached_property
    def groups(self) -> dict[str, tuple[statistics.Categories, statistics.GroupStatistics]]:
        """The categories of each grouping column, and the statistics of their scores."""
        return {
            column: (
                categories := self.get_categories(column),
                statistics.compute_group_statistics(
                    categories, self.scores, self.weights, self.sample_size
                ),
            )
            for column in self.dataset.roles.grouping
        }

    @cached_property
    def composite(self) -> statistics.CompositeScore:
        """The weights of the composite score. Raises `InputError` if it is undefined."""
        features = self.dataset.features
        if not self.options.composite:
            raise InputError("There is no composite score.", t"Pass {Option('composite', True)}.")
        negative = self.dataset.table.resolve_columns(self.options.negative)
        if unknown := [name for name in negative if name not in features]:
            raise OptionError(
                t"{Option('negative', unknown[0])} is not an analyzed column.",
                t"Omit it, or include the column with {Option('use')}.",
            )
        if self.k == 0:
            raise InputError(
                t"{Option('composite', True)} requires a component, and none is kept.",
                t"Choose the components yourself, as with {Option('k', '85%')}.",
                location=self.dataset.table.name,
            )
        signs = np.where(np.isin(features, negative), -1.0, 1.0)
        result = self.result
        composite = statistics.compute_composite_score(result.components, result.variances, signs)
        if composite is None:
            raise InputError(
                t"{Option('composite', True)} requires a component whose loadings have a nonzero "
                t"sum, and none of the {self.k} kept components has one.",
                t"Name the columns in which less is better with {Option('negative')}, or keep "
                t"more components, as with {Option('k', '85%')}.",
                location=self.dataset.table.name,
            )
        return composite

    @cached_property
    def composite_scores(self) -> np.ndarray:
        """Shape (n,)."""
        return self.scores[:, : self.k] @ self.composite.component_weights

    @cached_property
    def distances(self) -> Distances:
        """T² and Q of each row, with their limits."""
        if (fit := self.robust_fit) is not None:
            squares = np.square([fit.score_distances, fit.orthogonal_distances])
            return Distances(squares[0], squares[1], fit.score_limit**2, fit.orthogonal_limit**2)
        t2, q = self._classical_distances
        fitted_q = repeat_rows(q[self.active_rows, None], self._fit_weights)[:, 0]
        return Distances(t2, q, *compute_limits(self.result, fitted_q, self.options.alpha))

    @cached_property
    def _group_codes(self) -> np.ndarray:
        """Shape (n,): groups too small for a fit of their own share code 0 with unlabeled rows."""
        group = self.dataset.roles.group
        codes = self.groups[group][0].codes + 1 if group else np.zeros(len(self.values), int)
        return np.where(np.bincount(codes)[codes] < MIN_SCREENED_ROWS, 0, codes)

    @cached_property
    def _robust_outliers(self) -> RobustOutliers:
        is_screened = True if self.dataset.weights is None else self.dataset.weights > 0
        codes = np.where(is_screened, self._group_codes, -1)
        numeric = self.values[:, : len(self.dataset.roles.numeric)]
        scale = bool(self.options.scale)
        return find_robust_outliers(numeric, self.k, scale=scale, groups=codes)

    @cached_property
    def outliers(self) -> Outliers:
        """The rows beyond a limit, and those far from the robust fit of their group."""
        return collect_outliers(
            self.result, self.values, self.is_missing, self.distances, self._robust_outliers
        )

    @cached_property
    def trend(self) -> Trend | None:
        """None unless several columns have strong serial correlation."""
        if len(self.values) < MIN_TREND_ROWS:
            return None
        times, d = self.dataset.times, len(self.dataset.roles.numeric)
        rows = np.arange(len(self.values)) if times is None else np.argsort(times, kind="stable")
        # A block of adjacent outliers is autocorrelated without being a trend.
        rows = rows[(self.weights > 0)[rows] & (self._robust_outliers.cluster_labels[rows] < 0)]
        autocorrelations = statistics.compute_autocorrelations(
            self.values[:, :d], rows, self._group_codes[rows]
        )
        threshold = UNDATED_TREND_THRESHOLD if times is None else DATED_TREND_THRESHOLD
        strong = autocorrelations[autocorrelations > threshold]
        return (
            Trend(len(strong), float(np.median(strong))) if len(strong) >= max(2, d / 10) else None
        )

    @cached_property
    def column_positions(self) -> np.ndarray | None:
        """The wavelengths or maturities in the column names, or None if columns are unordered."""
        positions = statistics.parse_column_positions(self.dataset.features)
        if positions is None or positions[0] > 2 or (np.diff(positions) != 1).any():
            return positions
        # Names such as x1, x2 number unordered columns too, so the data must be smooth.
        if self.dataset.features[0][-1].isalpha():
            return positions
        adjacent, distant = (
            np.median(np.vecdot(self.correlations[lag:], self.correlations[:-lag]))
            for lag in (1, len(positions) // 2)
        )
        is_smooth = adjacent > MIN_ADJACENT_CORRELATION and 1 - distant > 3 * (1 - adjacent)
        return positions if is_smooth else None


def compute_state(dataset: Dataset, options: AnalysisOptions) -> AnalysisState:
    """Fit the dataset. With `options.robust`, refit it to the inliers that ROBPCA finds."""
    state = AnalysisState(dataset, options)
    # The outliers can add a component of their own, so k is selected again without them.
    for _ in range(2 if options.robust else 0):
        k = state.k
        state = AnalysisState(dataset, options, _fit_robust(state))
        if state.k == k:
            break
    return state


def _fit_robust(state: AnalysisState) -> RobustPCA:
    """Fit ROBPCA to the rows of positive weight, and extend its arrays to all rows."""
    options, weights = state.options, state.dataset.weights
    is_fitted = np.ones(len(state.values), bool) if weights is None else weights > 0
    values = state.values if is_fitted.all() else state.values[is_fitted]
    fit = fit_robust_pca(values, state.k, scale=bool(options.scale), alpha=options.alpha)
    if is_fitted.all():
        return fit
    distances = np.sqrt(compute_distances(fit.result, state.values))
    distances[:, is_fitted] = fit.score_distances, fit.orthogonal_distances
    is_inlier = is_fitted.copy()
    is_inlier[is_fitted] = fit.is_inlier
    return fit._replace(
        is_inlier=is_inlier, score_distances=distances[0], orthogonal_distances=distances[1]
    )
