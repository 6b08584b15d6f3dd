"""Replacement of scikit-learn's classes, for code that imports them itself."""

import importlib
import sys

from longaxis._estimators.kernel_pca import KernelPCA
from longaxis._estimators.pca import PCA, IncrementalPCA
from longaxis._estimators.truncated_svd import TruncatedSVD

REPLACEMENTS = {cls.__name__: cls for cls in (PCA, IncrementalPCA, TruncatedSVD, KernelPCA)}
_originals: dict[str, type] = {}


def patch_sklearn() -> None:
    """Replace PCA, IncrementalPCA, TruncatedSVD and KernelPCA in `sklearn.decomposition`.

    scikit-learn's own estimators, such as TSNE and Isomap, then use the replacements. Call this
    before importing other libraries: a name that they have imported already is not changed.

    Examples
    --------
    >>> import sklearn.decomposition
    >>> import longaxis
    >>> longaxis.patch_sklearn()
    >>> sklearn.decomposition.PCA is longaxis.PCA
    True
    >>> longaxis.unpatch_sklearn()
    """
    decomposition = importlib.import_module("sklearn.decomposition")
    for name, replacement in REPLACEMENTS.items():
        original = _originals.setdefault(name, getattr(decomposition, name))
        _rebind_name(name, original, replacement)


def unpatch_sklearn() -> None:
    """Undo `patch_sklearn`. Estimators that were created in between keep working.

    Examples
    --------
    >>> import sklearn.decomposition
    >>> import longaxis
    >>> longaxis.patch_sklearn()
    >>> longaxis.unpatch_sklearn()
    >>> sklearn.decomposition.PCA is longaxis.PCA
    False
    """
    while _originals:
        name, original = _originals.popitem()
        _rebind_name(name, REPLACEMENTS[name], original)


def _rebind_name(name: str, old: type, new: type) -> None:
    for module_name, module in list(sys.modules.items()):
        # Pickles of scikit-learn's estimators look their classes up in the defining modules.
        is_defining = module_name.startswith("sklearn.decomposition._")
        is_target = module_name.startswith("sklearn.") and not is_defining
        if is_target and getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)
