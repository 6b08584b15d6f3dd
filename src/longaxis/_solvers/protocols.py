"""What a solver receives: an operator and its settings."""

import math
import zlib
from typing import Literal, NamedTuple, Protocol

import numpy as np

from longaxis._backends.arrays import Array
from longaxis._backends.protocols import Backend
from longaxis._data.moments import CrossProduct

type RandomState = int | np.random.RandomState | np.random.Generator | None


class Operator(Protocol):
    """A matrix Z of shape (n, d). Each product takes one pass and uses the backend's arrays."""

    backend: Backend
    shape: tuple[int, int]
    compute_dtype: np.dtype
    is_centered: bool
    is_exactly_centered: bool
    column_squares: np.ndarray
    """The diagonal of ZᵀZ."""
    trace: float
    """The trace of ZᵀZ."""

    def matmat(self, vectors: Array) -> Array:
        """Return Z @ vectors. Requires random access to the rows."""

    def rmatmat(self, scores: Array) -> Array:
        """Return Zᵀ @ scores. Requires random access to the rows."""

    def normal_matmat(self, vectors: Array) -> Array:
        """Return ZᵀZ @ vectors."""

    def project_scatter(self, vectors: Array) -> tuple[Array, Array]:
        """Return ZᵀZ V, and (Z V)ᵀ(Z V), which stays accurate however small Z V is."""

    def compute_scatter(self, allow_quantization: bool) -> CrossProduct:
        """Return ZᵀZ. It takes no pass if the first pass formed it."""

    def compute_gram(self, allow_quantization: bool) -> CrossProduct:
        """Return Z Zᵀ. Requires random access to the rows."""

    def compute_r_factor(self) -> Array:
        """Return a matrix R of few rows with RᵀR = ZᵀZ, by Householder QR."""

    def compute_residual_squares(self, vectors: Array) -> float:
        """Return ‖Z - Z V Vᵀ‖² for orthonormal V."""

    def get_residual_mean_norm(self) -> float:
        """Return the size, as a singular value, of the mean that is subtracted after a product."""

    def with_exact_centering(self) -> "Operator":
        """Return Z with its mean subtracted before each product: slower, but more accurate."""

    def with_float64(self) -> "Operator":
        """Return Z with its products formed in float64."""


class SolverSettings(NamedTuple):
    """How an iterative solver runs. The direct solvers have no settings."""

    power_iteration_count: int | Literal["auto"] = "auto"
    oversample_count: int = 10
    normalizer: str = "auto"
    random_state: RandomState = None
    use_gram: bool = False
    """Whether to iterate on Z Zᵀ instead of ZᵀZ."""
    min_explicit_products: float = math.inf
    """The number of products from which forming that matrix once is cheaper than a pass each."""
    max_iterations: float = math.inf
    """The number of Lanczos steps beyond which the next solver would be cheaper."""


def derive_seed(column_squares: np.ndarray) -> int:
    """Return a seed that depends on the data, so that no input is orthogonal to its start block."""
    return zlib.crc32(np.ascontiguousarray(column_squares))
