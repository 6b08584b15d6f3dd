"""The first pass: each column's mean and scale, computed where no square can overflow."""

from functools import partial
from typing import NamedTuple

import numpy as np

from longaxis._backends.arrays import EPS, FLOAT32, FLOAT64, Matrix
from longaxis._data.moments import SAFE_VARIANCE_RANGE, Moments, compute_moments
from longaxis._data.sources import RowSource
from longaxis.exceptions import InputError, Option

# A column whose standard deviation is at most this fraction of its mean holds only rounding noise.
# The float32 threshold is stricter, since real data such as coordinates comes within 16 eps.
NOISE_LEVELS = {FLOAT64: 16 * EPS[FLOAT64], FLOAT32: EPS[FLOAT32]}


class ScalingOptions(NamedTuple):
    center: bool
    scale: bool
    ddof: float


class Scaling(NamedTuple):
    """How the rows X become the matrix Z = √W (X - mean) / scale that is decomposed."""

    moments: Moments
    center: bool
    divisor: float
    scale: np.ndarray | None
    prescale_factors: np.ndarray | None = None
    """Powers of two by which X has been multiplied, if its own magnitudes were unsafe."""

    @classmethod
    def from_moments(
        cls, moments: Moments, options: ScalingOptions, storage_dtype: np.dtype
    ) -> "Scaling":
        divisor = moments.weight - options.ddof
        # Weights that are fractions sum to 1 only up to rounding.
        if divisor <= 1e-6 * options.ddof:
            raise _make_weight_error(moments, options.ddof)
        if not options.scale:
            return cls(moments, options.center, divisor, None)
        squares = np.maximum(moments.squares, 0)
        noise = NOISE_LEVELS.get(storage_dtype, 0) * np.abs(moments.mean)
        if (is_constant := np.sqrt(squares / moments.weight) <= noise).any():
            # Scaling would give such noise the weight of a real column.
            squares = np.where(is_constant & (squares > 0), 0, moments.squares)
            moments = moments._replace(squares=squares)
        scale = np.where(squares > 0, np.sqrt(np.abs(squares) / divisor), 1)
        return cls(moments, options.center, divisor, scale)

    def _get_unscaled_squares(self) -> np.ndarray:
        moments = self.moments
        squares = np.maximum(moments.squares, 0)
        return squares if self.center else squares + moments.weight * moments.mean**2

    def get_column_squares(self) -> np.ndarray:
        """Return the diagonal of ZᵀZ."""
        squares = self._get_unscaled_squares()
        return squares if self.scale is None else squares / self.scale**2

    def get_column_factors(self) -> np.ndarray | None:
        """Return 1 / scale, with 0 for columns that centering cancels. None stands for all ones."""
        is_kept = self._get_unscaled_squares() > 0
        if self.scale is not None:
            return is_kept / self.scale
        is_kept |= self.moments.mean == 0
        return None if is_kept.all() else is_kept.astype(FLOAT64)

    def has_cancellation(self) -> bool:
        """Return whether the correction of the shift exceeds 4 times the centered squares."""
        excess = self.moments.cancellation - 4 * self.moments.squares
        return bool((excess.sum() if self.scale is None else excess.max()) > 0)

    def is_in_safe_range(self, dtype: np.dtype) -> bool:
        """Return whether no square that matters has overflowed or underflowed in `dtype`."""
        (low, high), weight = SAFE_VARIANCE_RANGE[dtype], self.moments.weight
        unscaled = self._get_unscaled_squares()
        largest = unscaled.max()
        if not (largest < high and largest < high * weight and low < weight < high):
            return False
        low *= max(1, weight)
        if self.scale is None and largest > low:
            return True
        # Where the squares underflowed but the sums did not, centering leaves a negative value.
        squares = np.maximum(np.abs(self.moments.squares), unscaled if self.scale is None else 0)
        return not ((squares > 0) & (squares < low)).any()


def _make_weight_error(moments: Moments, ddof: float) -> InputError:
    option = Option("ddof", ddof)
    if moments.weight == moments.n_rows:
        return InputError(
            (
                f"The input has {moments.n_rows} sample(s), too few for a variance with ",
                option,
                ".",
            ),
            "Pass more rows, or transpose the data if this row is one column.",
        )
    if not moments.weight:
        return InputError("Every weight is zero.", "Give at least one row a positive weight.")
    return InputError(
        (f"The weights sum to {moments.weight:.6g}, which does not exceed ", option, "."),
        ("Weights count rows, so pass ", Option("ddof", 0), " for weights that are fractions."),
    )


def compute_scaling(
    source: RowSource, dtype: np.dtype, with_scatter: bool, options: ScalingOptions
) -> tuple[RowSource, Scaling]:
    """Make one pass. Data of extreme magnitude takes two more, and is returned prescaled."""
    storage_dtype = source.info.storage_dtype

    def run_pass(source: RowSource, dtype: np.dtype) -> Scaling:
        moments = compute_moments(source, dtype, with_scatter, options.scale)
        return Scaling.from_moments(moments, options, storage_dtype)

    scaling = run_pass(source, dtype)
    if scaling.is_in_safe_range(dtype):
        if with_scatter and dtype != FLOAT64 and scaling.has_cancellation():
            scaling = run_pass(source, FLOAT64)
        return source, scaling
    max_abs = source.reduce(lambda block: block.compute_max_abs(), lambda a, b: np.maximum(a, b))
    if not options.scale:
        # A constant column must neither set the common factor nor overflow under it.
        is_constant = (scaling.moments.squares == 0) & (max_abs > 1e-100) & options.center
        largest = max_abs[~is_constant].max(initial=0)
        max_abs = np.maximum(np.where(is_constant, max_abs * 1e-200, 0), largest)
    factors = np.ldexp(1.0, np.clip(-np.frexp(max_abs)[1], -1022, 1022))
    prescaled = source.map_batches(partial(_multiply_columns, factors), FLOAT64)
    prescaled.pass_count = source.pass_count
    scaling = run_pass(prescaled, FLOAT64)
    if not scaling.is_in_safe_range(FLOAT64):
        raise make_range_error()
    if scaling.scale is not None and not options.center:
        # A constant column is not scaled, so it counts at its magnitude in the data's own units.
        scale = np.where(scaling.moments.squares > 0, scaling.scale, factors)
        scaling, (low, high) = scaling._replace(scale=scale), SAFE_VARIANCE_RANGE[FLOAT64]
        largest = scaling.get_column_squares().max() / scaling.moments.weight
        if max_abs.any() and not low < largest < high:
            raise make_range_error()
    return prescaled, scaling._replace(prescale_factors=factors)


def _multiply_columns(factors: np.ndarray, x: Matrix) -> Matrix:
    return x.multiply(factors).tocsr() if hasattr(x, "indptr") else x * factors


def make_range_error() -> InputError:
    return InputError(
        "The values or weights are too large or too small: their squares overflow or underflow.",
        "Multiply them by a constant that brings them nearer to 1.",
    )
