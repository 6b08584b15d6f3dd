"""`compress`: one pass fits all components, one brackets k, and one measures every k inside."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, get_args

import numpy as np

from longaxis._compression.queries import (
    MAX_GIVEN_COUNT,
    MAX_HELD_OUT_COUNT,
    MAX_HELD_OUT_FRACTION,
    QuerySample,
    QuerySet,
)
from longaxis._compression.result import Compression, CurvePoint
from longaxis._compression.search import CorpusSearch, Metric, Neighbors
from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions, is_integer
from longaxis._core.preprocessing import Preprocessor, parse_steps
from longaxis._core.result import PCAResult
from longaxis._data.sources import StreamSource
from longaxis._io.options import ReadOptions
from longaxis._io.rows import get_matrix_info
from longaxis._io.table import Table, to_table
from longaxis._model.model import Model, ModelInput
from longaxis._model.scoring import ProgressCallback
from longaxis._report.messages import describe_exclusions
from longaxis._text import escape_text, format_count
from longaxis.exceptions import InputError, MissingValueError, Option, OptionError

MIN_ROW_COUNT, MIN_QUERY_COUNT = 50, 2
GRID_SIZE, MAX_GRID_STEP = 8, 48
# Above this ratio of its ends, the bounds of an interval search rule out too few pairs.
MAX_INTERVAL_RATIO = 1.5
# float32 ranks neighbors reliably if their scores differ by this fraction of their magnitude.
MIN_FLOAT32_GAP = 1e-5
# Wider batches have too few rows for a one-pass fit to use their scatter matrix.
MAX_ONE_PASS_WIDTH = 1024


def compress(
    vectors: ModelInput,
    recall: float = 0.95,
    metric: Metric = "cosine",
    n_neighbors: int = 10,
    *,
    queries: ModelInput | None = None,
    **read_options: Any,
) -> Compression:
    """Find the fewest dimensions that preserve search results, as ``longaxis compress`` does.

    Recall is the mean fraction of a query's exact nearest neighbors that are also its nearest
    after reduction. Every search covers the whole corpus, which is streamed in bounded memory.

    Parameters
    ----------
    vectors : array-like, frame, path or list of paths, of shape (n_samples, n_features)
        The corpus. A frame or a table file may hold it in one column of vectors.
    recall : float, default=0.95
        The target, above 0 and at most 1.
    metric : {"cosine", "dot", "l2"}, default="cosine"
        The metric of the search, before and after reduction. Only "l2" centers the vectors, and
        only "cosine" normalizes them.
    n_neighbors : int, default=10
        The number of results of a search.
    queries : array-like, frame or path, of shape (n_queries, n_features), optional
        Typical queries, of which at most 10,000 are sampled. By default, a fifth of the vectors,
        at most 2,000, are held out of the fit. A query's own row is excluded from its search.
    **read_options
        Options of the table reader, such as `column`.

    Returns
    -------
    Compression

    Examples
    --------
    >>> import numpy as np, longaxis
    >>> rng = np.random.default_rng(0)
    >>> vectors = rng.normal(size=(1000, 6)) @ rng.normal(size=(6, 32))
    >>> result = longaxis.compress(vectors, recall=0.99)
    >>> result.n_components, result.recall
    (6, 1.0)
    >>> result.model.transform(vectors).shape
    (1000, 6)
    """
    table, query_table = open_tables(vectors, queries, ReadOptions(**read_options))
    result = compress_table(table, query_table, recall, metric, n_neighbors)
    excluded = {name: why for name, why in table.excluded.items() if why != "ignored"}
    notes = [*table.notes, *(query_table.notes if query_table else ())]
    for note in filter(None, [*notes, describe_exclusions(excluded)]):
        logging.getLogger("longaxis").warning(escape_text(note))
    return result


def open_tables(
    vectors: object, queries: object | None, options: ReadOptions
) -> tuple[Table, Table | None]:
    """Open the corpus and the queries, and check that they can be searched together."""
    table, query_table = to_table(vectors, options), None
    if not table.is_reiterable:
        problem = "the corpus is read several times, and this input can be read only once."
        raise InputError(problem, "Save it to a file.", location=table.name)
    if (width := len(table.features)) < 2:
        raise InputError(
            "there is only 1 numeric column.",
            t"Pass vectors of 2 or more numbers. {Option('column')} selects a vector column.",
            location=table.name,
        )
    if queries is not None:
        features = table.features if table.has_column_names else None
        try:
            query_table = to_table(queries, options, features=features)
        except InputError:
            # The options may name columns that only the corpus has.
            options = replace(options, column=None, ignore=(), use=())
            query_table = to_table(queries, options, features=features)
        if (query_width := len(query_table.features)) != width:
            raise InputError(
                t"{Option('queries')} has {query_width} dimensions, and the corpus has {width}.",
                "Embed both with the same model.",
                location=query_table.name,
            )
    for opened in (table, query_table):
        if opened and opened.is_sparse:
            remedy = "Pass dense vectors, or reduce sparse ones with longaxis fit."
            raise InputError("the matrix is sparse.", remedy, location=opened.name)
    return table, query_table


def compress_table(
    table: Table,
    query_table: Table | None,
    recall: float,
    metric: Metric,
    n_neighbors: int,
    progress: ProgressCallback | None = None,
) -> Compression:
    """Run `compress` on the result of `open_tables`."""
    _check_options(recall, metric, n_neighbors)
    recall, n_neighbors, pass_numbers = float(recall), int(n_neighbors), itertools.count(1)

    def read_batches() -> Iterator[np.ndarray]:
        pass_number = next(pass_numbers)
        for values in _iter_vectors(table):
            yield values
            if progress:
                progress(len(values), table.estimated_row_count, pass_number)

    # Centering preserves distances, but changes angles and inner products.
    is_centered, is_cosine = metric == "l2", metric == "cosine"
    preprocessor = Preprocessor(parse_steps("l2" if is_cosine else ()))
    queries = _select_queries(table, query_table, allow_zero=is_centered)

    def read_training_batches() -> Iterator[np.ndarray]:
        for values in queries.iter_training_batches(read_batches()):
            yield preprocessor.transform(values) if preprocessor else values
        _check_counts(table, query_table, queries, n_neighbors)

    info = get_matrix_info(table)
    if preprocessor:
        empty = np.empty((0, info.n_columns), table.dtype)
        info = info._replace(storage_dtype=preprocessor.transform(empty).dtype)
    if info.dtype == np.float32 and info.n_columns <= MAX_ONE_PASS_WIDTH:
        # float32 sums rarely resolve the last components. A one-pass source starts in float64.
        info = info._replace(is_reiterable=False)
    fit = fit_pca(StreamSource(read_training_batches, None, info), FitOptions(center=is_centered))
    if not fit.total_variance:
        problem = "all vectors are equal, so none is nearer than another."
        raise InputError(problem, "Check how they were written.", location=table.name)

    def create_search(dtype: np.dtype) -> CorpusSearch:
        # One extra neighbor shows whether the last one is separated from the rest.
        project_rows = _make_projection(fit, preprocessor, dtype)
        return CorpusSearch(
            read_batches, project_rows, queries.values, queries.row_indices, metric, n_neighbors + 1
        )

    curve = _measure_curve(create_search, fit, np.result_type(table.dtype, np.float32), recall)
    model = None
    if k := next((point.n_components for point in curve if point.recall >= recall), None):
        model = Model(
            fit.truncate(k),
            table.features if table.has_column_names else None,
            preprocessor=preprocessor,
            normalize_scores=is_cosine,
        )
    return Compression(
        target_recall=recall,
        metric=metric,
        n_neighbors=n_neighbors,
        centered=is_centered,
        normalized=is_cosine,
        curve=curve,
        n_samples=queries.row_count,
        n_features=info.n_columns,
        n_queries=len(queries.values),
        held_out=query_table is None,
        _input_dtype=table.dtype,
        _matched_query_count=int((queries.row_indices >= 0).sum()),
        _model=model,
    )


def _check_options(recall: object, metric: object, n_neighbors: object) -> None:
    if isinstance(recall, bool) or not (isinstance(recall, Real) and 0 < float(recall) <= 1):
        remedy = "Pass a fraction above 0 and at most 1, such as 0.95."
        raise OptionError(t"{Option('recall', recall)} is invalid.", remedy)
    if not (isinstance(metric, str) and metric in get_args(Metric.__value__)):
        raise OptionError(
            t"{Option('metric', metric)} is invalid.", 'Pass "cosine", "dot" or "l2".'
        )
    if isinstance(n_neighbors, bool) or not is_integer(n_neighbors, 1):
        remedy = "Pass an integer, 1 or more."
        raise OptionError(t"{Option('n_neighbors', n_neighbors)} is invalid.", remedy)


def _check_counts(
    table: Table, query_table: Table | None, queries: QuerySet, n_neighbors: int
) -> None:
    if queries.row_count < (required := max(MIN_ROW_COUNT, n_neighbors + 2)):
        raise InputError(
            t"recall at {Option('n_neighbors', n_neighbors)} needs at least {required:,} vectors, "
            t"got {queries.row_count:,}.",
            "Pass the whole corpus, with one vector in each row.",
            location=table.name,
        )
    if not query_table:
        _check_query_count(queries, table)


def _check_query_count(queries: QuerySet, table: Table) -> None:
    if (count := len(queries.values)) < MIN_QUERY_COUNT:
        raise InputError(
            f"only {format_count(count, 'vector')} can serve as a query.",
            f"Pass at least {MIN_QUERY_COUNT} that are not all zeros, and preferably hundreds.",
            location=table.name,
        )


def _iter_vectors(table: Table) -> Iterator[np.ndarray]:
    try:
        yield from (np.asarray(batch.values) for batch in table.iter_batches())
    except MissingValueError as error:
        # The reader's remedy names an option that this workflow does not have.
        remedy = "Remove the row, or compute its vector again."
        raise MissingValueError(error.problem, remedy, location=error.location) from None


def _select_queries(table: Table, query_table: Table | None, allow_zero: bool) -> QuerySet:
    """A zero vector ties with every row under cosine and dot, so it would inflate the recall."""
    if query_table is None:
        return QuerySample(MAX_HELD_OUT_COUNT, MAX_HELD_OUT_FRACTION, allow_zero)
    sample = QuerySample(MAX_GIVEN_COUNT, 1, allow_zero)
    for _ in sample.iter_training_batches(_iter_vectors(query_table)):
        pass
    _check_query_count(sample, query_table)
    return QuerySet(sample.values.astype(np.result_type(table.dtype, query_table.dtype)))


def _make_projection(
    fit: PCAResult, preprocessor: Preprocessor, dtype: np.dtype
) -> Callable[[np.ndarray, int], np.ndarray]:
    """Return a map from rows to their first k coordinates. All coordinates preserve the metric.

    If there are fewer components than features, the residual follows them as further coordinates.
    """
    # A common factor changes no ranking, and keeps squared norms within the range of float32.
    factor = 2.0 ** -np.round(np.log2(fit.total_variance) / 2)
    components, mean = fit.components.astype(dtype), fit.mean.astype(dtype)
    matrix, is_centered = (fit.components * factor).astype(dtype), mean.any()

    def project_rows(values: np.ndarray, k: int) -> np.ndarray:
        values = values.astype(dtype, copy=False)
        values = preprocessor.transform(values) if preprocessor else values
        values = values - mean if is_centered else values
        scores = values @ matrix[:k].T
        if k <= len(matrix):
            return scores
        return np.hstack([scores, values * dtype.type(factor) - scores @ components])

    return project_rows


def _measure_curve(
    create_search: Callable[[np.dtype], CorpusSearch],
    fit: PCAResult,
    dtype: np.dtype,
    target: float,
) -> tuple[CurvePoint, ...]:
    """Measure a grid of k, then every k in the first interval that reaches `target`."""
    rank, width = fit.components.shape
    exact_k = width if rank == width else rank + width
    step = min(-(-rank // GRID_SIZE), MAX_GRID_STEP)
    grid = sorted({-(-step // 2), *range(step, rank, step), rank, exact_k})
    search = create_search(dtype)
    neighbors = search.search_grid(grid)
    if dtype == np.float32 and not _is_resolved_in_float32(neighbors[exact_k]):
        search = create_search(np.dtype(np.float64))
        neighbors = search.search_grid(grid)
    compute_points = partial(_compute_points, neighbors[exact_k])
    points = compute_points(neighbors)
    while True:
        high = min(k for k, point in points.items() if point.recall >= target)
        low = max((k for k in points if k < high), default=0)
        if high == low + 1 or high > rank:
            return tuple(points[k] for k in sorted(points) if k < width)
        if high <= MAX_INTERVAL_RATIO * low:
            found = search.search_interval(low, high, neighbors[high])
        else:
            step = -(-(high - low - 1) // GRID_SIZE)
            found = search.search_grid(range(low + step, high, step))
            neighbors |= found
        points |= compute_points(found)


def _is_resolved_in_float32(exact: Neighbors) -> bool:
    """Return False if rounding may reorder the neighbors of a tenth of the queries."""
    mean_gaps = (exact.scores[:, 0] - exact.scores[:, -1]) / (exact.scores.shape[1] - 1)
    return bool(np.mean(mean_gaps <= MIN_FLOAT32_GAP * np.abs(exact.scores[:, 0])) < 0.1)


def _compute_points(exact: Neighbors, found: Mapping[int, Neighbors]) -> dict[int, CurvePoint]:
    points, expected = {}, exact.keys[:, :-1]
    for k, neighbors in found.items():
        counts = _count_common_keys(expected, neighbors.keys[:, :-1])
        error = counts.std(ddof=1) / expected.shape[1] / len(expected) ** 0.5
        points[k] = CurvePoint(k, float(counts.sum() / expected.size), float(error))
    return points


def _count_common_keys(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the size of the multiset intersection of each pair of rows."""
    keys, count = np.hstack([expected, actual]), expected.shape[1]
    order = keys.argsort(axis=1)
    # Each run of equal keys contributes the smaller of its counts in the two arrays.
    starts = np.flatnonzero(np.diff(np.take_along_axis(keys, order, 1), prepend=np.nan))
    is_expected = (order < count).ravel()
    counts = [np.add.reduceat(mask, starts, dtype=int) for mask in (is_expected, ~is_expected)]
    return np.bincount(starts // (2 * count), np.minimum(*counts))
