"""What solvers and row sources need from the hardware that they run on."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from longaxis._backends.arrays import EPS64, Array, Matrix
from longaxis._backends.block import Block, Labels, SymmetricAccumulator
from longaxis._backends.config import ExecutionConfig

# Eigenvalues in descending order on the host, and a backend array with a column for each.
type Eigenpairs = tuple[np.ndarray, Array]
# Maps the leading eigenvalues to the number of pairs to keep: more than were given, if the
# given ones are too few to tell.
type CountFunction = Callable[[np.ndarray], int]

# A backward-stable decomposition errs by about this many rounding units of the largest value.
BACKWARD_ERROR_FACTOR = 8
# One multiplication in a product of two sparse matrices costs about as much as this many dense.
SPARSE_PRODUCT_COST = 300


class CostConstants(NamedTuple):
    """Times in seconds with all threads at work. Only their ratios affect the choice of solver."""

    flop_time: float
    """Of a float64 operation in a large matrix product. float32 takes half of it."""
    quantized_flop_time: float | None
    """The same in a symmetric product of 16-bit values, or None if the backend has none."""
    byte_time: float
    nonzero_time: float
    """Of one stored entry in a sparse product with a cache line of vectors, and its transpose."""
    call_time: float
    """The fixed cost of a pass over the data or of a Lanczos step."""
    eigh_time_factor: float
    """The time of `Backend.eigh` relative to the cost model's formula."""


class Backend(Protocol):
    """Blocks, accumulators and linear algebra on one kind of hardware.

    Matrices with a row for each feature or sample are the backend's arrays. They support `@`,
    `.T`, slicing and arithmetic, and the functions of `arrays.py`. Only float64 arrays are
    multiplied with `@`, since a library may round float32 products further. Eigenvalues, error
    estimates and column statistics are NumPy vectors.
    """

    config: ExecutionConfig

    def get_thread_count(self) -> int:
        """Return the number of blocks that may be processed at once."""

    def get_costs(self) -> CostConstants: ...

    def get_notes(self) -> list[str]:
        """Return remarks for `Plan.reason`, such as why a fast path did not run."""

    def get_free_memory(self) -> int: ...

    def select_compute_dtype(self, dtype: np.dtype) -> np.dtype:
        """Return the dtype of the products, for data whose results are in `dtype`."""

    def create_block(
        self,
        values: Matrix,
        weights: np.ndarray | None,
        start: int,
        labels: Labels | None,
        job_flops: int,
    ) -> Block: ...

    def create_accumulator(
        self, order: int, dtype: np.dtype, allow_quantization: bool
    ) -> SymmetricAccumulator:
        """Return a zero matrix for the sum of products in `dtype`."""

    def asarray(self, array: Array) -> Array:
        """Return an array of any library as one of this backend, in the same dtype."""

    def matmat(self, matrix: Array, vectors: Array) -> Array:
        """Return matrix @ vectors for a large matrix and few vectors of the same dtype."""

    def rmatmat(self, matrix: Array, vectors: Array) -> Array:
        """Return matrix.T @ vectors for a large matrix and few vectors of the same dtype."""

    def eigh(self, matrix: Array, get_count: CountFunction, eps: float = EPS64) -> Eigenpairs:
        """Return the leading pairs of a positive semidefinite matrix, found stably in its dtype.

        Negative eigenvalues are returned as 0. The vectors are orthogonal to within about `eps`.
        """

    def find_top_eigenpairs(
        self, matrix: Array, count: int, get_tolerances: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, Array, np.ndarray] | None:
        """Return Ritz values, vectors and residual norms by a method that is faster than `eigh`.

        `get_tolerances` maps the leading Ritz values to the residual norms allowed for the first
        `count`. Returns None if the backend has no such method, or if it does not converge.
        """

    def svd(self, matrix: Array, get_count: CountFunction) -> Eigenpairs:
        """Return all squared singular values and the leading right singular vectors."""

    def qr(self, matrix: Array) -> Array:
        """Return the triangular factor R of a tall float64 matrix."""

    def cholesky(self, matrix: Array) -> Array | None:
        """Return the upper Cholesky factor, or None if `matrix` is not positive definite."""
