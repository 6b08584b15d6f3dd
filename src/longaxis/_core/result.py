"""The result of a fit."""

from typing import NamedTuple

import numpy as np

from longaxis._solvers.selection import Plan


class Accuracy(NamedTuple):
    """Estimated errors of a fit, in the units of its results.

    Attributes
    ----------
    singular_value_error : ndarray of shape (n_components,)
        The absolute error of each singular value.
    residual : ndarray of shape (n_components,)
        ‖Cv - λv‖, where C is the covariance matrix and λ the variance of component v.
    method : str
        How the estimates were obtained.

    Examples
    --------
    >>> from longaxis import PCA
    >>> accuracy = PCA(1).fit([[1.0, 2.0], [3.0, 5.0], [4.0, 4.0]]).accuracy_
    >>> bool(accuracy.singular_value_error[0] < 1e-12)
    True
    """

    singular_value_error: np.ndarray
    residual: np.ndarray
    method: str


class ImputationModel(NamedTuple):
    """Estimates the missing values of a standardized row z by z @ axes.T * shrink @ axes."""

    axes: np.ndarray
    shrink: np.ndarray


class PCAResult(NamedTuple):
    """A fitted PCA without labels. All arrays are float64, whatever `dtype` is."""

    components: np.ndarray
    """Shape (k, d), with orthonormal rows."""
    variances: np.ndarray
    """Shape (k,): of the scores."""
    resolved: np.ndarray
    """Shape (k,): False where the variance is only rounding noise."""
    mean: np.ndarray
    """Shape (d,): what is subtracted from a row. Zeros without centering."""
    scale: np.ndarray | None
    """Shape (d,): what the row is then divided by."""
    column_means: np.ndarray
    column_variances: np.ndarray
    """Shape (d,), in the data's own units."""
    total_variance: float
    discarded_variance: float
    n_samples: int
    weight: float
    """The sum of the weights."""
    ddof: float
    whiten: bool
    dtype: np.dtype
    """The precision of the data, and so of the estimator's attributes."""
    plan: Plan
    accuracy: Accuracy
    imputation_model: ImputationModel | None = None
    """The model that imputed the missing values, if the data had any."""

    @property
    def ratios(self) -> np.ndarray:
        return self.variances / (self.total_variance or 1)

    @property
    def singular_values(self) -> np.ndarray:
        return np.sqrt(self.variances) * (self.weight - self.ddof) ** 0.5

    @property
    def noise_variance(self) -> float:
        """The mean of the min(n, d) - k discarded variances."""
        k, d = self.components.shape
        discarded_count = min(self.n_samples, d) - k
        return self.discarded_variance / discarded_count if discarded_count > 0 else 0.0

    @property
    def isotropic_noise_variance(self) -> float:
        """The discarded variance, divided evenly among all d - k other directions."""
        k, d = self.components.shape
        return self.discarded_variance / (d - k) if k < d else 0.0

    def orthonormalize_components(self) -> "PCAResult":
        """Return the same Gaussian model with orthonormal components, in case they were edited."""
        components, noise = self.components, self.isotropic_noise_variance
        eps = np.finfo(self.dtype).eps
        test_vector = np.cos(np.arange(len(components)) ** 2.0)
        # Not through BLAS, whose idle threads would keep spinning.
        image = np.einsum("ij,j", components, np.einsum("i,ij", test_vector, components))
        if np.abs(image - test_vector).max(initial=0) < 10 * eps**0.5:
            return self
        q, r = np.linalg.qr(components.T)
        values, rotation = np.linalg.eigh(r * (self.variances - noise) @ r.T)
        variances = np.maximum(values[::-1] + noise, 0)
        resolved = variances > 100 * eps * variances[0]
        return self._replace(
            components=(q @ rotation).T[::-1], variances=variances, resolved=resolved
        )

    def truncate(self, count: int) -> "PCAResult":
        """Return the same fit with only its first `count` components."""
        errors, residuals, method = self.accuracy
        return self._replace(
            components=self.components[:count],
            variances=self.variances[:count],
            resolved=self.resolved[:count],
            discarded_variance=self.discarded_variance + float(self.variances[count:].sum()),
            accuracy=Accuracy(errors[:count], residuals[:count], method),
        )
