"""Fit a `Model` with control limits. One pass yields both the fit and the calibration sample."""

import logging
import operator
import pickle
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from longaxis._backends.block import Block
from longaxis._core.control_limits import ReservoirSampler, calibrate_limits, get_sample_size
from longaxis._core.distances import Matrix
from longaxis._core.impute import fit_with_missing
from longaxis._core.options import ComponentCount, FitOptions, MissingPolicy, SolverName, is_integer
from longaxis._core.preprocessing import Preprocessor, fit_preprocessor, parse_steps
from longaxis._core.result import PCAResult
from longaxis._data.inputs import is_paths
from longaxis._data.sources import MatrixInfo, StreamSource
from longaxis._data.weights import validate_weights
from longaxis._io.atomic import PathLike
from longaxis._io.options import ReadKeywords, ReadOptions, make_read_options
from longaxis._io.rows import get_matrix_info
from longaxis._model.model import Model, Rows
from longaxis._model.scoring import BatchLocator, ProgressCallback
from longaxis._report.messages import describe_exclusions
from longaxis._text import escape_text, format_count, quote_text
from longaxis.exceptions import InputError, Option, OptionError, import_extra

if TYPE_CHECKING:
    from longaxis._io.table import Table

CONNECT_TIMEOUT_SECONDS = 10


def fit_model(
    data: Rows | dict[str, ArrayLike] | PathLike | Sequence[PathLike],
    n_components: ComponentCount = None,
    *,
    scale: bool = False,
    center: bool = True,
    whiten: bool = False,
    ddof: float = 1,
    weights: str | ArrayLike | None = None,
    missing: MissingPolicy = "raise",
    preprocess: str | Sequence[str] = (),
    svd_solver: SolverName = "auto",
    tol: float = 0.0,
    device: str | None = None,
    scheduler: str | None = None,
    **read_options: Unpack[ReadKeywords],
) -> Model:
    """Fit a PCA with control limits to a table, or to files of any size, as ``longaxis fit`` does.

    The reader's notes and the excluded columns are logged to the logger "longaxis".

    Parameters
    ----------
    data : path, list of paths, frame, dict or array-like of shape (n_samples, n_features)
        The training rows. A path may be a directory or a pattern.
    n_components : int, float or "mle", optional
        A number of components, or a fraction of the variance. By default, all.
    scale, center, whiten, ddof, missing, svd_solver, tol, device
        As for `PCA`.
    weights : str or array-like of shape (n_samples,), optional
        Frequency weights, or the column that holds them. A weighted model has no control limits.
    preprocess : str or list of str
        Steps that the model stores and applies to every row: "log", "diff", "snv", "pareto", "l2"
        or "savgol:WINDOW:ORDER:DERIVATIVE".
    scheduler : str, optional
        The address of a running Dask cluster. Each file is read by one worker.
    **read_options
        Options of the table reader, such as `ignore` or `sheet`.

    Returns
    -------
    Model

    Examples
    --------
    >>> import numpy as np, longaxis
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 1)) + 0.1 * rng.normal(size=(500, 3))
    >>> model = longaxis.fit_model(X, 1)
    >>> model.monitor([[1, 1, 1], [1, 1, -1]]).alarm
    array([False,  True])
    """
    options = FitOptions(
        n_components=n_components,
        whiten=whiten,
        svd_solver=svd_solver,
        tol=tol,
        center=center,
        scale=scale,
        ddof=ddof,
        missing=missing,
        device=device,
    ).validate()
    table = open_training_table(data, make_read_options(read_options), weights, scheduler)
    with rename_weights_in_errors():
        if not (weights is None or isinstance(weights, str)):
            weights = validate_weights(weights, index=getattr(data, "axes", [None])[0])
        model = fit_table(
            table, options, weights=weights, preprocess=preprocess, scheduler=scheduler
        )
    excluded = {name: why for name, why in table.excluded.items() if why not in ("kept", "ignored")}
    for note in filter(None, [*table.notes, describe_exclusions(excluded)]):
        logging.getLogger("longaxis").warning(escape_text(note))
    return model


@contextmanager
def rename_weights_in_errors() -> Iterator[None]:
    """Name the keyword `weights` in the core's errors, which name the estimators' keyword."""
    try:
        yield
    except InputError as error:
        if error.parameter != "sample_weight":
            raise
        problem = Option("weights"), error.problem[1:]
        raise InputError(
            problem, error.remedy, location=error.location, value=error.value
        ) from None


def open_training_table(
    data: Any, options: ReadOptions, weights: object, scheduler: str | None
) -> Table:
    """Open the input of a fit without reading it."""
    from longaxis._io.table import to_table

    if isinstance(weights, str) and options.transpose:
        raise _make_conflict_error(Option("weights"), Option("transpose", True))
    if scheduler:
        paths = [] if not is_paths(data) else data if isinstance(data, list | tuple) else [data]
        if not paths or "-" in paths:
            raise _make_conflict_error(Option("scheduler"), "stdin or data in memory")
        # Each worker has its own working directory.
        data = [Path(path).expanduser().absolute() for path in paths]
    return to_table(data, options, keep=[weights] if isinstance(weights, str) else [])


def fit_table(
    table: Table,
    options: FitOptions,
    *,
    weights: str | np.ndarray | None = None,
    preprocess: str | Sequence[str] = (),
    scheduler: str | None = None,
    calibrate: bool = True,
    progress: ProgressCallback | None = None,
) -> Model:
    """Fit an open table. Control limits are calibrated if `calibrate` and there are no weights."""
    _check_options(table, options, weights, Preprocessor(parse_steps(preprocess)), scheduler)
    imputes = options.missing == "impute"
    row_weights = _read_weights(table, weights) if isinstance(weights, str) else weights
    preprocessor = _fit_preprocessor(table, preprocess, imputes, row_weights, options.ddof)
    info = get_matrix_info(table)
    if preprocessor:
        dtype = preprocessor.transform(np.empty((0, info.n_columns), table.dtype)).dtype
        info = MatrixInfo(
            info.n_rows, info.n_columns, dtype, info.labels, None, is_reiterable=table.is_reiterable
        )
    calibrate = calibrate and row_weights is None
    if scheduler:
        result, sample = _fit_on_cluster(table, info, options, preprocessor, calibrate, scheduler)
    else:
        if row_weights is not None:
            row_weights = row_weights[preprocessor.warmup_row_count :]
        result, sample = _fit_locally(
            table, info, options, preprocessor, calibrate, row_weights, progress
        )
    limits = None if sample is None else calibrate_limits(result, sample, options)
    features = table.features if table.has_column_names else None
    return Model(result, features, imputes, limits, preprocessor=preprocessor)


def _make_conflict_error(option: Option, other: Option | str) -> OptionError:
    return OptionError((option, " cannot be combined with ", other, "."))


def _check_options(
    table: Table, options: FitOptions, weights: object, steps: Preprocessor, scheduler: str | None
) -> None:
    k, column_count = options.n_components, len(table.features)
    if is_integer(k) and k > column_count:
        raise OptionError(
            (
                Option("n_components", k),
                f" exceeds the {format_count(column_count, 'numeric column')}.",
            ),
            f"Use at most {column_count}.",
        )
    pareto, is_one_pass = Option("preprocess", "pareto"), not table.is_reiterable
    conflicts: list[tuple[object, Option, Option | str]] = [
        (scheduler and options.device, Option("scheduler"), Option("device")),
        (scheduler and weights is not None, Option("scheduler"), Option("weights")),
        (scheduler and steps.warmup_row_count, Option("scheduler"), Option("preprocess", "diff")),
        (isinstance(weights, str) and is_one_pass, Option("weights"), "stdin, which is read once"),
        (steps.sets_scale and is_one_pass, pareto, "stdin, which is read once"),
        (steps.specs[-1:] == ("pareto",) and options.scale, pareto, Option("scale", True)),
    ]
    for is_conflict, option, other in conflicts:
        if is_conflict:
            raise _make_conflict_error(option, other)


def _read_weights(table: Table, name: str) -> np.ndarray:
    parts = []
    for batch in table.iter_column_batches(name):
        validate_weights(batch.values, locate=partial(batch.format_location, column=name))
        parts.append(batch.values)
    return np.concatenate(parts)


def _fit_preprocessor(
    table: Table, specs: str | Sequence[str], imputes: bool, weights: np.ndarray | None, ddof: float
) -> Preprocessor:
    locator = BatchLocator(table.features)

    def read_batches() -> Iterator[np.ndarray]:
        nonlocal locator
        locator = BatchLocator(table.features)
        return map(locator.start_batch, table.iter_batches(allow_missing=imputes))

    return fit_preprocessor(
        specs, read_batches, weights=weights, ddof=ddof, locate=lambda *cell: locator(*cell)
    )


def _iter_training_values(
    table: Table, preprocessor: Preprocessor, imputes: bool
) -> Iterator[Matrix]:
    """Yield the preprocessed batches, without the first rows that diff leaves undefined."""
    locator, skip_count = BatchLocator(table.features), preprocessor.warmup_row_count
    transform_batch = preprocessor.start_stream(locator)
    for batch in table.iter_batches(allow_missing=imputes):
        if not preprocessor:
            yield batch.values
            continue
        values = transform_batch(locator.start_batch(batch))
        values, skip_count = values[skip_count:], max(0, skip_count - len(values))
        if len(values):
            yield values


def _fit_locally(
    table: Table,
    info: MatrixInfo,
    options: FitOptions,
    preprocessor: Preprocessor,
    calibrate: bool,
    weights: np.ndarray | None,
    progress: ProgressCallback | None,
) -> tuple[PCAResult, np.ndarray | None]:
    sample, pass_number = None, 0

    def read_batches() -> Iterator[Matrix]:
        nonlocal sample, pass_number
        pass_number += 1
        sampler = ReservoirSampler(info.n_columns) if calibrate and sample is None else None
        for values in _iter_training_values(table, preprocessor, options.missing == "impute"):
            if sampler:
                sampler.add_batch(values)
            if progress:
                progress(values.shape[0], table.estimated_row_count, pass_number)
            yield values
        # A solver may abandon a pass, so only a complete pass sets the sample.
        sample = sampler.rows if sampler else sample

    result = fit_with_missing(StreamSource(read_batches, weights, info), options)
    return result, sample


def _fit_on_cluster(
    table: Table,
    info: MatrixInfo,
    options: FitOptions,
    preprocessor: Preprocessor,
    calibrate: bool,
    address: str,
) -> tuple[PCAResult, np.ndarray | None]:
    distributed = import_extra("distributed", "dask")
    from longaxis._data.dask import DaskSource

    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler responds at {quote_text(address)} ({error}).",
            "Give the address that 'dask scheduler' prints, such as tcp://127.0.0.1:8786.",
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
        except TimeoutError:
            remedy = f"Start one: dask worker {address}"
            raise InputError("The cluster has no workers.", remedy) from None
        queue = distributed.Queue()
        read_shard = partial(_read_shard, queue.name, preprocessor, options.missing == "impute")
        source = DaskSource([partial(read_shard, *item) for item in enumerate(table.split())], info)
        result = fit_with_missing(source, options)
        for file_index, payload in queue.get(batch=True):
            table.add_note(pickle.loads(payload), file_index)
        if not calibrate:
            return result, None
        sample_block = partial(_sample_block, get_sample_size(info.n_columns) / result.n_samples)
        return result, np.vstack(source.reduce(sample_block, operator.add))


def _read_shard(
    queue_name: str, preprocessor: Preprocessor, imputes: bool, file_index: int, shard: Table
) -> Iterator[Matrix]:
    """Read one file on a worker, and send the notes that reading adds to the client."""
    known_count = len(shard.get_file_notes())
    yield from _iter_training_values(shard, preprocessor, imputes)
    for note in shard.get_file_notes()[known_count:]:
        # A queue carries only msgpack values.
        import_extra("distributed", "dask").Queue(queue_name).put((file_index, pickle.dumps(note)))


def _sample_block(fraction: float, block: Block) -> list[np.ndarray]:
    # A block does not know its offset among the files, so its first row seeds the sample.
    rng = np.random.default_rng(zlib.crc32(block.take_rows(np.arange(1)).tobytes()))
    return [block.take_rows(np.flatnonzero(rng.random(block.values.shape[0]) < fraction))]
