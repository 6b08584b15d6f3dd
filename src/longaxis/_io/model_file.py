"""The model file: an uncompressed .npz of plain arrays, one of which is a JSON header."""

import json
import math
import sys
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from longaxis._core.control_limits import ControlLimits
from longaxis._core.preprocessing import MixedEncoder, Preprocessor
from longaxis._core.result import Accuracy, ImputationModel, PCAResult
from longaxis._io.atomic import PathLike, write_atomically
from longaxis._solvers.selection import Plan
from longaxis._text import quote_text
from longaxis.exceptions import InputError, check_memory

# A JSON object.
type Header = dict[str, Any]
# Maps a key of the header to the attribute that it stores and its type.
type KeyMap = Mapping[str, tuple[str, type]]

FORMAT, VERSIONS = "longaxis model", (1, 2)
MAX_HEADER_BYTES = 2**27
# The components of an edited estimator need not have unit length, but they must fit float32.
MAX_COMPONENT_ENTRY = 1e38

RESULT_KEYS: KeyMap = {
    "total_variance": ("total_variance", float),
    "discarded_variance": ("discarded_variance", float),
    "n_samples": ("n_samples", int),
    "weight": ("weight", float),
    "ddof": ("ddof", float),
    "whiten": ("whiten", bool),
}
PLAN_KEYS: KeyMap = {"route": ("route", str), "reason": ("reason", str), "passes": ("passes", int)}
LIMITS_KEYS: KeyMap = {
    "rank": ("rank", int),
    "n_samples": ("n_samples", int),
    "q_floor": ("q_floor", float),
    "method": ("method", str),
}
_REMEDY = "Use a file written by longaxis fit, longaxis analyze or PCA.save."


@dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    """What a model file stores.

    A row passes through `preprocessor`, `encoder`, `result` and `normalize_scores`, in that order.
    """

    result: PCAResult
    features: list[str] | None = None
    """The names of the numeric input columns, or None if the data had no names."""
    imputes: bool = False
    """Whether missing values in new rows are imputed instead of rejected."""
    limits: ControlLimits | None = None
    _: KW_ONLY
    preprocessor: Preprocessor = field(default_factory=Preprocessor)
    encoder: MixedEncoder | None = None
    normalize_scores: bool = False
    """Whether each row of scores is scaled to unit L2 norm."""

    @property
    def n_features(self) -> int:
        """The number of numeric input columns."""
        return self.encoder.n_numeric if self.encoder else len(self.result.mean)

    @property
    def n_components(self) -> int:
        """The number of components."""
        return len(self.result.variances)

    @property
    def component_names(self) -> list[str]:
        """PC1, PC2 and so on."""
        return [f"PC{index + 1}" for index in range(self.n_components)]

    @property
    def column_names(self) -> list[str]:
        """A name for each column of `components`: `features` or x1, x2..., then any indicators."""
        names = self.features or [f"x{index + 1}" for index in range(self.n_features)]
        return names + self.encoder.indicator_names if self.encoder else names

    @property
    def format_version(self) -> int:
        """The oldest version of the file format that can store the model."""
        return 2 if self.preprocessor or self.encoder or self.normalize_scores else 1


def encode_record(record: object, keys: KeyMap) -> Header:
    """Return the attributes of `record` under the keys of `keys`."""
    return {key: kind(getattr(record, attribute)) for key, (attribute, kind) in keys.items()}


def encode_model(model: ModelState) -> tuple[Header, dict[str, np.ndarray]]:
    """Convert `model` to a JSON header and named arrays."""
    result, limits, imputation = model.result, model.limits, model.result.imputation_model
    header = {
        "format": FORMAT,
        "version": model.format_version,
        "features": model.features,
        "imputes": bool(model.imputes),
        "dtype": result.dtype.name,
        "scaled": result.scale is not None,
        **encode_record(result, RESULT_KEYS),
        "plan": encode_record(result.plan, PLAN_KEYS),
        "accuracy": result.accuracy.method,
        "filler": imputation is not None,
        "limits": limits and encode_record(limits, LIMITS_KEYS),
    }
    if model.format_version == 2:
        header |= {
            "preprocess": model.preprocessor.to_state(),
            "encoding": model.encoder and model.encoder.to_state(),
            "normalize_scores": bool(model.normalize_scores),
        }
    arrays = {
        "components": result.components,
        "variances": result.variances,
        "resolved": result.resolved,
        "mean": result.mean,
        "column_means": result.column_means,
        "column_variances": result.column_variances,
        "scale": result.scale,
        "singular_value_error": result.accuracy.singular_value_error,
        "residual": result.accuracy.residual,
        "filler_axes": imputation and imputation.axes,
        "filler_shrink": imputation and imputation.shrink,
        "limits_t2": limits and limits.t2,
        "limits_q": limits and limits.q,
    }
    return header, {
        name: np.ascontiguousarray(array, _get_dtype(name))
        for name, array in arrays.items()
        if array is not None
    }


def write_model(model: ModelState, path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Write exactly `path`, atomically."""
    header, arrays = encode_model(model)
    members: dict[str, Any] = {"header": np.array(json.dumps(header).encode()), **arrays}
    with write_atomically(path, inputs) as temporary, temporary.open("wb") as file:
        np.savez(file, **members)


def read_model(path: PathLike) -> ModelState:
    """Read a model file without running code or allocating more than the file's size."""
    if not Path(path).is_file():
        raise InputError("there is no such model file.", _REMEDY, location=str(path))
    with Path(path).open("rb") as file:
        if file.read(2) != b"PK":
            raise InputError(f"{path} is not a longaxis model.", _REMEDY)
        try:
            with zipfile.ZipFile(file) as archive:
                reader = _ArchiveReader(archive, Path(path).stat().st_size)
                return decode_model(reader.read_header(), reader.read_array, str(path))
        except InputError:
            raise
        # zipfile, NumPy's header parser and json each raise many types of error on bad bytes.
        except Exception as error:
            cause = error if isinstance(error, _FormatError) else "it is truncated or corrupted"
            problem = f"{path} cannot be read as a longaxis model: {cause}."
            raise InputError(problem, "Copy or fit it again.") from None


class _FormatError(ValueError):
    """The content violates a rule of the format."""


def _check_format(condition: object, violation: str) -> None:
    if not condition:
        raise _FormatError(violation)


def _get_dtype(name: str) -> str:
    return {"resolved": "|b1", "header": "|S"}.get(name, "<f8")


class _ArchiveReader:
    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        self._archive, self._unread_bytes = archive, file_size

    def read_header(self) -> object:
        if "header.npy" not in self._archive.namelist():
            return None
        return json.loads(self.read_array("header", MAX_HEADER_BYTES).item())

    def read_array(self, name: str, max_bytes: float = math.inf) -> np.ndarray:
        _check_format(f"{name}.npy" in self._archive.namelist(), f'"{name}" is missing')
        entry = self._archive.getinfo(f"{name}.npy")
        _check_format(entry.compress_type == zipfile.ZIP_STORED, f'"{name}" is compressed')
        size = max(entry.file_size, entry.compress_size)
        _check_format(
            size <= min(self._unread_bytes, max_bytes), f'"{name}" declares too large a size'
        )
        self._unread_bytes -= size
        check_memory(2 * size, "Reading the model", "Use a machine with more memory.")
        with self._archive.open(entry) as member:
            _check_format(np.lib.format.read_magic(member) == (1, 0), f'"{name}" is not an array')
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
            has_expected_type = dtype.str.startswith(_get_dtype(name))
            _check_format(has_expected_type, f'"{name}" has the wrong type, {dtype.name}')
            data = member.read()
        is_complete = len(data) == math.prod(shape) * dtype.itemsize
        _check_format(is_complete, f'the size of "{name}" does not match its shape')
        return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


def _get_field(header: Header, key: str, kind: type) -> Any:
    value = header.get(key)
    is_valid = type(value) is kind or (kind is float and type(value) is int)
    is_valid = is_valid and (not isinstance(value, int | float) or 0 <= value < math.inf)
    _check_format(is_valid, f'"{key}" in the header is missing or invalid')
    return value


def _decode_record(header: Header, keys: KeyMap) -> dict[str, Any]:
    return {attribute: _get_field(header, key, kind) for key, (attribute, kind) in keys.items()}


@dataclass(frozen=True)
class _ArrayValidator:
    read_array: Callable[[str], np.ndarray]

    def read_shaped(self, name: str, *shape: int | None) -> np.ndarray:
        """Read an array of `shape`, in which None matches any length."""
        array = self.read_array(name)
        matches = all(a in (None, b) for a, b in zip(shape, array.shape, strict=False))
        _check_format(matches and array.ndim == len(shape), f'"{name}" has the wrong shape')
        return array

    def read_bounded(
        self, name: str, *shape: int | None, low: float | None = None, high: float | None = None
    ) -> np.ndarray:
        """As `read_shaped`, with values in [low, high]. By default, any finite value."""
        array = self.read_shaped(name, *shape)
        high = sys.float_info.max if high is None else high
        is_in_range = (array >= (-high if low is None else low)) & (array <= high)
        _check_format(is_in_range.all(), f'"{name}" has values out of range')
        return array


def decode_model(header: object, read_array: Callable[[str], np.ndarray], name: str) -> ModelState:
    """Invert `encode_model`, validating every value. `name` identifies the source in errors."""
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise InputError(f"{name} is not a longaxis model.", _REMEDY)
    if (version := header.get("version")) not in VERSIONS:
        raise InputError(
            f"{name} is in version {quote_text(version)} of the model format, and this longaxis "
            f"reads versions up to {VERSIONS[-1]}.",
            "Install a newer longaxis.",
        )
    arrays = _ArrayValidator(read_array)
    result = _decode_result(header, arrays)
    model = ModelState(
        result,
        header["features"],
        _get_field(header, "imputes", bool),
        None if header["limits"] is None else _decode_limits(header["limits"], arrays, result),
        **(_decode_steps(header, len(result.mean)) if version == 2 else {}),
    )
    if (features := model.features) is not None:
        is_valid = isinstance(features, list) and all(isinstance(item, str) for item in features)
        is_valid = is_valid and len(features) == model.n_features
        _check_format(is_valid, f'"features" must list {model.n_features} column names')
    return model


def _decode_result(header: Header, arrays: _ArrayValidator) -> PCAResult:
    read, imputation = arrays.read_bounded, None
    components = read("components", None, None, high=MAX_COMPONENT_ENTRY)
    k, d = components.shape
    _check_format(
        k <= d > 0, f"n_components={k} must not exceed n_features={d}, which must be positive"
    )
    _check_format(header["dtype"] in ("float32", "float64"), '"dtype" must be float32 or float64')
    if _get_field(header, "filler", bool):
        axes = read("filler_axes", None, d, high=1.001)
        imputation = ImputationModel(axes, read("filler_shrink", len(axes), low=0, high=1))
    result = PCAResult(
        components=components,
        variances=read("variances", k, low=0),
        resolved=arrays.read_shaped("resolved", k),
        mean=read("mean", d),
        scale=read("scale", d, low=math.ulp(0)) if _get_field(header, "scaled", bool) else None,
        column_means=read("column_means", d),
        # The variance of a column that is standardized may overflow.
        column_variances=read("column_variances", d, low=0, high=math.inf),
        dtype=np.dtype(header["dtype"]),
        plan=Plan(**_decode_record(_get_field(header, "plan", dict), PLAN_KEYS)),
        accuracy=Accuracy(
            arrays.read_shaped("singular_value_error", k),
            arrays.read_shaped("residual", k),
            _get_field(header, "accuracy", str),
        ),
        imputation_model=imputation,
        **_decode_record(header, RESULT_KEYS),
    )
    _check_format(
        result.weight > result.ddof, f"weight={result.weight} must exceed ddof={result.ddof}"
    )
    _check_format(result.n_samples, "n_samples must be positive")
    _check_format(result.variances[result.resolved].all(), "a resolved component has variance 0")
    return result


def _decode_limits(header: Header, arrays: _ArrayValidator, result: PCAResult) -> ControlLimits:
    t2 = arrays.read_bounded("limits_t2", None, low=0)
    q = arrays.read_bounded("limits_q", len(t2), low=0)
    limits = ControlLimits(t2, q, **_decode_record(header, LIMITS_KEYS))
    matches = (limits.rank, limits.n_samples) == (result.resolved.sum(), result.n_samples)
    _check_format(
        matches, "the rank and n_samples of its limits differ from those of its components"
    )
    return limits


def _decode_steps(header: Header, column_count: int) -> dict[str, Any]:
    encoding, steps = header["encoding"], header["preprocess"]
    try:
        encoder = None if encoding is None else MixedEncoder.from_state(encoding)
        preprocessor = Preprocessor.from_state(
            steps, encoder.n_numeric if encoder else column_count
        )
    except ValueError as error:
        raise _FormatError(str(error)) from None
    matches = not encoder or len(encoder.mean) == column_count
    _check_format(matches, f'"encoding" must produce {column_count} columns')
    normalize_scores = _get_field(header, "normalize_scores", bool)
    return {"preprocessor": preprocessor, "encoder": encoder, "normalize_scores": normalize_scores}
