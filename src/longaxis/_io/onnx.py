"""ONNX graphs of a model's `transform`. Values of onnx and skl2onnx are untyped."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from longaxis import __version__
from longaxis._core.preprocessing import Pareto, Step
from longaxis._core.projection import Projection
from longaxis._io.model_file import ModelState
from longaxis._text import format_names
from longaxis.exceptions import InputError, Option, import_extra

# Runtimes reject versions newer than their own, and these are older than any runtime in use.
OPSET, IR_VERSION = 13, 7
MAX_PROTOBUF_BYTES = 2**31 - 2**26
STEP_NAMES = ("log", "snv", "l2", "pareto", "savgol")


class _GraphBuilder:
    """Collects nodes and constants. `make_name` returns a new, unique tensor name."""

    def __init__(self, dtype: np.dtype, make_name: Callable[[str], str]) -> None:
        self.dtype, self._make_name = dtype, make_name
        self.nodes: list[tuple[str, list[str], str, dict[str, Any]]] = []
        self.constants: dict[str, np.ndarray] = {}

    def add_node(
        self,
        operator: str,
        *operands: str | np.ndarray | float,
        output: str = "",
        **attributes: Any,
    ) -> str:
        inputs = [x if isinstance(x, str) else self._add_constant(x) for x in operands]
        output = output or self._make_name(operator.lower())
        self.nodes.append((operator, inputs, output, attributes))
        return output

    def _add_constant(self, value: np.ndarray | float) -> str:
        name = self._make_name("constant")
        self.constants[name] = cast_finite(value, self.dtype)
        if (size := sum(array.nbytes for array in self.constants.values())) > MAX_PROTOBUF_BYTES:
            problem = f"The model takes {size / 1e9:.1f} GB, and ONNX holds 2 GB."
            raise InputError(problem, "Fit fewer components.")
        return name

    def add_projection(self, rows: str, projection: Projection, output: str = "") -> str:
        """Center before the product, so that a large mean cannot cause cancellation."""
        matrix, origin = projection.compute_matrix(), cast_finite(projection.mean, self.dtype)
        product = self.add_node("MatMul", self.add_node("Sub", rows, origin), matrix)
        # The part of the mean that `dtype` cannot represent is subtracted afterwards.
        return self.add_node("Sub", product, (projection.mean - origin) @ matrix, output=output)

    def add_normalization(self, rows: str, output: str = "") -> str:
        norms = self.add_node("Sqrt", self.add_node("ReduceSumSquare", rows, axes=[1]))
        divisors = self.add_node("Max", norms, float(np.finfo(self.dtype).tiny))
        return self.add_node("Div", rows, divisors, output=output)

    def add_step(self, rows: str, step: Step, column_count: int) -> str:
        if isinstance(step, Pareto):
            return self.add_node("Div", self.add_node("Sub", rows, step.mean), step.scale)
        if step.name == "savgol":
            return self.add_node("MatMul", rows, step.transform(np.eye(column_count)))
        if step.name == "snv":
            centered = self.add_node("Sub", rows, self.add_node("ReduceMean", rows, axes=[1]))
            return self.add_node("Mul", self.add_normalization(centered), (column_count - 1) ** 0.5)
        return self.add_normalization(rows) if step.name == "l2" else self.add_node("Log", rows)


def cast_finite(values: np.ndarray | float, dtype: np.dtype) -> np.ndarray:
    """Convert exported parameters to `dtype`, unless they overflow it."""
    with np.errstate(over="ignore"):
        array = np.array(values, dtype, order="C")
    if not np.isfinite(array).all():
        remedy = "Export to ONNX or safetensors with ", Option("dtype", "float64"), "."
        raise InputError(f"The model has values too large for {dtype}.", remedy)
    return array


def serialize_onnx(model: ModelState, dtype: np.dtype) -> bytes:
    """Return a graph from "X" of shape (n, n_features) to "scores" of shape (n, n_components)."""
    onnx = import_extra("onnx", "onnx")
    helper, element_type = onnx.helper, onnx.helper.np_dtype_to_tensor_dtype(dtype)
    builder = _GraphBuilder(dtype, lambda stem: f"{stem}_{len(builder.nodes)}")
    rows = "X"
    for step in model.preprocessor.steps:
        rows = builder.add_step(rows, step, model.n_features)
    projection = Projection.from_result(model.result._replace(dtype=np.dtype(float)))
    if model.normalize_scores:
        builder.add_normalization(builder.add_projection(rows, projection), "scores")
    else:
        builder.add_projection(rows, projection, "scores")
    graph = helper.make_graph(
        [helper.make_node(op, inputs, [out], **rest) for op, inputs, out, rest in builder.nodes],
        "pca",
        [helper.make_tensor_value_info("X", element_type, ["n", model.n_features])],
        [helper.make_tensor_value_info("scores", element_type, ["n", model.n_components])],
        [onnx.numpy_helper.from_array(array, name) for name, array in builder.constants.items()],
    )
    proto = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="longaxis",
        producer_version=__version__,
    )
    helper.set_model_props(proto, {"features": json.dumps(model.features)})
    return bytes(proto.SerializeToString())


def set_output_type(n_components: int, operator: Any) -> None:
    """The shape calculator for skl2onnx, whose default is the type of the first input column."""
    from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType

    is_double = any(isinstance(variable.type, DoubleTensorType) for variable in operator.inputs)
    shape = [operator.inputs[0].get_first_dimension(), n_components]
    operator.outputs[0].type = (DoubleTensorType if is_double else FloatTensorType)(shape)


def add_to_pipeline(projection: Projection, scope: Any, operator: Any, container: Any) -> None:
    """The converter for skl2onnx, which passes a DataFrame as one input per column."""
    from onnx.helper import tensor_dtype_to_np_dtype

    element_type = operator.outputs[0].type.to_onnx_type().tensor_type.elem_type
    builder = _GraphBuilder(tensor_dtype_to_np_dtype(element_type), scope.get_unique_variable_name)
    inputs = _order_inputs(operator, len(projection.mean))
    parts = [builder.add_node("Cast", variable.full_name, to=element_type) for variable in inputs]
    rows = builder.add_node("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
    builder.add_projection(rows, projection, operator.outputs[0].full_name)
    for name, array in builder.constants.items():
        container.add_initializer(name, element_type, array.shape, array.ravel())
    for node_type, node_inputs, output, attributes in builder.nodes:
        container.add_node(node_type, node_inputs, output, **attributes)


def _order_inputs(operator: Any, n_features: int) -> list[Any]:
    """Return the inputs of `operator` in the column order of the fit."""
    inputs = list(operator.inputs)
    inputs_by_name = {variable.raw_name: variable for variable in inputs}
    features = list(getattr(operator.raw_operator, "feature_names_in_", ()))
    if len(inputs) > 1 and not inputs_by_name.keys().isdisjoint(features):
        if absent := [name for name in features if name not in inputs_by_name]:
            problem = f"The ONNX inputs have no column {format_names(absent)}."
            raise InputError(problem, "Pass a sample with the columns of the fit.")
        return [inputs_by_name[name] for name in features]
    widths = [(variable.type.shape or [None])[-1] for variable in inputs]
    if all(isinstance(width, int) for width in widths) and sum(widths) != n_features:
        problem = f"The ONNX inputs have {sum(widths)} columns, but n_features={n_features}."
        raise InputError(problem, "Pass a sample with the columns of the fit.")
    return inputs
