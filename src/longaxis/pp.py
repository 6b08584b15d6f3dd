"""Preprocessing of AnnData objects, with the interface of `scanpy.pp`."""

from types import EllipsisType
from typing import Any, cast

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, DTypeLike

from longaxis._backends.arrays import Matrix, to_host
from longaxis._core.fit import fit_pca
from longaxis._core.options import FitOptions, is_integer
from longaxis._core.projection import Projection
from longaxis._data.frames import is_pandas
from longaxis._data.inputs import SLICE_CELLS, to_row_source
from longaxis.exceptions import InputError, MissingValueError, Option, OptionError

__all__ = ["pca"]

# anndata is not a dependency.
type AnnData = Any
type Mask = str | ArrayLike | None

DEFAULT_COMPONENT_COUNT = 50


def pca(
    adata: AnnData,
    n_comps: int | None = None,
    *,
    layer: str | None = None,
    mask_var: Mask | EllipsisType = ...,
    zero_center: bool = True,
    scale: bool = False,
    dtype: DTypeLike = "float32",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Compute an exact PCA of cells, and store it where `scanpy.pp.pca` does.

    The scores go to `obsm["X_pca"]`, the components to `varm["PCs"]`, and `variance`,
    `variance_ratio` and `params` to `uns["pca"]`. The matrix is not modified.

    Parameters
    ----------
    adata : AnnData of shape (n_obs, n_vars)
        Its matrix is dense or sparse, and in memory, backed by a file, or a Dask array.
    n_comps : int or None, default=None
        The number of components. None is 50, or min(n_obs, selected genes) - 1 if that is fewer.
    layer : str or None, default=None
        The layer to use instead of `X`.
    mask_var : str, boolean array of shape (n_vars,), or None
        The genes to use: a column of `var`, a mask, or None for all. The default is
        "highly_variable" if that column exists. Other genes have zeros in `varm`.
    zero_center : bool, default=True
        Subtract each gene's mean. Without it, the variances are those of `TruncatedSVD`.
    scale : bool, default=False
        Divide each gene by its standard deviation. A sparse matrix stays sparse.
    dtype : dtype, default="float32"
        The floating-point type of the scores.
    key_added : str or None, default=None
        One key for `obsm`, `varm` and `uns`, instead of the three above.
    copy : bool, default=False
        Store the result in a copy of `adata`, and return that.

    Returns
    -------
    AnnData or None
        The copy, if `copy` is True.

    Examples
    --------
    >>> import anndata
    >>> import numpy as np
    >>> import longaxis
    >>> adata = anndata.AnnData(np.random.default_rng(0).poisson(1.0, (200, 30)))
    >>> longaxis.pp.pca(adata, 5, scale=True)
    >>> adata.obsm["X_pca"].shape, adata.varm["PCs"].shape
    ((200, 5), (30, 5))
    """
    _check_arguments(adata, zero_center, dtype, key_added, copy)
    if mask_var is ...:
        mask_var = "highly_variable" if "highly_variable" in adata.var else None
    mask = _resolve_mask(adata, mask_var)
    matrix = _select_genes(_get_matrix(adata, layer), mask)
    count = _resolve_component_count(n_comps, matrix.shape)
    options = FitOptions(count, center=zero_center, scale=scale).validate()
    try:
        source = to_row_source(matrix)
        result = fit_pca(source, options)
    except InputError as error:
        if isinstance(error, MissingValueError):
            remedy = t"Replace it, or exclude the gene with {Option('mask_var')}."
            error = MissingValueError(error.problem, remedy, location=error.location)
        is_renumbered = error.location and not mask.all()
        raise error.with_outer_location("the selected genes") if is_renumbered else error from None
    variances, ratios = result.variances, result.ratios
    if not zero_center:
        # That module imports scikit-learn, which a centered fit does not need.
        from longaxis._estimators.truncated_svd import compute_explained_variance

        variances, ratios = compute_explained_variance(result, source)
    scores = to_host(Projection.from_result(result).transform(source)).astype(dtype, copy=False)
    loadings = np.zeros((len(mask), count), result.dtype)
    loadings[mask] = result.components.T

    stored_mask = mask_var if mask_var is None or isinstance(mask_var, str) else mask
    parameters = {"zero_center": zero_center, "mask_var": stored_mask}
    parameters |= ({} if layer is None else {"layer": layer}) | ({"scale": True} if scale else {})
    adata = adata.copy() if copy else adata
    adata.obsm[key_added or "X_pca"] = scores
    adata.varm[key_added or "PCs"] = loadings
    adata.uns[key_added or "pca"] = {
        "params": parameters,
        "variance": variances.astype(result.dtype),
        "variance_ratio": ratios.astype(result.dtype),
    }
    return adata if copy else None


def _check_arguments(
    adata: AnnData, zero_center: object, dtype: DTypeLike, key_added: object, copy: bool
) -> None:
    if not (hasattr(adata, "obsm") and hasattr(adata, "layers")):
        raise InputError(
            f"Expected an AnnData object, got {type(adata).__name__}.",
            "For a matrix, use longaxis.PCA.",
        )
    if not isinstance(zero_center, bool | np.bool_):
        raise OptionError(t"{Option('zero_center')} must be True or False. Got {zero_center!r}.")
    if np.dtype(dtype).kind != "f":
        raise OptionError(t"{Option('dtype', dtype)} is not a floating-point type.")
    if not (key_added is None or (isinstance(key_added, str) and key_added)):
        raise OptionError(t"{Option('key_added')} must be None or a name. Got {key_added!r}.")
    if adata.isbacked and adata.is_view:
        raise InputError(
            "A view of a backed AnnData object cannot store results.",
            t"Select genes with {Option('mask_var')}, or call to_memory() or copy(filename) first.",
        )
    if adata.isbacked and copy:
        raise InputError(
            t"{Option('copy', True)} cannot copy a backed AnnData object.",
            t"Use {Option('key_added')} to keep earlier results. The file is not modified.",
        )


def _get_matrix(adata: AnnData, layer: str | None) -> Matrix:
    if layer is None:
        matrix = adata.X
    else:
        matrix = adata.layers[layer] if isinstance(layer, str) and layer in adata.layers else None
    if matrix is None:
        names = [name for name in adata.layers if name is not None]
        raise InputError(
            t"There is no matrix for {Option('layer', layer)}.", f"The layers are {names}."
        )
    return matrix


def _resolve_mask(adata: AnnData, mask_var: Mask) -> np.ndarray:
    option, values = Option("mask_var"), mask_var
    if mask_var is None:
        return np.ones(adata.n_vars, bool)
    if isinstance(mask_var, str):
        option = Option("mask_var", mask_var)
        if mask_var not in adata.var:
            raise InputError(
                t"{option} is not a column of adata.var.",
                f"The columns are {list(adata.var.columns)}.",
            )
        values = adata.var[mask_var]
    elif is_pandas(mask_var):
        index = cast(Any, mask_var).index
        if index.dtype.kind not in "iu" and not index.equals(adata.var_names):
            raise InputError(
                t"{option} has an index that differs from adata.var_names.",
                "Reindex it, or pass to_numpy() to match genes by position.",
            )
    mask = np.array(values)
    if mask.dtype != bool or mask.shape != (adata.n_vars,):
        raise InputError(
            t"{option} has dtype {mask.dtype} and shape {mask.shape!r}.",
            f"Pass True or False for each of the {adata.n_vars:,} genes.",
        )
    if not mask.any():
        raise InputError(t"{option} selects no genes.", t"Use all with {Option('mask_var', None)}.")
    return mask


def _resolve_component_count(n_comps: object, shape: tuple[int, int]) -> int:
    if n_comps is None:
        return max(1, min(DEFAULT_COMPONENT_COUNT, min(shape) - 1))
    if not (is_integer(n_comps, 1) and n_comps <= min(shape)):
        raise OptionError(
            t"{Option('n_comps', n_comps)} is not possible for {shape[0]:,} cells and "
            t"{shape[1]:,} selected genes.",
            f"Pass an integer from 1 to {min(shape):,}.",
        )
    return int(n_comps)


def _select_genes(matrix: Matrix, mask: np.ndarray) -> Matrix:
    if mask.all():
        return matrix
    is_sliced_by_column = (
        isinstance(matrix, np.ndarray)
        or sp.issparse(matrix)
        or hasattr(matrix, "dask")
        or getattr(matrix, "format", None) == "csc"
    )
    return matrix[:, mask] if is_sliced_by_column else _SelectedColumns(matrix, mask)


class _SelectedColumns:
    """Some columns of an array on disk. Like that array, it loads a slice of rows."""

    def __init__(self, matrix: Matrix, mask: np.ndarray) -> None:
        self.matrix, self.indices = matrix, np.flatnonzero(mask)
        self.shape, self.dtype = (matrix.shape[0], len(self.indices)), matrix.dtype
        self.chunks = getattr(matrix, "chunks", None)
        # The rows are read with all columns, so a long slice is read in parts.
        step, chunk_rows = 2 * SLICE_CELLS // len(mask) + 1, (self.chunks or (1,))[0]
        self.step = -(-step // chunk_rows) * chunk_rows if chunk_rows <= 8 * step else 8 * step

    def __getitem__(self, rows: slice) -> Matrix:
        start, stop, _ = rows.indices(self.shape[0])
        parts = [
            self.matrix[i : min(i + self.step, stop)][:, self.indices]
            for i in range(start, stop, self.step)
        ]
        return sp.vstack(parts, format="csr") if sp.issparse(parts[0]) else np.concatenate(parts)
