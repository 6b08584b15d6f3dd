"""`KernelPCA`."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, Literal, Self, get_args

import numpy as np
import scipy.sparse as sp
import sklearn
from numpy.typing import NDArray
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from longaxis._backends.arrays import Matrix
from longaxis._backends.block import Block
from longaxis._core.kernel_matrix import Kernel
from longaxis._core.kernel_pca import (
    KernelOptions,
    KernelResult,
    apply_kernel,
    compute_kernel_scores,
    fit_kernel_pca,
    fit_kernel_ridge,
)
from longaxis._core.options import FitOptions
from longaxis._data.inputs import Input, to_row_source, unwrap_input
from longaxis._data.sources import ArraySource, MatrixInfo, RowSource
from longaxis._estimators import parameters
from longaxis._estimators.attributes import are_strings
from longaxis._estimators.base import Transformer
from longaxis._estimators.state import decode_state, encode_state
from longaxis._solvers.protocols import RandomState
from longaxis.exceptions import InputError, Option

KernelName = Literal["linear", "poly", "rbf", "sigmoid", "cosine", "precomputed"]
EigenSolverName = Literal["auto", "dense", "arpack", "randomized"]

CONSTRAINTS = {
    "n_components": parameters.allow_none(parameters.POSITIVE_INTEGER),
    "kernel": parameters.allow_choices(*get_args(KernelName), or_callable=True),
    "gamma": parameters.allow_none(parameters.NONNEGATIVE_NUMBER),
    "degree": parameters.NONNEGATIVE_NUMBER,
    "coef0": parameters.FINITE_NUMBER,
    "kernel_params": parameters.allow_none((lambda v: isinstance(v, dict), "a dict")),
    "alpha": parameters.NONNEGATIVE_NUMBER,
    "fit_inverse_transform": parameters.BOOLEAN,
    "eigen_solver": parameters.allow_choices(*get_args(EigenSolverName)),
    "max_iter": parameters.allow_none(parameters.POSITIVE_INTEGER),
    "remove_zero_eig": parameters.BOOLEAN,
    "copy_X": parameters.BOOLEAN,
    "n_jobs": parameters.allow_none((lambda v: isinstance(v, Integral), "an integer")),
}


class KernelPCA(Transformer):
    """Exact kernel PCA, with the interface of `sklearn.decomposition.KernelPCA`.

    The kernel matrix is stored if half of it fits in scikit-learn's `working_memory`, which by
    default holds about 16,000 rows. A larger one is evaluated again in each iteration.

    Parameters
    ----------
    n_components : int or None, default=None
        The number of components. None keeps all that have a nonzero eigenvalue.
    kernel : {"linear", "poly", "rbf", "sigmoid", "cosine", "precomputed"} or callable
        A callable takes two rows. With "precomputed", X is the kernel matrix.
    gamma : float or None, default=None
        The coefficient of "rbf", "poly" and "sigmoid". None is 1 / n_features.
    degree : float, default=3
        The degree of "poly".
    coef0 : float, default=1
        The constant term of "poly" and "sigmoid".
    kernel_params : dict or None, default=None
        Keyword arguments for a callable kernel.
    alpha : float, default=1.0
        The ridge penalty of the inverse transform.
    fit_inverse_transform : bool, default=False
        Fit the regression that `inverse_transform` needs. It stores a whole kernel matrix.
    eigen_solver : {"auto", "dense", "arpack", "randomized"}, default="auto"
        "dense" selects the direct solver. The others select the faster of it and block Lanczos.
    tol : float, default=0
        A relative error to accept, if it is larger than the default tolerances.
    max_iter, iterated_power, random_state
        Have no effect, since the result is exact and repeatable.
    remove_zero_eig : bool, default=False
        Drop the components whose eigenvalue is 0.
    copy_X : bool, default=True
        Keep a copy of X instead of a reference. X is never modified.
    n_jobs : int or None, default=None
        The number of jobs for a callable kernel. Other kernels use as many threads as BLAS does.

    Attributes
    ----------
    eigenvalues_ : ndarray of shape (n_components,)
        Of the centered kernel matrix, in descending order.
    eigenvectors_ : ndarray of shape (n_samples, n_components)
        Its eigenvectors.
    X_fit_ : ndarray or sparse matrix of shape (n_samples, n_features)
        The fitted rows, which `transform` uses.
    gamma_ : float
        The value of `gamma` that was used.
    dual_coef_ : ndarray of shape (n_samples, n_features)
        The coefficients of the inverse transform, if it was fitted.
    X_transformed_fit_ : ndarray of shape (n_samples, n_components)
        The scores of the fitted rows, if the inverse transform was fitted.
    n_features_in_, feature_names_in_
        As in `PCA`.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from longaxis import KernelPCA
    >>> X, y = make_circles(400, factor=0.3, noise=0.05, random_state=0)
    >>> scores = KernelPCA(2, kernel="rbf", gamma=2).fit_transform(X)
    >>> bool(scores[y == 0, 0].max() < scores[y == 1, 0].min())
    True
    """

    __module__ = "longaxis"

    eigenvalues_: NDArray[Any]
    eigenvectors_: NDArray[Any]
    n_features_in_: int

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: KernelName | Callable[..., float] = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: EigenSolverName = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: int | Literal["auto"] = "auto",
        remove_zero_eig: bool = False,
        random_state: RandomState = None,
        copy_X: bool = True,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.iterated_power = iterated_power
        self.remove_zero_eig = remove_zero_eig
        self.random_state = random_state
        self.copy_X = copy_X
        self.n_jobs = n_jobs

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return encode_state(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(decode_state(state))

    def _create_kernel(self, gamma: float) -> Kernel:
        numbers = float(gamma), float(self.degree), float(self.coef0)
        if isinstance(self.kernel, str):
            return Kernel(self.kernel, *numbers)
        from sklearn.metrics.pairwise import pairwise_kernels

        keywords = {"metric": self.kernel, "n_jobs": self.n_jobs, **(self.kernel_params or {})}
        return Kernel(partial(pairwise_kernels, **keywords), *numbers)

    def _validate_options(self) -> None:
        parameters.validate_parameters(self, CONSTRAINTS)
        FitOptions(
            tol=self.tol, iterated_power=self.iterated_power, random_state=self.random_state
        ).validate()
        if self.fit_inverse_transform and self.kernel == "precomputed":
            raise InputError(
                ("Cannot ", Option("fit_inverse_transform"), " with a precomputed kernel."),
                "Pass the rows and a kernel function.",
            )

    def fit(self, X: Input, y: object = None) -> Self:
        """Compute the components of X: any input of `PCA.fit`, which is loaded into memory."""
        self._validate_options()
        source = to_row_source(X)
        x, dtype = _load_rows(source, self.copy_X), source.info.dtype
        n, d = x.shape
        if self.kernel == "precomputed" and n != d:
            raise InputError(
                (Option("kernel", "precomputed"), f" requires a square matrix, got shape {n, d}."),
                "Pass the kernel values of all pairs of rows.",
            )
        gamma = 1 / d if self.gamma is None else self.gamma
        kernel, max_bytes = (
            self._create_kernel(gamma),
            sklearn.get_config()["working_memory"] * 2**20,
        )
        count, is_direct = min(int(self.n_components or n), n), self.eigen_solver == "dense"
        options = KernelOptions(count, float(self.tol), dtype, is_direct, max_bytes)
        values, vectors, shifted_kernel, means = fit_kernel_pca(x, kernel, options)
        if self.remove_zero_eig or self.n_components is None:
            values, vectors = values[values > 0], vectors[:, values > 0]
        _check_range(values, dtype)
        values, vectors = values.astype(dtype), vectors.astype(dtype, order="C", copy=False)
        if self.fit_inverse_transform:
            scores = vectors * np.sqrt(values)
            self.dual_coef_ = fit_kernel_ridge(kernel, scores, x, self.alpha)
            self.X_transformed_fit_ = scores
        else:
            self._delete_attributes("dual_coef_", "X_transformed_fit_")
        self.eigenvalues_, self.eigenvectors_, self.X_fit_, self.gamma_ = values, vectors, x, gamma
        self._origin, self._offset = shifted_kernel.origin, shifted_kernel.offset
        self._column_means, self._labels, self.n_features_in_ = means, source.info.labels, d
        self._delete_attributes("feature_names_in_")
        if are_strings(self._labels):
            self.feature_names_in_ = np.array(self._labels, object)
        return self

    def _delete_attributes(self, *names: str) -> None:
        for name in names:
            self.__dict__.pop(name, None)

    def fit_transform(self, X: Input, y: object = None) -> NDArray[Any]:
        """Fit X and return its scores, with shape (n_samples, n_components)."""
        self.fit(X)
        return self.eigenvectors_ * np.sqrt(self.eigenvalues_)

    def transform(self, X: Input) -> NDArray[Any]:
        """Return the scores of X, with shape (n_samples, n_components).

        With `kernel="precomputed"`, X has a column of kernel values for each fitted row.
        """
        check_is_fitted(self)
        source = to_row_source(X := unwrap_input(X))
        x = _load_rows(source)
        self._check_columns(X, source.info)
        kernel = self._create_kernel(self.gamma_)._replace(origin=self._origin, offset=self._offset)
        result = KernelResult(self.eigenvalues_, self.eigenvectors_, kernel, self._column_means)
        scores = compute_kernel_scores(result, x, self.X_fit_)
        return scores.astype(np.result_type(source.info.dtype, self.eigenvalues_), copy=False)

    def _check_columns(self, X: Input, info: MatrixInfo) -> None:
        if info.is_random_access:
            # Raises, or warns of missing names, in scikit-learn's words, which programs match.
            validate_data(self, X, reset=False, skip_check_array=True)
        if info.n_columns != self.n_features_in_:
            raise InputError(
                f"X has {info.n_columns} columns, but the fit had {self.n_features_in_}."
            )
        labels, expected = info.labels, self._labels
        is_comparable = not info.is_random_access or set(labels or ()) == set(expected or ())
        if labels and expected and is_comparable and list(labels) != list(expected):
            raise InputError(
                "The column labels of X differ from those of the fit.",
                "Pass the same columns in the same order.",
            )

    def inverse_transform(self, X: Input) -> NDArray[Any]:
        """Return approximate rows for the scores X, with shape (n_samples, n_features)."""
        if "dual_coef_" not in self.__dict__:
            raise NotFittedError(
                "inverse_transform requires a fit with fit_inverse_transform=True."
            )
        source, count = to_row_source(X), self.X_transformed_fit_.shape[1]
        if source.info.n_columns != count:
            raise InputError(
                f"Got {source.info.n_columns} columns of scores for {count} components.",
                "Pass the output of transform.",
            )
        kernel = self._create_kernel(self.gamma_)
        rows = apply_kernel(kernel, _load_rows(source), self.X_transformed_fit_, self.dual_coef_)
        return rows.astype(np.result_type(source.info.dtype, self.eigenvalues_), copy=False)


@parameters.replace_imputation_remedy()
def _load_rows(source: RowSource, copy: bool = False) -> Matrix:
    """Return all rows as one finite NumPy array or CSR matrix."""

    def load_block(block: Block) -> Matrix:
        values = block.to_host()
        if not np.isfinite(values.data if sp.issparse(values) else values).all():
            block.check_finite()
        return values

    if isinstance(source, ArraySource):
        values = load_block(source.whole_block)
        return values.copy() if copy else values
    parts = list(source.map(load_block))
    if any(map(sp.issparse, parts)):
        return sp.vstack([sp.csr_array(part) for part in parts], format="csr")
    return np.concatenate(parts)


def _check_range(eigenvalues: np.ndarray, dtype: np.dtype) -> None:
    limits, nonzero = np.finfo(dtype), eigenvalues[eigenvalues > 0]
    for value in nonzero[(nonzero < limits.tiny) | (nonzero > limits.max)][:1]:
        raise InputError(
            f"An eigenvalue is {value:.1e}, which {dtype} cannot hold.",
            "Standardize X, or convert it to float64.",
        )
