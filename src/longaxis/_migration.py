"""Loading the pickles of longaxis 0.1, which name its internal modules and classes.

`longaxis.__init__` serves those module names from here. Each internal class unpickles as a record
whose fields have the keys of state version 1.
"""

import importlib
from collections import namedtuple
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

type State = dict[str, Any]


def _create_record_type(keys: str) -> type:
    return namedtuple("Record", keys)


# For each module, its classes: a record type, or the name of a public class.
CLASSES: dict[str, dict[str, type | str]] = {
    "estimator": {"PCA": "PCA", "IncrementalPCA": "IncrementalPCA"},
    "solution": {
        "Accuracy": "Accuracy",
        "Filler": _create_record_type("axes shrinkage"),
        "Solution": _create_record_type(
            "components variances resolved mean scale column_means column_variances total_variance "
            "discarded_variance n_samples weight ddof whiten dtype plan accuracy imputation"
        ),
    },
    "solvers.plan": {"Plan": "Plan"},
    "options": {
        "Options": _create_record_type(
            "n_components whiten svd_solver tol iterated_power n_oversamples "
            "power_iteration_normalizer random_state center scale ddof missing device"
        )
    },
    "stream": {"Stream": SimpleNamespace, "Waiting": SimpleNamespace},
    "data.summary": {"Summary": _create_record_type("moments scatter factor")},
    "data.moments": {
        "Moments": _create_record_type("n_rows weight shift correction squares cancellation steps")
    },
    "data.device": {"Device": SimpleNamespace},
    "study.columns": {"Columns": "ColumnScaler"},
    "files.options": {"ReadOptions": SimpleNamespace},
}
RENAMED_ATTRIBUTES = {
    "_solution": "_result",
    "_stream": "_incremental_state",
    "_stream_options": "_incremental_options",
    "_device": "_output_device",
    "_other_labels": "_non_string_labels",
}


class _ModuleLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        package = importlib.import_module("longaxis")
        for name, target in CLASSES.get(module.__name__.removeprefix("longaxis."), {}).items():
            setattr(module, name, getattr(package, target) if isinstance(target, str) else target)


def find_module_spec(name: str) -> ModuleSpec | None:
    """Return a spec for a module or package of longaxis 0.1 that its pickles name."""
    prefix = name.removeprefix("longaxis.") + "."
    if not any(f"{module}.".startswith(prefix) for module in CLASSES):
        return None
    return ModuleSpec(name, _ModuleLoader(), is_package=True)  # type: ignore[arg-type]


def _convert_record(value: Any) -> Any:
    if not hasattr(value, "_asdict"):
        return value
    return {key: _convert_record(field) for key, field in value._asdict().items()}


def migrate_estimator_state(old_state: State) -> State:
    """Convert the attributes of a pickled estimator to state version 1."""
    state = {RENAMED_ATTRIBUTES.get(name, name): value for name, value in old_state.items()}
    for name in state.keys() & {"plan_", "accuracy_", "_result", "_incremental_options"}:
        state[name] = _convert_record(state[name])
    if "reading" in state:
        state["read_options"] = vars(state.pop("reading"))
    if (device := state.get("_output_device")) is not None:
        state["_output_device"] = device.sample
    if (stream := state.get("_incremental_state")) is not None:
        state["_incremental_state"] = {
            "n_rows": stream.n_rows,
            "dtype": stream.dtype,
            "buffered_rows": stream.waiting.values,
            "buffered_weights": stream.waiting.weights,
            **(_convert_record(stream.summary) or {"moments": None}),
        }
    return state
