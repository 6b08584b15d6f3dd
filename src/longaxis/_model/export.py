"""Export a model for ONNX runtimes, faiss and safetensors."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from longaxis._core.preprocessing import Pareto, Step
from longaxis._core.projection import Projection
from longaxis._io import onnx
from longaxis._io.atomic import PathLike, write_atomically
from longaxis._io.model_file import ModelState
from longaxis._model.scoring import require_components
from longaxis.exceptions import InputError, Option, OptionError, import_extra

FORMATS = (".onnx", ".faiss", ".safetensors")
AFFINE_STEP_NAMES = ("pareto", "savgol")


def export_model(
    model: ModelState, path: PathLike, dtype: DTypeLike | None, inputs: Iterable[PathLike] = ()
) -> str:
    """Write `model` in the format of the suffix of `path`, and return a description of the file."""
    with write_atomically(path, inputs) as temporary:
        if (suffix := Path(path).suffix.lower()) not in FORMATS:
            remedy = "Use a name such as model.onnx, model.faiss or model.safetensors."
            raise InputError("unsupported export format.", remedy, location=str(path), value=suffix)
        require_components(model)
        if model.encoder:
            problem = f"{suffix} cannot express the encoding of categorical columns."
            raise InputError(problem, "Apply the model with longaxis transform.")
        dtypes = ("float32",) if suffix == ".faiss" else ("float32", "float64")
        if dtype is None:
            dtype = "float32" if suffix == ".faiss" else model.result.dtype
        if not (name := next((name for name in dtypes if _is_dtype(dtype, name)), None)):
            raise OptionError(
                (Option("dtype", dtype), f" is not supported by {suffix}."),
                f"Use {' or '.join(dtypes)}.",
            )
        serializers = _serialize_onnx, _serialize_faiss, _serialize_safetensors
        content, description = serializers[FORMATS.index(suffix)](model, np.dtype(name))
        temporary.write_bytes(content)
    return description


def _is_dtype(dtype: DTypeLike, name: str) -> bool:
    try:
        return np.dtype(dtype).name == name
    except TypeError:
        return False


def _require_steps(steps: Sequence[Step], supported_names: Sequence[str], suffix: str) -> None:
    for step in steps:
        if step.name not in supported_names:
            alternative = "Export to .onnx" if step.name in onnx.STEP_NAMES else "Refit without it"
            raise InputError(
                (f"{suffix} cannot express ", step.option, f" (step {step.spec} of the model)."),
                f"{alternative}, or apply the model with longaxis transform.",
            )


def _fold_steps(
    model: ModelState, dtype: np.dtype, suffix: str
) -> tuple[bool, np.ndarray, np.ndarray]:
    """Return whether rows are normalized first, and the weight (k, d) and bias that follow."""
    normalizes_rows = model.preprocessor.specs[:1] == ("l2",)
    steps = model.preprocessor.steps[normalizes_rows:]
    _require_steps(steps, AFFINE_STEP_NAMES, suffix)
    matrix = Projection.from_result(model.result._replace(dtype=np.dtype(float))).compute_matrix()
    bias = -model.result.mean @ matrix
    for step in reversed(steps):
        if isinstance(step, Pareto):
            matrix = (matrix.T / step.scale).T
            bias -= np.dot(step.mean, matrix)
        else:
            matrix = step.transform(np.eye(model.n_features)) @ matrix
    return normalizes_rows, onnx.cast_finite(matrix.T, dtype), onnx.cast_finite(bias, dtype)


def _serialize_onnx(model: ModelState, dtype: np.dtype) -> tuple[bytes, str]:
    _require_steps(model.preprocessor.steps, onnx.STEP_NAMES, ".onnx")
    return onnx.serialize_onnx(model, dtype), (
        f'{dtype} "X" of shape (n, {model.n_features}) to "scores" of shape '
        f"(n, {model.n_components})"
    )


def _serialize_faiss(model: ModelState, dtype: np.dtype) -> tuple[bytes, str]:
    normalizes_rows, weight, bias = _fold_steps(model, dtype, ".faiss")
    faiss, (k, d) = import_extra("faiss", "faiss"), weight.shape
    linear = faiss.LinearTransform(d, k, True)
    faiss.copy_array_to_vector(weight.ravel(), linear.A)
    faiss.copy_array_to_vector(bias, linear.b)
    linear.is_trained = True
    if not (normalizes_rows or model.normalize_scores):
        writer = faiss.VectorIOWriter()
        faiss.write_VectorTransform(linear, writer)
        description = f"a transform from {d} to {k} dimensions, for faiss.read_VectorTransform"
        return faiss.vector_to_array(writer.data).tobytes(), description
    # faiss stores a chain of transforms only as part of an index.
    chain = [faiss.NormalizationTransform(d)] * normalizes_rows + [linear]
    chain += [faiss.NormalizationTransform(k)] * model.normalize_scores
    index = faiss.IndexPreTransform(
        (faiss.IndexFlatIP if model.normalize_scores else faiss.IndexFlatL2)(k)
    )
    for transform in reversed(chain):
        index.prepend_transform(transform)
    description = f"an empty index that maps {d} to {k} dimensions, for faiss.read_index"
    return faiss.serialize_index(index).tobytes(), description


def _serialize_safetensors(model: ModelState, dtype: np.dtype) -> tuple[bytes, str]:
    normalizes_rows, weight, bias = _fold_steps(model, dtype, ".safetensors")
    entries = {
        "features": model.features,
        "normalize_rows": normalizes_rows,
        "normalize_scores": bool(model.normalize_scores),
    }
    metadata = {key: json.dumps(value) for key, value in entries.items()}
    safetensors = import_extra("safetensors.numpy", "safetensors")
    formula = f"{'normalize(X)' if normalizes_rows else 'X'} @ weight.T + bias"
    formula = f"normalize({formula})" if model.normalize_scores else formula
    description = f'{dtype} "weight" of shape {weight.shape} and "bias"; scores = {formula}'
    return safetensors.save({"weight": weight, "bias": bias}, metadata), description
