"""The Triton kernels against NumPy in float64: on a card, or else in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from longaxis._backends.cuda.products import multiply, multiply_transposed
from longaxis._backends.cuda.scatter import compute_scatter

EPS = 2.0**-23
SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227}


def make_rows(row_count, column_count):
    generator = np.random.default_rng(column_count)
    values = generator.normal(size=(row_count, column_count))
    return ((values + values[:, :1] + 100) * np.logspace(-3, 1, column_count)).astype(np.float32)


def run_scatter(x, roots=None, seed=None):
    """Return the result for two chunks, the centered rows in float64 and the number of passes."""
    values, passes = x.double().numpy(force=True), []
    shift = np.median(values[:7], axis=0)
    spread = np.abs(values[:7] - shift).max(axis=0)
    weights = (None, None) if roots is None else torch.tensor(roots, device=x.device).split(200)

    def read_chunks():
        passes.append(1)
        return zip(x.split(200), weights, strict=True)

    result = compute_scatter(read_chunks, len(x), shift, spread, seed, x.device)
    return result, (values - shift) * (1 if roots is None else roots[:, None]), len(passes)


def assert_float32_accuracy(result, z):
    norms = np.linalg.norm(z, axis=0)
    errors = np.abs(result.matrix.numpy(force=True) - z.T @ z)
    assert (errors <= 12 * EPS * np.outer(norms, norms)).all()


@pytest.mark.parametrize(
    ("column_count", "dtype", "is_weighted", "order"),
    [
        (1, torch.float32, False, "C"),
        (29, torch.float16, True, "F"),
        (50, torch.bfloat16, False, "C"),
        (100, torch.float32, True, "C"),
        (131, torch.float32, True, "F"),
    ],
)
def test_split_scatter_has_float32_accuracy(device, column_count, dtype, is_weighted, order):
    x = torch.from_numpy(np.asarray(make_rows(301, column_count), order=order)).to(device, dtype)
    roots = np.linspace(0, 1, 301, dtype=np.float32) if is_weighted else None
    result, z, _ = run_scatter(x, roots)
    assert_float32_accuracy(result, z)
    sums = z.sum(axis=0) if roots is None else roots @ z
    assert (np.abs(result.sums - sums) <= 4 * EPS * np.abs(z).sum(axis=0)).all()


def test_stochastic_rounding_is_unbiased_and_within_the_reported_step(device):
    # Rounding to nearest would move every one of these values toward zero, by 0.3 steps.
    values = np.sign(make_rows(400, 130) - make_rows(400, 130).mean(axis=0)) * (1 + 0.3 / 1024)
    x, shift = torch.tensor(values, dtype=torch.float32, device=device), np.zeros(130)
    result = compute_scatter(lambda: [(x, None)], 400, shift, shift + 1, 5, device)
    np.testing.assert_array_equal(result.get_quantization_steps(), 2.0**-10)
    errors = result.matrix.numpy(force=True) - values.T @ values
    deviation = 2.0**-10 * np.sqrt(400)
    assert deviation / 10 < np.abs(errors).max() < 6 * deviation
    assert abs(errors.diagonal().mean()) < 4 * deviation / np.sqrt(130)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", ["overflow", "underflow"])
def test_values_outside_the_sampled_range_are_rescaled(device, case):
    values = make_rows(301, 9)
    if case == "overflow":
        values[250] *= 1e6
    else:
        values[:, 3] = 0
        values[[100, 250], 3] = 1e-15, -1e-15
    result, z, pass_count = run_scatter(torch.tensor(values, device=device))
    assert pass_count == 2
    assert_float32_accuracy(result, z)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("column_count", "value"), [(9, np.nan), (9, np.inf), (130, np.nan)])
def test_non_finite_values_give_no_result(device, column_count, value):
    values = make_rows(201, column_count)
    values[150, 4] = value
    assert run_scatter(torch.tensor(values, device=device), seed=0)[0] is None


@pytest.mark.parametrize("shape", [(150, 37, 5), (20, 40, 130), (1100, 3, 2), (3, 8200, 1)])
def test_products_have_float32_accuracy(device, shape):
    row_count, column_count, width = shape
    values, generator = make_rows(row_count, column_count), np.random.default_rng(1)
    right, left, offset = (
        generator.normal(size=size).astype(np.float32)
        for size in [(column_count, width), (row_count, width), width]
    )
    z = values.astype(float) - values[0]
    x = torch.tensor(values, device=device)
    out = x.new_full((row_count, width), np.nan)
    multiply(x, x[0], x.new_tensor(right), x.new_tensor(offset), out)
    bound = 12 * EPS * (np.abs(z) @ np.abs(right) + np.abs(offset))
    assert (np.abs(out.numpy(force=True) - (z @ right - offset)) <= bound).all()
    if column_count < 100:
        result = multiply_transposed(x, x[0], x.new_tensor(left)).numpy(force=True)
        assert (np.abs(result - z.T @ left) <= 12 * EPS * np.abs(z.T) @ np.abs(left)).all()


@pytest.mark.parametrize("capability", SHARED_MEMORY_KIB)
def test_kernels_compile_and_fit_in_shared_memory(capability):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    reports = [json.loads(line) for line in output.splitlines()]
    assert len({report["kernel"] for report in reports}) == 4
    for report in reports:
        assert report["shared_bytes"] <= SHARED_MEMORY_KIB[capability] * 1024, report
        if report["kernel"] != "pack_kernel":
            assert report["uses_tensor_cores"], report
            assert report["adds_with_rounding"], report
