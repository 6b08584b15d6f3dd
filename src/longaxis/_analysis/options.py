"""The options of an analysis and their validation."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal, Self, get_args

from longaxis._core.options import FitOptions, is_integer
from longaxis._core.preprocessing import Preprocessor, parse_steps
from longaxis._io.options import to_name_list
from longaxis._report.messages import Language, validate_language
from longaxis.exceptions import Option, OptionError

RotationMethod = Literal["varimax", "promax"]
MissingPolicy = Literal["impute", "drop"]
InputKind = Literal["observations", "correlation", "covariance"]

# The options that need rows, which a correlation or covariance matrix does not have.
_ROW_OPTIONS = ("group", "supplementary", "categorical", "preprocess", "mixed", "robust")


@dataclass(frozen=True)
class AnalysisOptions:
    """The parameters of `longaxis.analyze`, which documents them."""

    k: int | float | str | None = None
    scale: bool | None = None
    id: str | None = None
    group: str | None = None
    supplementary: Sequence[str] = ()
    categorical: Sequence[str] = ()
    rotate: RotationMethod | None = None
    alpha: float = 0.01
    ddof: float = 1
    missing: MissingPolicy = "impute"
    preprocess: Sequence[str] = ()
    mixed: bool = False
    robust: bool = False
    composite: bool = False
    negative: Sequence[str] = ()
    input: InputKind | None = None
    n_samples: int | None = None
    title: str | None = None
    lang: Language = "en"

    @property
    def is_matrix_input(self) -> bool:
        return self.input in ("correlation", "covariance")

    @property
    def fit_options(self) -> FitOptions:
        # The FAMD encoding has already scaled the columns.
        return FitOptions(scale=bool(self.scale) and not self.mixed, ddof=self.ddof)

    def validate(self) -> Self:
        """Return the options in canonical form, with `scale` resolved, or raise `OptionError`."""
        preprocessor = Preprocessor(parse_steps(self.preprocess))
        scales_by_default = not preprocessor.sets_scale and self.input != "covariance"
        scale = scales_by_default if self.scale is None else self.scale
        FitOptions(scale=scale, ddof=self.ddof).validate()
        options = replace(
            self,
            k=_parse_component_count(self.k),
            scale=bool(scale),
            id=None if self.id is None else str(self.id),
            group=None if self.group is None else str(self.group),
            supplementary=to_name_list(self.supplementary),
            categorical=to_name_list(self.categorical),
            negative=to_name_list(self.negative),
            preprocess=preprocessor.specs,
            lang=validate_language(self.lang),
        )
        options._check_values()
        options._check_combinations()
        return options

    def _check_values(self) -> None:
        if not (isinstance(self.alpha, Real) and 0 < self.alpha < 1):
            raise OptionError(
                t"{Option('alpha', self.alpha)} is not a probability.",
                "Pass a number between 0 and 1, such as 0.01.",
            )
        if self.n_samples is not None and not is_integer(self.n_samples, 3):
            raise OptionError(
                t"{Option('n_samples', self.n_samples)} is not a sample size.",
                "Pass an integer, 3 or more.",
            )
        for name, choices in (("rotate", RotationMethod), ("missing", MissingPolicy)):
            if (value := getattr(self, name)) not in (None, *get_args(choices)):
                raise OptionError(
                    t"{Option(name, value)} is not supported.",
                    f"Use {' or '.join(get_args(choices))}.",
                )

    def _check_combinations(self) -> None:
        composite, mixed = Option("composite", True), Option("mixed", True)
        unscaled = Option("scale", False)
        conflicts = [
            (self.composite and not self.scale, composite, unscaled),
            (self.mixed and not self.scale, mixed, unscaled),
            (self.mixed and self.composite, mixed, composite),
            (self.mixed and self.robust, mixed, Option("robust", True)),
        ]
        if self.is_matrix_input:
            matrix = Option("input", self.input)
            conflicts += [(bool(getattr(self, n)), Option(n), matrix) for n in _ROW_OPTIONS]
        for is_conflict, first, second in conflicts:
            if is_conflict and second is unscaled:
                raise OptionError(
                    t"{first} requires standardized columns.", t"Pass {Option('scale', True)}."
                )
            if is_conflict:
                raise OptionError(t"{first} cannot be combined with {second}.", "Omit one of them.")
        if self.negative and not self.composite:
            raise OptionError(
                t"{Option('negative')} applies only to the composite score.", t"Add {composite}."
            )
        if self.n_samples is not None and not self.is_matrix_input:
            raise OptionError(
                t"{Option('n_samples')} applies only to a correlation or covariance matrix.",
                t"Omit it, or add {Option('input', 'correlation')}.",
            )


def _parse_component_count(k: object) -> int | float | str | None:
    """Convert `k` to None, an int, a fraction or "kaiser"."""
    value = k
    if isinstance(k, str):
        if k.lower() == "kaiser":
            return "kaiser"
        with suppress(ValueError):
            divisor = 100 if k.endswith("%") else 1
            value = int(k) if k.isdecimal() else float(k.removesuffix("%")) / divisor
    if value is None:
        return None
    if isinstance(value, Real) and (is_integer(value) or 0 < float(value) < 1):
        return round(float(value)) if is_integer(value) else float(value)
    raise OptionError(
        t"{Option('k', k)} is not a number of components.",
        "Pass an integer, a fraction of the variance below 1 such as 0.85 or 85%, or kaiser.",
    )
