"""The public `Model`: a fitted PCA that matches its input columns by name."""

import warnings
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from longaxis._backends.arrays import to_dense, to_host
from longaxis._backends.block import Block
from longaxis._core.fit import limit_blas_threads_if_large
from longaxis._core.options import MissingPolicy
from longaxis._core.projection import Projection
from longaxis._data.columns import get_column_labels, select_columns
from longaxis._data.inputs import unwrap_input
from longaxis._data.sources import ArraySource, RowSource
from longaxis._io.atomic import PathLike
from longaxis._io.model_file import ModelState, decode_model, encode_model, read_model, write_model
from longaxis._io.options import ReadKeywords, make_read_options
from longaxis._model.monitoring import Monitor, Monitoring, consume_input
from longaxis._model.scoring import (
    DriftDetector,
    Scorer,
    is_distributed,
    open_input,
    open_model_table,
    write_scores,
)
from longaxis._report.messages import Language
from longaxis._text import format_count
from longaxis.exceptions import InputError, MissingValueError

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    from scipy.sparse import sparray, spmatrix

type Rows = ArrayLike | sparray | spmatrix | pd.DataFrame | pl.DataFrame | pl.LazyFrame
type ModelInput = Rows | dict[str, ArrayLike] | PathLike | Iterable[Rows] | Iterable[PathLike]


class Model(ModelState):
    """A fitted PCA, as `load` and `fit_model` return it.

    Its methods take arrays, sparse matrices, frames, paths and iterables of batches. Columns that
    have names are matched by name, in any order, and further columns are ignored.

    Attributes
    ----------
    components : ndarray of shape (n_components, n_features)
    explained_variance, explained_variance_ratio, singular_values : ndarray of shape (n_components,)
    mean, scale : ndarray of shape (n_features,)
        What is subtracted from a preprocessed row, and what it is then divided by. `scale` is None
        if the columns are not standardized.
    features : list of str or None
        The names of the numeric columns.
    preprocess : tuple of str
        The preprocessing steps, in the order in which they apply.
    whiten, imputes, normalize_scores : bool
    n_components, n_features, n_samples : int

    Examples
    --------
    >>> import longaxis
    >>> model = longaxis.fit_model({"a": [1.5, 2.5, 3.5], "b": [2.5, 4.5, 6.5]}, 1)
    >>> model.transform({"b": [6.5], "a": [3.5]}).round(3)
    array([[2.236]])
    """

    @property
    def components(self) -> np.ndarray:
        """The unit-length components, one per row."""
        return self.result.components

    @property
    def explained_variance(self) -> np.ndarray:
        """The variance along each component."""
        return self.result.variances

    @property
    def explained_variance_ratio(self) -> np.ndarray:
        """Each component's fraction of the total variance."""
        return self.result.ratios

    @property
    def singular_values(self) -> np.ndarray:
        """The singular values of the centered and scaled data."""
        return self.result.singular_values

    @property
    def mean(self) -> np.ndarray:
        """What is subtracted from a preprocessed row."""
        return self.result.mean

    @property
    def scale(self) -> np.ndarray | None:
        """What a centered row is divided by, or None."""
        return self.result.scale

    @property
    def whiten(self) -> bool:
        """Whether the scores have unit variance."""
        return self.result.whiten

    @property
    def n_samples(self) -> int:
        """The number of rows in the fit."""
        return self.result.n_samples

    @property
    def preprocess(self) -> tuple[str, ...]:
        """The preprocessing steps."""
        return self.preprocessor.specs

    @cached_property
    def _projection(self) -> Projection:
        return Projection.from_result(self.result)

    def transform(
        self,
        data: ModelInput,
        *,
        missing: MissingPolicy | None = None,
        **read_options: Unpack[ReadKeywords],
    ) -> np.ndarray:
        """Project rows onto the components.

        Warns if a column of a file or a frame lies far outside its training range.

        Parameters
        ----------
        data : array-like, frame, path or iterable of shape (n_samples, n_features)
            The rows, or one row of shape (n_features,).
        missing : {"raise", "impute"}, optional
            How to treat a row with some missing values. By default, as in the fit.
        **read_options
            Options of the table reader, such as `sheet` or `column`.

        Returns
        -------
        ndarray of shape (n_samples, n_components), or (n_components,) for one row
            The scores. A row that has no values gets NaN. A tensor gives a tensor, and a Dask
            collection a lazy array, unless the model has a diff step or categorical columns.
        """
        if (row := _as_single_row(data)) is not None:
            return self.transform(row, missing=missing, **read_options)[0]
        projection = self._projection
        is_linear = self.format_version == 1 and missing is None and not read_options
        if is_linear and (scores := projection.try_transform_directly(data)) is not None:
            return scores
        source, scores, drift = open_input(self, data, read_options), None, None
        if is_distributed(source) and not self.preprocessor.warmup_row_count:
            dtype = np.result_type(source.info.dtype, self.result.dtype)
            transform_block = partial(self._transform_block, missing, dtype)
            return source.map_rows(transform_block, self.n_components, dtype)
        if isinstance(source, RowSource) and self.format_version == 1:
            if isinstance(source, ArraySource) and source.info.labels:
                drift = _sample_drift(self, source)
            # Without missing values, the core scores the input on its own device. A stream
            # could not be read again after the error that a missing value raises.
            if is_linear and source.info.is_reiterable:
                with suppress(InputError):
                    scores = projection.transform(source)
        if scores is None:
            scorer = Scorer(self, source, missing)
            batches = scorer.map_batches(lambda batch: scorer.compute_scores(batch, projection))
            parts = [part for _, part in batches] or [np.empty((0, self.n_components))]
            scores, drift = np.concatenate(parts), drift or scorer.drift
            if isinstance(source, RowSource):
                scores = source.info.to_output_device(scores)
        _warn_of_drift(drift)
        return scores

    def _transform_block(
        self, missing: MissingPolicy | None, dtype: np.dtype, block: Block, out: None = None
    ) -> np.ndarray:
        return self.transform(block.to_host(), missing=missing).astype(dtype, copy=False)

    def write_scores(
        self,
        data: ModelInput,
        output: PathLike,
        *,
        format: str | None = None,
        output_column: str | None = None,
        raw_text: bool = False,
        missing: MissingPolicy | None = None,
        **read_options: Unpack[ReadKeywords],
    ) -> dict[str, Any]:
        """Stream the scores to files, after the input's other columns, as ``longaxis transform``.

        Parameters
        ----------
        data : path, list of paths or frame
            The rows.
        output : path
            A file, whose suffix gives the format, or a directory to hold one file per input.
        format : str, optional
            The format of the files in a directory, such as "parquet". By default, the input's.
        output_column : str, optional
            Write one column of vectors with this name, instead of PC1, PC2 and so on.
        raw_text : bool, default=False
            Do not escape text in CSV output that a spreadsheet would evaluate.
        missing, **read_options
            As for `transform`.

        Returns
        -------
        dict
            The summary that ``longaxis transform --json`` prints.
        """
        scorer = Scorer(
            self, open_model_table(self, data, make_read_options(read_options)), missing
        )
        summary = write_scores(scorer, output, format, output_column, raw_text)
        _warn_of_drift(scorer.drift)
        return summary

    def inverse_transform(self, scores: Rows) -> np.ndarray:
        """Reconstruct rows from their scores, in the units of the input.

        Parameters
        ----------
        scores : array-like or frame of shape (n_samples, n_components)
            The columns PC1, PC2 and so on of a frame are selected by name.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The numeric columns. A row of NaN scores gives a row of NaN.
        """
        if self.normalize_scores:
            raise InputError("The model normalizes its scores, which has no inverse.")
        scores = unwrap_input(scores)
        if set(get_column_labels(scores)).issuperset(self.component_names):
            scores = select_columns(scores, self.component_names)
        try:
            rows = self._projection.inverse_transform(scores)
        except MissingValueError:
            is_missing = np.isnan(values := to_host(scores).astype(float))
            rows = self._projection.inverse_transform(np.where(is_missing, 0, values))
            rows[is_missing.any(axis=-1)] = np.nan
        if self.encoder:
            count = self.n_features
            rows = rows[..., :count] * self.encoder.scale[:count] + self.encoder.mean[:count]
        return self.preprocessor.inverse_transform(rows)

    def monitor(
        self,
        data: ModelInput,
        alpha: float = 0.01,
        *,
        missing: MissingPolicy | None = None,
        lang: Language = "en",
        output: PathLike | None = None,
        raw_text: bool = False,
        keep_rows: bool = True,
        **read_options: Unpack[ReadKeywords],
    ) -> Monitoring:
        """Test rows against the model's control limits.

        Parameters
        ----------
        data : array-like, frame, path or iterable of shape (n_samples, n_features)
            The rows, or one row of shape (n_features,).
        alpha : float, default=0.01
            The fraction of in-control rows that raise an alarm.
        lang : {"en", "zh"}, default="en"
            The language of the summary and the chart.
        output : path, optional
            A file for each row's other columns, T2, Q, alarm and leading columns.
        keep_rows : bool, default=True
            If False, the result has only the summaries, and memory does not grow with the input.
        missing, raw_text, **read_options
            As for `write_scores`.

        Returns
        -------
        Monitoring
        """
        monitor = self.__dict__.get("_monitor")
        if monitor is None or monitor.alpha != alpha:
            monitor = self.__dict__["_monitor"] = Monitor(self, alpha)
        data = data if (row := _as_single_row(data)) is None else row
        if output is None:
            source = open_input(self, data, read_options)
        else:
            source = open_model_table(self, data, make_read_options(read_options))
        scorer = Scorer(self, source, missing)
        result = Monitoring(monitor, scorer, lang, keep_rows)
        info = source.info if isinstance(source, RowSource) else None
        with limit_blas_threads_if_large(info) if info else nullcontext():
            consume_input(result, scorer, data, output, raw_text)
        return result

    def save(self, path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
        """Write the model file atomically.

        Parameters
        ----------
        path : path
            The exact name of the file. No suffix is added.
        inputs : iterable of paths
            Files that must not be overwritten.
        """
        write_model(self, path, inputs)

    def export(self, path: PathLike, dtype: DTypeLike | None = None) -> None:
        """Write `transform` for another runtime, unless its format cannot express a step.

        Parameters
        ----------
        path : path
            A name that ends in .onnx, .faiss or .safetensors.
        dtype : {"float32", "float64"}, optional
            By default, the precision of the fit. faiss has only float32.
        """
        from longaxis._model.export import export_model

        export_model(self, path, dtype)

    @classmethod
    def _from_state(cls, state: ModelState) -> Self:
        return cls(**vars(state))

    def __getstate__(self) -> dict[str, Any]:
        header, arrays = encode_model(self)
        return {"header": header, "arrays": arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = decode_model(state["header"], state["arrays"].__getitem__, "The pickle")
        vars(self).update(vars(model))

    def __repr__(self) -> str:
        noun = "column" if self.scale is None else "standardized column"
        return (
            f"<Model: {format_count(self.n_components, 'component')} of "
            f"{format_count(len(self.mean), noun)}, {self.explained_variance_ratio.sum():.1%} of "
            f"the variance of {format_count(self.n_samples, 'row')}>"
        )


# Pickles name the public class, so that they do not depend on the layout of the package.
Model.__module__ = "longaxis"


def load(path: PathLike) -> Model:
    """Read a model file. No code in it is run.

    Parameters
    ----------
    path : path
        A file written by ``longaxis fit``, ``longaxis analyze``, `Model.save` or `PCA.save`.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If the file is not a model, is corrupted, or has a newer format version.

    Examples
    --------
    >>> import pathlib, tempfile, longaxis
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "model.npz")
    ...     longaxis.PCA(1).fit([[1, 2], [2, 4], [3, 6]]).save(path)
    ...     longaxis.load(path)
    <Model: 1 component of 2 columns, 100.0% of the variance of 3 rows>
    """
    return Model._from_state(read_model(path))


def _as_single_row(data: Any) -> Any:
    """Return a 1-D input as a table of one row, and None for any other input."""
    if isinstance(data, list | tuple):
        is_row = data and isinstance(data[0], int | float | np.number | None)
        return np.array([data]) if is_row else None
    if getattr(data, "ndim", None) != 1:
        return None
    if not hasattr(type(data), "iloc"):
        return data[None] if getattr(data.dtype, "kind", "f") in "fiub" else None
    if data.empty or np.ndim(data.iloc[0]):
        return None
    # Any index but the default one holds the column names, which may be numbers.
    is_unnamed = data.index.tolist() == list(range(len(data)))
    return data.to_numpy()[None] if is_unnamed else data.to_frame().T.infer_objects()


def _sample_drift(model: Model, source: ArraySource) -> DriftDetector:
    drift, row_count = DriftDetector(model, model.column_names), source.info.n_rows
    drift.add_sample("The table", to_dense(source.values[drift.select_rows(row_count)]), row_count)
    return drift


def _warn_of_drift(drift: DriftDetector | None) -> None:
    for message in drift.format_warnings(suggest_units=True) if drift else ():
        warnings.warn(message, stacklevel=3)
