"""float32 tensors on a GPU, beside the peers: python -m benchmarks.gpu [DEVICE] [ROW_DIVISOR]

FlashLib is included if it is installed. `cpu 1000` checks the benchmark itself without a card.
"""

import os
import statistics
import sys
import time
from functools import partial
from importlib.util import find_spec

os.environ.setdefault("SCIPY_ARRAY_API", "1")

import sklearn.decomposition
import torch

import longaxis

LARGE_WORKLOADS = [(16_000_000, 32, 8), (4_000_000, 768, 128), (500_000, 4096, 64)]
SMALL_WORKLOAD = (60_000, 784, 50)
CHUNK_CELLS = 2**26
HOST_BYTES = 2**32


def time_call(call, device, budget=0.5):
    """Return the median seconds of the calls after the first, and the last result."""
    synchronize, times = torch.get_device_module(device).synchronize, []
    while len(times) < 4 or (sum(times[1:]) < budget and len(times) < 22):
        synchronize()
        start = time.perf_counter()
        result = call()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), result


def split_rows(x):
    return x.split(max(1, CHUNK_CELLS // x.shape[1]))


def make_data(n, d, device):
    """Return rows with a nonzero mean and eigenvalues that decay as 1/i."""
    torch.manual_seed(0)
    basis = torch.linalg.qr(torch.randn(d, d, device=device))[0]
    basis *= torch.arange(1, d + 1, device=device)[:, None] ** -0.5
    x, mean = torch.empty(n, d, device=device), torch.randn(d, device=device)
    for rows in split_rows(x):
        rows[:] = torch.randn_like(rows) @ basis + mean
    return x


def compute_covariance(x):
    mean = sum(rows.double().sum(0) for rows in split_rows(x)) / len(x)
    return sum((z := rows - mean).T @ z for rows in split_rows(x)) / (len(x) - 1)


def fit_longaxis(x, k):
    pca = longaxis.PCA(k).fit(x)
    return pca.explained_variance_, pca.components_.T


def fit_sklearn(x, k):
    with sklearn.config_context(array_api_dispatch=True):
        pca = sklearn.decomposition.PCA(k, power_iteration_normalizer="QR").fit(x)
    return pca.explained_variance_, pca.components_.T


def fit_flashlib(x, k, tol):
    from flashlib.applications.pca import PCA

    pca = PCA(k, tol=tol).fit(x)
    return pca.explained_variance_ * (len(x) / (len(x) - 1)), pca.components_.T


def fit_lowrank(x, k):
    _, singular_values, vectors = torch.pca_lowrank(x, q=k + 10)
    return singular_values[:k] ** 2 / (len(x) - 1), vectors[:, :k]


def fit_eigh(x, k, allow_tf32):
    z = x - x.mean(0)
    torch.backends.cuda.matmul.allow_tf32 = allow_tf32
    scatter = z.T @ z
    torch.backends.cuda.matmul.allow_tf32 = False
    variances, vectors = torch.linalg.eigh(scatter / (len(x) - 1))
    return variances.flip(0)[:k], vectors.flip(1)[:, :k]


LIBRARIES = {
    "longaxis": fit_longaxis,
    "FlashLib": partial(fit_flashlib, tol=None),
    "FlashLib, tol=1e-3": partial(fit_flashlib, tol=1e-3),
    "scikit-learn": fit_sklearn,
    "torch.pca_lowrank": fit_lowrank,
    "center, multiply, eigh": partial(fit_eigh, allow_tf32=False),
    "the same with TF32": partial(fit_eigh, allow_tf32=True),
}


def measure_errors(variances, vectors, covariance, expected):
    """Return the largest relative singular value error, and the largest error over tolerance."""
    variances, vectors = variances.double(), vectors.double()
    floor = 100 * torch.finfo(torch.float32).eps
    errors = (variances.sqrt() - expected.sqrt()).abs()
    residuals = (covariance @ vectors - vectors * variances).norm(dim=0)
    error_ratios = torch.maximum(
        errors / (1e-4 * expected.sqrt() + floor * expected[0].sqrt()),
        residuals / (1e-3 * expected + floor * expected[0]),
    )
    return float((errors / expected.sqrt()).max()), float(error_ratios.max())


def compare_fit(x, k):
    """Print each library's time and error. Return the speedup over the fastest accurate peer."""
    covariance = compute_covariance(x)
    expected = torch.linalg.eigvalsh(covariance).flip(0)[:k]
    times, accurate_times = {}, {}
    for name, fit in LIBRARIES.items():
        if name.startswith("FlashLib") and not (x.is_cuda and find_spec("flashlib")):
            continue
        try:
            times[name], result = time_call(partial(fit, x, k), x.device)
        except Exception as exception:
            if name == "longaxis":
                raise
            print(f"  {name:24}failed: {exception!r:.200}")
            continue
        error, error_ratio = measure_errors(*result, covariance, expected)
        if error_ratio <= 1 and name != "longaxis":
            accurate_times[name] = times[name]
        print(
            f"  {name:24}{times[name] * 1e3:9.2f} ms  error {error:.0e}, "
            f"{error_ratio:.2g} x the tolerance"
        )
    own_time = times.pop("longaxis")
    speedup = min(accurate_times.values(), default=float("nan")) / own_time
    print(
        f"  fit: {speedup:.2f}x the fastest accurate peer, "
        f"{min(times.values()) / own_time:.2f}x the fastest of all"
    )
    return speedup


def compare_transform(x, k):
    pca = longaxis.PCA(k).fit(x)
    mean, components = pca.mean_.float(), pca.components_
    own_time, scores = time_call(lambda: pca.transform(x), x.device)
    peer_time, peer_scores = time_call(lambda: (x - mean) @ components.T, x.device)
    difference = float((scores - peer_scores).norm() / peer_scores.norm())
    print(
        f"  transform: {own_time * 1e3:.2f} ms, PyTorch {peer_time * 1e3:.2f} ms, "
        f"{peer_time / own_time:.2f}x; relative difference {difference:.0e}"
    )


def measure_extra_memory(call):
    """Return the peak of allocated device memory during `call`, beyond that before it, in MB."""
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - allocated) / 1e6


def measure_streaming(x, k):
    host = x[: HOST_BYTES // x[0].nbytes].cpu().numpy()
    pinned = torch.ones(CHUNK_CELLS, pin_memory=x.is_cuda)
    target = torch.empty_like(pinned, device=x.device)
    pinned_rate = pinned.nbytes / time_call(lambda: target.copy_(pinned), x.device)[0]
    fit_host = partial(longaxis.PCA(k, device=str(x.device)).fit, host)
    rate = host.nbytes / time_call(fit_host, x.device)[0]
    print(
        f"  {host.nbytes / 1e9:.1f} GB from the host: {rate / 1e9:.1f} GB/s, "
        f"{rate / pinned_rate:.0%} of the pinned copy rate of {pinned_rate / 1e9:.1f} GB/s"
    )
    if x.is_cuda:
        print(
            f"  extra device memory: {measure_extra_memory(partial(fit_longaxis, x, k)):.0f} MB, "
            f"from the host {measure_extra_memory(fit_host):.0f} MB"
        )


def main(device="cuda", row_divisor=1):
    device, speedups = torch.device(device), []
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, PyTorch {torch.__version__}, scikit-learn {sklearn.__version__}")
    for n, d, k in [*LARGE_WORKLOADS, SMALL_WORKLOAD]:
        x = make_data(max(n // int(row_divisor), 4 * k), d, device)
        print(f"{len(x):,} x {d:,}, k={k}", flush=True)
        speedups.append(compare_fit(x, k))
        compare_transform(x, k)
        measure_streaming(x, k)
    mean_speedup = statistics.geometric_mean(speedups[: len(LARGE_WORKLOADS)])
    print(f"fit, geometric mean of the large workloads: {mean_speedup:.2f}x")


if __name__ == "__main__":
    main(*sys.argv[1:])
