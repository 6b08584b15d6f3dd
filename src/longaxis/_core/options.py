"""The options of a fit, and their validation."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Literal, NamedTuple, TypeGuard, get_args

import numpy as np

from longaxis._data.scaling import ScalingOptions
from longaxis._solvers.protocols import RandomState, SolverSettings
from longaxis.exceptions import InputError, Option, OptionError

type ComponentCount = int | float | Literal["mle"] | None
SolverName = Literal["auto", "full", "covariance_eigh", "gram", "krylov", "arpack", "randomized"]
NormalizerName = Literal["auto", "QR", "LU", "none"]
MissingPolicy = Literal["raise", "impute"]
# A predicate, and a description of the values that it accepts.
type Constraint = tuple[Callable[[object], bool], str]


class FitOptions(NamedTuple):
    """The parameters of `longaxis.PCA`, which documents them."""

    n_components: ComponentCount = None
    whiten: bool = False
    svd_solver: SolverName = "auto"
    tol: float = 0.0
    iterated_power: int | Literal["auto"] = "auto"
    n_oversamples: int = 10
    power_iteration_normalizer: NormalizerName = "auto"
    random_state: RandomState = None
    center: bool = True
    scale: bool = False
    ddof: float = 1
    missing: MissingPolicy = "raise"
    device: object = None

    @property
    def scaling(self) -> ScalingOptions:
        return ScalingOptions(self.center, self.scale, self.ddof)

    @property
    def solver_settings(self) -> SolverSettings:
        normalizer = self.power_iteration_normalizer
        return SolverSettings(
            self.iterated_power, self.n_oversamples, normalizer, self.random_state
        )

    def validate(self) -> "FitOptions":
        """Return the options with Python numbers, or raise `OptionError` for an invalid one."""
        for name, value, default in zip(self._fields, self, _DEFAULTS, strict=True):
            if value is default or name not in _CONSTRAINTS:
                continue
            is_valid, description = _CONSTRAINTS[name]
            if not is_valid(value):
                problem = Option(name), f" must be {description}. Got {value!r}."
                raise OptionError(problem, value=value)
            if isinstance(value, Real) and type(value) not in (int, float, bool):
                # A NumPy scalar would impose its own precision and range on the arithmetic.
                number = int(value) if is_integer(value) else float(value)
                return self._replace(**{name: number}).validate()  # type: ignore[arg-type]
        return self

    def resolve_for_shape(self, n_samples: int, n_features: int) -> "FitOptions":
        """Check that the requested components exist and that the solver can compute them."""
        requested, solver, limit = self.n_components, self.svd_solver, min(n_samples, n_features)
        shape = f"n_samples={n_samples} and n_features={n_features}"
        if is_integer(requested) and requested > limit:
            raise InputError(
                (Option("n_components", requested), f" is too many for data with {shape}."),
                f"Request at most {limit}.",
            )
        if solver in ("arpack", "randomized"):
            max_count = limit - (solver == "arpack")
            requested = max_count if requested is None else requested
            if not (is_integer(requested, 1) and requested <= max_count):
                raise InputError(
                    (
                        Option("svd_solver", solver),
                        f" computes from 1 to {max_count} components of data with {shape}, "
                        f"not {requested!r}.",
                    ),
                    ("Use ", Option("svd_solver", "auto"), "."),
                )
            return self._replace(n_components=requested)
        if requested == "mle" and n_samples < n_features:
            raise InputError(
                (Option("n_components", "mle"), f" requires n_samples >= n_features, got {shape}."),
                "Give a number of components or a fraction of the variance.",
            )
        return self


def is_integer(value: object, minimum: int = 0) -> TypeGuard[int]:
    return (type(value) is int or isinstance(value, Integral)) and int(value) >= minimum


def _is_nonnegative(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _make_choice_constraint(literal: object) -> Constraint:
    choices = get_args(literal)
    return lambda v: isinstance(v, str) and v in choices, f"one of {', '.join(map(repr, choices))}"


_DEFAULTS = FitOptions()
_BOOLEAN: Constraint = lambda v: isinstance(v, bool | np.bool_), "True or False"
_NONNEGATIVE: Constraint = _is_nonnegative, "a number, 0 or more"
_CONSTRAINTS: dict[str, Constraint] = {
    "n_components": (
        lambda v: (
            v == "mle"
            if isinstance(v, str)
            else is_integer(v) or (_is_nonnegative(v) and 0 < v < 1)
        ),
        'None, an integer, a fraction of the variance between 0 and 1, or "mle"',
    ),
    "whiten": _BOOLEAN,
    "center": _BOOLEAN,
    "scale": _BOOLEAN,
    "svd_solver": _make_choice_constraint(SolverName),
    "tol": _NONNEGATIVE,
    "ddof": _NONNEGATIVE,
    "iterated_power": (lambda v: is_integer(v) or v == "auto", '"auto" or an integer'),
    "n_oversamples": (lambda v: is_integer(v, 1), "an integer, 1 or more"),
    "power_iteration_normalizer": _make_choice_constraint(NormalizerName),
    "random_state": (
        lambda v: is_integer(v) or isinstance(v, np.random.RandomState | np.random.Generator),
        "None, an integer, or a NumPy RandomState or Generator",
    ),
    "missing": _make_choice_constraint(MissingPolicy),
}
