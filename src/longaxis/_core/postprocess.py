"""From eigenpairs to a `PCAResult`, in the same way for every solver: count, signs and units."""

import math

import numpy as np

from longaxis._backends.arrays import EPS, EPS64, FLOAT32, to_host
from longaxis._backends.linalg import extend_basis
from longaxis._backends.protocols import Backend
from longaxis._core.options import FitOptions
from longaxis._core.rank_selection import select_minka_rank
from longaxis._core.result import Accuracy, PCAResult
from longaxis._data.scaling import Scaling, make_range_error
from longaxis._solvers.criteria import ConvergenceCriteria, EigenResult
from longaxis._solvers.selection import Plan
from longaxis.exceptions import InputError, Option


def build_result(
    backend: Backend,
    scaling: Scaling,
    eigenpairs: EigenResult,
    criteria: ConvergenceCriteria,
    options: FitOptions,
    plan: Plan,
) -> PCAResult:
    """Assemble the result on the host. `eigenpairs` must have its `discarded_sum`."""
    discarded_sum = eigenpairs.discarded_sum or 0.0
    eigenpairs = _append_null_pairs(backend, eigenpairs, criteria.get_count(eigenpairs.eigenvalues))
    moments, divisor, factors = scaling.moments, scaling.divisor, scaling.prescale_factors
    means, errors = moments.mean, eigenpairs.get_singular_value_errors()
    components = np.array(to_host(eigenpairs.eigenvectors.T), order="C")
    flip_signs(components, 1e-4 if criteria.dtype == FLOAT32 else 1e-6)
    result = PCAResult(
        components,
        eigenpairs.eigenvalues / divisor,
        _find_resolved(eigenpairs.eigenvalues, components, errors, scaling, criteria),
        means if scaling.center else np.zeros(len(means)),
        scaling.scale,
        means,
        np.maximum(moments.squares, 0) / divisor,
        criteria.trace / divisor,
        discarded_sum / divisor,
        moments.n_rows,
        moments.weight,
        options.ddof,
        options.whiten,
        criteria.dtype,
        plan,
        Accuracy(errors, eigenpairs.residuals / divisor, eigenpairs.method),
    )
    if options.n_components == "mle":
        variances = np.sort(result.variances * result.resolved)[::-1]
        result = result.truncate(select_minka_rank(variances, moments.weight))
    if factors is not None or not 1e-20 < result.total_variance < 1e30:
        _check_variance_range(result, factors if scaling.scale is None else None)
    return result if factors is None else _undo_prescaling(result, factors)


def _append_null_pairs(backend: Backend, eigenpairs: EigenResult, count: int) -> EigenResult:
    """Add directions of zero variance, if `count` exceeds the rank of the data."""
    if count <= len(eigenpairs.eigenvalues):
        return eigenpairs
    zeros = np.zeros(count - len(eigenpairs.eigenvalues))
    vectors = extend_basis(backend, eigenpairs.eigenvectors, len(zeros))
    residuals = zeros + eigenpairs.residuals.max(initial=0)
    return eigenpairs.merge(EigenResult(zeros, vectors, zeros, residuals, eigenpairs.method))


def flip_signs(components: np.ndarray, tie_tolerance: float) -> None:
    """Make each row's largest entry positive, in place. Among tied entries the first decides."""
    maxima, minima = components.max(axis=1), components.min(axis=1)
    signs = maxima + minima
    for index in (np.abs(signs) <= tie_tolerance * (maxima - minima)).nonzero()[0]:
        magnitudes = np.abs(components[index])
        first = (magnitudes >= (1 - tie_tolerance) * magnitudes.max()).argmax()
        signs[index] = components[index, first]
    components *= np.sign(signs)[:, None]


def _find_resolved(
    eigenvalues: np.ndarray,
    components: np.ndarray,
    errors: np.ndarray,
    scaling: Scaling,
    criteria: ConvergenceCriteria,
) -> np.ndarray:
    """Return which eigenvalues exceed the rounding of the stored data and of the computation."""
    moments, eps = scaling.moments, EPS[criteria.dtype]
    offsets = moments.mean if scaling.scale is None else moments.mean / scaling.scale
    max_noise = (200 * eps) ** 2 * (criteria.trace + moments.weight * float(offsets @ offsets))
    if not len(eigenvalues) or eigenvalues[-1] > max_noise:
        return eigenvalues > 0
    squares, norm = scaling.get_column_squares(), math.sqrt(eigenvalues[0])
    stored_squares = 64 * squares + np.where(squares > 0, moments.weight * offsets**2, 0)
    noise = eps * np.sqrt(np.einsum("j,ij,ij->i", stored_squares, components, components))
    return np.sqrt(eigenvalues) > noise + np.clip(2 * errors, 100 * EPS64 * norm, 100 * eps * norm)


def _check_variance_range(result: PCAResult, factors: np.ndarray | None) -> None:
    """Refuse variances that would overflow the dtype of the results, or be subnormal in it."""
    total, limits = result.total_variance, np.finfo(result.dtype)
    if not total:
        return
    smallest = result.variances[result.resolved].min(initial=total)
    offset = 0 if factors is None else 2 * math.log10(factors.max())
    low, high = math.log10(smallest) - offset, math.log10(total) - offset
    if (is_too_small := low <= math.log10(limits.tiny)) or high >= math.log10(limits.max):
        raise InputError(
            f"A variance is about 1e{low if is_too_small else high:.0f}, which {result.dtype} "
            "cannot hold.",
            (
                "Multiply the data by a constant, or standardize it with ",
                Option("scale", True),
                ".",
            ),
        )


def _undo_prescaling(result: PCAResult, factors: np.ndarray) -> PCAResult:
    is_varying = result.column_variances > 0
    result = result._replace(
        mean=result.mean / factors,
        column_means=result.column_means / factors,
        column_variances=result.column_variances / factors / factors,
    )
    if result.scale is not None:
        scale = np.where(is_varying, result.scale / factors, 1)
        # `transform` multiplies by 1 / scale.
        if scale.min() < 1e-305:
            raise make_range_error()
        return result._replace(scale=scale)
    factor = factors.max()
    errors, residuals, method = result.accuracy
    return result._replace(
        variances=result.variances / factor / factor,
        total_variance=result.total_variance / factor / factor,
        discarded_variance=result.discarded_variance / factor / factor,
        accuracy=Accuracy(errors / factor, residuals / factor / factor, method),
    )
