"""The pickled state of an estimator: versioned, and made only of arrays, dicts and scalars."""

from collections.abc import Callable
from typing import Any

from longaxis._backends.arrays import to_host
from longaxis._backends.config import get_config
from longaxis._backends.devices import Device
from longaxis._backends.registry import select_backend
from longaxis._core.incremental import IncrementalState, RowBuffer
from longaxis._core.options import FitOptions
from longaxis._core.result import Accuracy, ImputationModel, PCAResult
from longaxis._data.moments import Moments
from longaxis._data.statistics import SufficientStatistics
from longaxis._migration import migrate_estimator_state
from longaxis._solvers.selection import Plan
from longaxis.exceptions import InputError

type State = dict[str, Any]

STATE_VERSION = 1
VERSION_KEY = "_longaxis_state_version"
# The stored keys of each record, in the order of its fields. Renaming a field leaves them as they
# are. Any other change needs a new version and a migration.
RECORD_KEYS: dict[type, str] = {
    Plan: "route reason passes",
    Accuracy: "singular_value_error residual method",
    ImputationModel: "axes shrinkage",
    Moments: "n_rows weight shift correction squares cancellation",
    PCAResult: "components variances resolved mean scale column_means column_variances "
    "total_variance discarded_variance n_samples weight ddof whiten dtype plan accuracy imputation",
    FitOptions: "n_components whiten svd_solver tol iterated_power n_oversamples "
    "power_iteration_normalizer random_state center scale ddof missing device",
}
NESTED_RECORDS = {"plan": Plan, "accuracy": Accuracy, "imputation": ImputationModel}


def _encode_record(record: tuple[Any, ...]) -> State:
    items = zip(RECORD_KEYS[type(record)].split(), record, strict=False)
    return {key: _encode_record(v) if type(v) in RECORD_KEYS else v for key, v in items}


def _decode_record[T](record_type: Callable[..., T], state: State) -> T:
    def decode_field(key: str) -> object:
        is_record = key in NESTED_RECORDS and state[key] is not None
        return _decode_record(NESTED_RECORDS[key], state[key]) if is_record else state[key]

    return record_type(*map(decode_field, RECORD_KEYS[record_type].split()))  # type: ignore[index]


def _encode_incremental_state(state: IncrementalState) -> State:
    rows, statistics = slice(state.buffer.row_count), state.statistics
    return {
        "n_rows": state.n_rows,
        "dtype": state.dtype,
        "buffered_rows": state.buffer.values[rows],
        "buffered_weights": state.buffer.weights[rows],
        "moments": statistics and _encode_record(statistics.moments),
        "scatter": statistics
        and (None if statistics.scatter is None else to_host(statistics.scatter)),
        "factor": statistics and to_host(statistics.factor),
    }


def _decode_incremental_state(stored: State) -> IncrementalState:
    state = IncrementalState(stored["buffered_rows"].shape[1])
    state.n_rows, state.dtype = stored["n_rows"], stored["dtype"]
    state.buffer = RowBuffer(stored["buffered_rows"], stored["buffered_weights"])
    if stored["moments"] is not None:
        backend, moments = (
            select_backend(None, False, get_config()),
            _decode_record(Moments, stored["moments"]),
        )
        state.statistics = SufficientStatistics(
            backend, moments, stored["scatter"], stored["factor"]
        )
    return state


# For each attribute that holds one of the package's classes, how to encode and decode it.
CODECS: dict[str, tuple[Callable[[Any], object], Callable[[Any], object]]] = {
    "plan_": (_encode_record, lambda state: _decode_record(Plan, state)),
    "accuracy_": (_encode_record, lambda state: _decode_record(Accuracy, state)),
    "_result": (_encode_record, lambda state: _decode_record(PCAResult, state)),
    "_incremental_options": (_encode_record, lambda state: _decode_record(FitOptions, state)),
    "_incremental_state": (_encode_incremental_state, _decode_incremental_state),
    "_output_device": (lambda device: device.template, Device),
}


def _apply_codecs(attributes: State, direction: int) -> State:
    return {
        name: CODECS[name][direction](value) if name in CODECS and value is not None else value
        for name, value in attributes.items()
        if name != VERSION_KEY
    }


def encode_state(attributes: State) -> State:
    return _apply_codecs(attributes, 0) | {VERSION_KEY: STATE_VERSION}


def decode_state(state: State) -> State:
    if VERSION_KEY not in state:
        state = migrate_estimator_state(state)
    elif state[VERSION_KEY] > STATE_VERSION:
        raise InputError(
            f"The pickle has state version {state[VERSION_KEY]}, and this longaxis reads up to "
            f"version {STATE_VERSION}.",
            "Upgrade longaxis.",
        )
    return _apply_codecs(state, 1)
