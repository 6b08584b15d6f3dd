"""The first step of an evaluated pipeline: select and standardize the columns of a table."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from longaxis._estimators.state import State, decode_state, encode_state
from longaxis._io.table import ReadOptions, read_complete_cases, to_table


class ColumnScaler(TransformerMixin, BaseEstimator):
    """Select columns of a table or a file by name, and standardize some of them.

    It is the first step of `Evaluation.pipeline`, which therefore accepts the original table.

    Parameters
    ----------
    features : sequence of str
        The columns to select, in output order.
    scaled : sequence of str
        The features to standardize, as `sklearn.preprocessing.StandardScaler` does.
    columns : sequence of str, default=()
        Every column of the training table. An array without names must have either these
        columns or `features`, in order.
    read_options : dict, optional
        Options for reading a file, such as `sheet` and `separator`.

    Attributes
    ----------
    mean_, scale_ : ndarray of shape (n_features,)
        They are 0 and 1 for a feature that is not standardized.

    Examples
    --------
    >>> import longaxis
    >>> scaler = longaxis.ColumnScaler(features=["b", "a"], scaled=["a"])
    >>> scaler.fit_transform({"a": [1.5, 3.5], "b": [7.5, 9.5], "name": ["x", "y"]}).tolist()
    [[7.5, -1.0], [9.5, 1.0]]
    """

    __module__ = "longaxis"

    def __init__(
        self,
        features: Sequence[str],
        scaled: Sequence[str],
        columns: Sequence[str] = (),
        read_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.features, self.scaled, self.columns = features, scaled, columns
        self.read_options = read_options

    def fit(self, X: object, y: object = None) -> Self:
        """Compute the mean and the standard deviation of each scaled column of the table `X`."""
        self.fit_transform(X)
        return self

    def fit_transform(self, X: object, y: object = None) -> np.ndarray:
        """Fit and transform the table `X`, reading it once."""
        values, scaled_names = self._read_features(X), set(self.scaled)
        is_scaled = np.array([name in scaled_names for name in self.features])
        self.mean_ = np.where(is_scaled, values.mean(axis=0), 0)
        centered = values - self.mean_
        deviations = np.sqrt(np.einsum("ij,ij->j", centered, centered) / len(values))
        # Rounding the mean gives a constant column a tiny deviation, which must not be magnified.
        is_varying = deviations > len(values) * np.finfo(float).eps * np.abs(self.mean_)
        self.scale_ = np.where(is_scaled & is_varying, deviations, 1)
        centered /= self.scale_
        return centered

    def transform(self, X: object) -> np.ndarray:
        """Return the scaled features of the table `X`, of shape (n_samples, n_features)."""
        return (self._read_features(X) - self.mean_) / self.scale_

    def get_feature_names_out(self, input_features: object = None) -> np.ndarray:
        """Return the names of the features."""
        return np.array(self.features, object)

    def _read_features(self, X: object) -> np.ndarray:
        if isinstance(X, np.ndarray) and X.ndim == 2:
            if X.shape[1] == len(self.columns) > len(self.features):
                X = X[:, [self.columns.index(name) for name in self.features]]
            is_plain = type(X) is np.ndarray and X.dtype == float
            if is_plain and X.shape[1] == len(self.features) and np.isfinite(X.sum()):
                return X
        table = to_table(X, ReadOptions(**self.read_options or {}), features=self.features)
        return read_complete_cases(table, "raise", "Fill it in, or remove the row.").values

    def __getstate__(self) -> State:
        return encode_state(self.__dict__)

    def __setstate__(self, state: State) -> None:
        self.__dict__.update(decode_state(state))
