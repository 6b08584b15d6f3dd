"""The CUDA backend through the public API: on a card, or else on CPU tensors."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from reference import assert_accuracy
from torch.overrides import TorchFunctionMode

from longaxis import PCA, InputError
from longaxis._backends.config import ExecutionConfig, use_config
from longaxis._backends.cuda import dense

pytestmark = pytest.mark.filterwarnings("error::longaxis.AccuracyWarning")

SOLVERS = ["auto", "full", "covariance_eigh", "gram", "krylov", "arpack", "randomized"]
SMALL_CHUNKS = ExecutionConfig(thread_count=2, max_device_chunk_cells=1500, min_lazy_cells=0)
WITH_KERNELS = ExecutionConfig(min_triton_flops=0)
PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "addmm", "addmm_", "tensordot", "einsum"}


class DeviceMonitor(TorchFunctionMode):
    """Record the size of each transfer to the host, and reject what would be wrong on a card."""

    def __init__(self):
        super().__init__()
        self.transfer_sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        assert name != "__array__", "NumPy cannot read a CUDA tensor implicitly"
        if name in PRODUCTS:
            dtypes = {argument.dtype for argument in args if torch.is_tensor(argument)}
            assert dtypes == {torch.float64}, "the TF32 setting would affect this product"
        if name in ("item", "tolist", "cpu", "__bool__", "__float__") or kwargs.get("force"):
            self.transfer_sizes.append(args[0].numel())
        return function(*args, **kwargs)


@pytest.fixture(autouse=True)
def monitor():
    with DeviceMonitor() as mode:
        yield mode


@pytest.fixture
def checks():
    """The self-check module, without results from other tests or for them."""
    pytest.importorskip("triton")
    from longaxis._backends.cuda import checks

    checks.get_failure.cache_clear()
    yield checks
    checks.get_failure.cache_clear()


def make_rows(row_count, column_count, dtype="f4"):
    """Return rows with a nonzero mean and eigenvalues that decay as 1/i."""
    generator, rank = np.random.default_rng(0), min(row_count, column_count)
    basis = np.linalg.qr(generator.normal(size=(column_count, rank)))[0]
    scores = generator.normal(size=(row_count, rank)) * np.arange(1, rank + 1) ** -0.5
    return (scores @ basis.T + generator.normal(size=column_count)).astype(dtype)


def make_resident(x, device):
    """NumPy cannot read bfloat16, so even a CPU tensor of it is fitted as if on a card."""
    return torch.tensor(x, dtype=torch.bfloat16, device=device)


def to_numpy(array):
    if torch.is_tensor(array):
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    return array.toarray() if sp.issparse(array) else array


def assert_fit(pca, x, weights=None):
    """Check the fit and the scores against NumPy."""
    scores, values = to_numpy(pca.transform(x)), np.asarray(to_numpy(x))
    fitted = SimpleNamespace(**{name: to_numpy(value) for name, value in vars(pca).items()})
    assert_accuracy(fitted, values, weights)
    z = (values - fitted.mean_) / (1 if fitted.scale_ is None else fitted.scale_)
    expected = z @ fitted.components_.T.astype(float)
    tolerance = (1e-5 if scores.dtype == np.float32 else 1e-11) * np.abs(expected).max()
    np.testing.assert_allclose(scores, expected, rtol=0, atol=tolerance)


INPUTS = {
    "host float64": lambda x, _: x,
    "host float32": lambda x, _: np.asfortranarray(x, "f4"),
    "host int16": lambda x, _: x.astype("i2"),
    "frame": lambda x, _: pd.DataFrame(x).astype({0: "f4"}),
    "csr": lambda x, _: sp.csr_array(x),
    "csr float32": lambda x, _: sp.csr_array(x, dtype="f4"),
    "resident": make_resident,
}


@pytest.mark.parametrize("shape", [(260, 19), (19, 260)], ids=["tall", "wide"])
@pytest.mark.parametrize("kind", INPUTS)
def test_every_solver_keeps_the_accuracy_promise(device, kind, shape):
    values = make_rows(*shape)
    x = INPUTS[kind](np.rint(20 * (values - values.mean(axis=0))).clip(0).astype(float), device)
    weights = np.random.default_rng(0).integers(0, 4, shape[0]) * 0.75
    with use_config(SMALL_CHUNKS):
        for solver in SOLVERS:
            for scale, sample_weight in [(False, None), (True, weights)]:
                pca = PCA(4, svd_solver=solver, scale=scale, iterated_power=40, device=str(device))
                assert_fit(pca.fit(x, sample_weight=sample_weight), x, sample_weight)


@pytest.mark.parametrize("solver", ["covariance_eigh", "gram", "krylov"])
def test_sparse_products_handle_long_rows_empty_rows_and_a_dense_column(device, solver):
    x = sp.random_array((1200, 700), density=0.004, rng=0).toarray() * np.linspace(9, 1, 700)
    x[:, 3], x[5], x[-40:, 4:] = 1e6 + make_rows(1200, 1)[:, 0], 0.1 + x[5], 0
    x = sp.csr_array(x)
    assert_fit(PCA(3, svd_solver=solver, device=str(device)).fit(x), x)


@pytest.mark.parametrize("condition", [1e2, 1e7])
def test_small_components_are_refined_on_the_device(device, condition):
    u, _, vt = np.linalg.svd(make_rows(400, 30, "f8"), full_matrices=False)
    x = u * np.geomspace(condition, 1, 30) @ vt
    x[:, 7] = 3
    assert_fit(PCA(device=str(device), svd_solver="covariance_eigh").fit(x), x)


@pytest.mark.parametrize("solver", ["covariance_eigh", "krylov"])
def test_long_float64_sums_keep_their_precision(device, solver):
    x = np.tile([[0.1, 0.7], [0.3, -1.1]], (100_001, 1))
    pca = PCA(1, svd_solver=solver, device=str(device)).fit(x)
    np.testing.assert_allclose(pca.var_, (np.diff(x[:2], axis=0)[0] / 2) ** 2, rtol=1e-13)


def test_fit_transfers_no_square_matrix_and_nothing_per_chunk(device, monitor):
    transfer_counts = []
    for row_count in (1000, 4000):
        x = make_resident(np.tile(make_rows(1000, 300), (row_count // 1000, 1)), device)
        monitor.transfer_sizes.clear()
        with use_config(ExecutionConfig(max_device_chunk_cells=30_000)):
            pca = PCA(5).fit(x)
        assert max(monitor.transfer_sizes) <= 64 * 300
        transfer_counts.append(len(monitor.transfer_sizes))
        assert_fit(pca, x)
    assert transfer_counts[0] == transfer_counts[1] <= 30


def test_krylov_basis_stays_on_the_device(device, monitor):
    x = make_resident(make_rows(300, 2000), device)
    pca = PCA(3, svd_solver="krylov").fit(x)
    # One block of the basis has 16 x 2000 entries.
    assert max(monitor.transfer_sizes) < 16 * 2000
    assert_fit(pca, x)


def test_partial_fit_keeps_its_state_on_the_device_and_pickles(device, monitor):
    x, pca = make_resident(make_rows(1000, 100), device), PCA(3)
    for batch in x[:900].split([400, 7, 493]):
        pca.partial_fit(batch)
    assert max(monitor.transfer_sizes) <= 64 * 100
    pca = pickle.loads(pickle.dumps(pca)).partial_fit(x[900:])
    assert pca.components_.device == device
    assert_fit(pca, x)


@pytest.mark.usefixtures("checks")
@pytest.mark.parametrize(
    ("kind", "column_count", "solver", "is_weighted"),
    [
        ("resident", 12, "covariance_eigh", False),
        ("host float32", 130, "covariance_eigh", True),
        ("resident", 20, "krylov", True),
    ],
)
def test_kernels_keep_the_accuracy_promise(device, kind, column_count, solver, is_weighted):
    x = INPUTS[kind](make_rows(300, column_count), device)
    weights = np.arange(300) % 3 * 1e3 if is_weighted else None
    with use_config(WITH_KERNELS):
        pca = PCA(3, svd_solver=solver, device=str(device)).fit(x, sample_weight=weights)
        assert_fit(pca, x, weights)
    assert "float64" not in pca.plan_.reason
    # The float64 path would report a far smaller error.
    assert pca.accuracy_.residual[0] > 1e-7 * float(pca.explained_variance_[0])


@pytest.mark.usefixtures("checks")
def test_stochastic_rounding_enters_the_error_bounds(device, monkeypatch):
    monkeypatch.setattr(dense, "MIN_QUANTIZED_ROWS", 0)
    x = make_rows(250, 130)
    with use_config(WITH_KERNELS):
        loose, strict = (PCA(3, tol=tol, device=str(device)).fit(x) for tol in (0.02, 0.0))
    assert (loose.plan_.passes, strict.plan_.passes) == (1, 2)
    expected = np.linalg.svd(x - x.mean(axis=0, dtype=float), compute_uv=False)[:3]
    assert (np.abs(loose.singular_values_ - expected) < loose.accuracy_.singular_value_error).all()
    assert_fit(strict, x)


@pytest.mark.usefixtures("checks")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kernels_report_the_location_of_a_missing_value(device):
    x = make_resident(make_rows(300, 12), device)
    with use_config(WITH_KERNELS):
        pca = PCA(3, svd_solver="covariance_eigh").fit(x)
        x[211, 5] = np.nan
        for method in (pca.transform, pca.fit):
            with pytest.raises(InputError, match=r"row 211 .* column 5"):
                method(x)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("result", "differs from float64"),
        ("compiler", "undefined_name"),
        ("memory", "shared memory"),
    ],
)
def test_broken_kernel_falls_back_to_float64(device, checks, monkeypatch, fault, cause):
    import triton

    @triton.jit
    def invalid_kernel():
        undefined_name()  # noqa: F821

    def launch_broken(kernel, grid, arguments, tiles):
        if fault == "compiler":
            invalid_kernel[grid]()
        if fault == "memory":
            raise triton.OutOfResources(2**17, 2**16, "shared memory")
        kernel[grid](arguments[0] * 1.01, *arguments[1:], **tiles)

    for module in (checks.scatter, checks.products):
        monkeypatch.setattr(module, "launch_kernel", launch_broken)
    x = make_resident(make_rows(300, 12), device)
    with use_config(WITH_KERNELS):
        pca = PCA(3, svd_solver="covariance_eigh").fit(x)
        assert_fit(pca, x)
    assert "products in float64, since the scatter kernel failed" in pca.plan_.reason
    assert cause in pca.plan_.reason


def test_only_a_large_job_needs_triton(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "longaxis._backends.cuda.checks", None)
    x = make_resident(make_rows(300, 12), device)
    assert "kernel failed" not in PCA(3, svd_solver="covariance_eigh").fit(x).plan_.reason
    with use_config(WITH_KERNELS):
        pca = PCA(3, svd_solver="covariance_eigh").fit(x)
    assert "kernel failed" in pca.plan_.reason
    assert_fit(pca, x)
