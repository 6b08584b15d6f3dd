"""Validation for the estimators whose parameters differ from those of `PCA`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real

import numpy as np

from longaxis._core.options import Constraint, is_integer
from longaxis.exceptions import MissingValueError, Option, OptionError


def _is_finite(value: object, minimum: float = -math.inf) -> bool:
    return isinstance(value, Real) and math.isfinite(value) and float(value) >= minimum


BOOLEAN: Constraint = lambda v: isinstance(v, bool | np.bool_), "True or False"
FINITE_NUMBER: Constraint = _is_finite, "a finite number"
NONNEGATIVE_NUMBER: Constraint = lambda v: _is_finite(v, 0), "a number, 0 or more"
POSITIVE_INTEGER: Constraint = lambda v: is_integer(v, 1), "an integer, 1 or more"


def allow_none(constraint: Constraint) -> Constraint:
    return lambda v: v is None or constraint[0](v), f"None or {constraint[1]}"


def allow_choices(*choices: str, or_callable: bool = False) -> Constraint:
    def is_valid(value: object) -> bool:
        return value in choices if isinstance(value, str) else or_callable and callable(value)

    return is_valid, f"one of {', '.join(map(repr, choices))}" + or_callable * ", or a callable"


def validate_parameters(estimator: object, constraints: Mapping[str, Constraint]) -> None:
    """Raise `OptionError` for the first parameter that violates its constraint."""
    for name, (is_valid, description) in constraints.items():
        if not is_valid(value := getattr(estimator, name)):
            problem = Option(name), f" must be {description}. Got {value!r}."
            raise OptionError(problem, value=value)


@contextmanager
def replace_imputation_remedy() -> Iterator[None]:
    """Keep errors from recommending the parameter `missing`, which only `PCA` has."""
    try:
        yield
    except MissingValueError as error:
        remedy = "Impute it first, or drop the row."
        raise MissingValueError(
            error.problem, remedy, location=error.location, value=error.value
        ) from None
