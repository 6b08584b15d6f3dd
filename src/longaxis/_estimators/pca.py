"""`PCA` and `IncrementalPCA`."""

from functools import partial
from operator import attrgetter
from typing import Literal, Self

from longaxis._backends.arrays import Array
from longaxis._core.impute import fit_with_missing
from longaxis._core.incremental import IncrementalState
from longaxis._core.likelihood import compute_log_likelihoods
from longaxis._core.options import (
    ComponentCount,
    FitOptions,
    MissingPolicy,
    NormalizerName,
    SolverName,
    is_integer,
)
from longaxis._data.inputs import Input, to_row_source
from longaxis._data.sources import RowSource
from longaxis._estimators.interop import convert_from_sklearn
from longaxis._estimators.streaming import StreamingPCA
from longaxis._solvers.protocols import RandomState
from longaxis.exceptions import Option, OptionError

_get_parameters = attrgetter(*FitOptions._fields)


class PCA(StreamingPCA):
    """Principal component analysis, with the interface of `sklearn.decomposition.PCA`.

    With the default solver the result meets the accuracy tolerances, or the call is refused.

    Parameters
    ----------
    n_components : int, float, "mle" or None, default=None
        The components to keep: a number, a fraction of the variance, Minka's estimate, or all.
    copy : bool, default=True
        Has no effect, since the input is never modified.
    whiten : bool, default=False
        Give the scores unit variance. A direction without variance gets scores of 0.
    svd_solver : {"auto", "full", "covariance_eigh", "gram", "krylov", "arpack", "randomized"}
        A named solver is the one that runs, and warns if it misses the tolerances.
    tol : float, default=0.0
        A relative error to accept, if it is larger than the default tolerances.
    iterated_power : int or "auto", default="auto"
        The number of power iterations of the randomized solver.
    n_oversamples : int, default=10
        The number of additional vectors of the randomized solver.
    power_iteration_normalizer : {"auto", "QR", "LU", "none"}, default="auto"
        The normalization between the iterations of the randomized solver.
    random_state : int, RandomState, Generator or None, default=None
        Seeds "arpack" and "randomized". Results are repeatable without it.
    center : bool, default=True
        Subtract each column's mean. Without it, the variances are second moments about zero.
    scale : bool, default=False
        Divide each column by its standard deviation.
    ddof : float, default=1
        Variances are divided by n_samples - ddof.
    missing : {"raise", "impute"}, default="raise"
        Refuse NaN, or impute missing values from the model.
    device : str or None, default=None
        A PyTorch device, such as "cuda", through which host data is streamed.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
        The principal axes, as orthonormal rows.
    explained_variance_ : ndarray of shape (n_components,)
        The variance along each axis.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        The same as a fraction of the total variance.
    singular_values_ : ndarray of shape (n_components,)
        Of the centered and scaled data.
    mean_ : float64 ndarray of shape (n_features,)
        What is subtracted from a row.
    scale_ : float64 ndarray of shape (n_features,), or None
        What the row is then divided by.
    var_ : float64 ndarray of shape (n_features,)
        Each column's variance, with divisor n_samples.
    noise_variance_ : float
        The mean of the min(n_samples, n_features) - n_components discarded variances.
    n_components_, n_samples_, n_features_in_ : int
        The number of kept components, and the shape of the fitted data.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names. Defined only if all of them are strings.
    plan_ : Plan
        The solver that ran, why, and the number of passes over the data.
    accuracy_ : Accuracy
        The estimated error of each component.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from longaxis import PCA
    >>> pca = PCA(n_components=2, scale=True)
    >>> pca.fit_transform(load_wine().data).shape
    (178, 2)
    >>> pca.explained_variance_ratio_.round(3)
    array([0.362, 0.192])
    """

    __module__ = "longaxis"

    def __init__(
        self,
        n_components: ComponentCount = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: SolverName = "auto",
        tol: float = 0.0,
        iterated_power: int | Literal["auto"] = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: NormalizerName = "auto",
        random_state: RandomState = None,
        center: bool = True,
        scale: bool = False,
        ddof: float = 1,
        missing: MissingPolicy = "raise",
        device: object = None,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.center = center
        self.scale = scale
        self.ddof = ddof
        self.missing = missing
        self.device = device

    @classmethod
    def from_sklearn(cls, fitted: object) -> Self:
        """Convert a fitted scikit-learn PCA or IncrementalPCA, so that it can be saved.

        The components are copied, not computed again, so `accuracy_` holds NaN.

        Examples
        --------
        >>> import sklearn.decomposition
        >>> from longaxis import PCA
        >>> X = [[1.0, 2.0], [3.0, 5.0], [4.0, 4.0]]
        >>> pca = PCA.from_sklearn(sklearn.decomposition.PCA(1).fit(X))
        >>> pca.transform(X).shape
        (3, 1)
        """
        return convert_from_sklearn(cls, fitted)

    def _get_options(self) -> FitOptions:
        return FitOptions._make(_get_parameters(self)).validate()

    def fit(self, X: Input, y: object = None, sample_weight: Array = None) -> Self:
        """Compute the components of X.

        Parameters
        ----------
        X : data of shape (n_samples, n_features)
            An array, a frame, a sparse matrix, a tensor, a Dask collection, one or more paths, or
            an iterable of batches.
        y : ignored
        sample_weight : array of shape (n_samples,), optional
            Frequencies: a weight of 2 counts a row twice.

        Returns
        -------
        self
        """
        self._fit_input(X, sample_weight)
        return self

    def _fit_input(self, X: Input, sample_weight: Array) -> RowSource:
        options = self._get_options()
        source = to_row_source(X, sample_weight, options.device, allow_missing=self._imputes)
        result = fit_with_missing(source, options)
        self._set_input_metadata(source.info)
        self._incremental_state = None
        self.__dict__.pop("n_samples_seen_", None)
        self._set_fitted_attributes(result)
        return source

    def _fit_transform(self, X: Input, y: object, sample_weight: Array) -> Array:
        # As in scikit-learn, this bypasses the `fit` and `transform` of a subclass.
        source = self._fit_input(X, sample_weight)
        if not source.info.is_random_access:
            return self._transform(X)
        return self._apply_to_source(self._get_projection().transform, source)

    def score_samples(self, X: Input) -> Array:
        """Return each row's log-likelihood under probabilistic PCA, with shape (n_samples,)."""
        action = partial(compute_log_likelihoods, self._get_result())
        return self._apply_to_source(action, self._open_new_rows(X))

    def score(self, X: Input, y: object = None) -> float:
        """Return the mean log-likelihood of the rows of X."""
        scores = self.score_samples(X)
        has_method = hasattr(scores, "mean")
        return float(scores.mean() if has_method else scores.__array_namespace__().mean(scores))


class IncrementalPCA(StreamingPCA):
    """Exact PCA in batches, with the interface of `sklearn.decomposition.IncrementalPCA`.

    It differs from `PCA` in that `partial_fit` can continue a `fit`.

    Parameters
    ----------
    n_components : int, float, "mle" or None, default=None
        As in `PCA`.
    whiten : bool, default=False
        Give the scores unit variance.
    copy : bool, default=True
        Has no effect, since the input is never modified.
    batch_size : int or None, default=None
        Has no effect, since memory is bounded for any input.

    Attributes
    ----------
    n_samples_seen_ : int
        The number of rows so far. The other attributes are those of `PCA`.

    Examples
    --------
    >>> import numpy as np
    >>> from longaxis import IncrementalPCA
    >>> X = np.random.default_rng(0).normal(size=(100, 5))
    >>> pca = IncrementalPCA(2).fit(X[:60]).partial_fit(X[60:])
    >>> pca.n_samples_seen_, pca.components_.shape
    (100, (2, 5))
    """

    __module__ = "longaxis"
    batch_size_: int

    def __init__(
        self,
        n_components: ComponentCount = None,
        *,
        whiten: bool = False,
        copy: bool = True,
        batch_size: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.copy = copy
        self.batch_size = batch_size

    def _get_options(self) -> FitOptions:
        if not (self.batch_size is None or is_integer(self.batch_size, 1)):
            problem = Option("batch_size"), f" must be None, or 1 or more. Got {self.batch_size!r}."
            raise OptionError(problem, value=self.batch_size)
        return FitOptions(self.n_components, self.whiten).validate()

    def fit(self, X: Input, y: object = None, sample_weight: Array = None) -> Self:
        """Start again from the rows of X, and keep the statistics that `partial_fit` adds to.

        The parameters are those of `PCA.fit`.
        """
        options, source = self._get_options(), to_row_source(X, sample_weight)
        state = IncrementalState(source.info.n_columns)
        state.add_rows(source, options)
        result = state.solve(options)
        self._set_input_metadata(source.info)
        self.batch_size_ = self.batch_size or 5 * state.n_columns
        self._set_incremental_state(state, options)
        self._set_fitted_attributes(result)
        return self
