"""The filtered eigensolver and the pinned ring."""

import numpy as np
import pytest
import torch

from longaxis._backends.cuda.eigensolver import find_top_eigenpairs
from longaxis._backends.cuda.staging import iter_device_chunks

INDICES = np.arange(1.0, 301)
SPECTRA = {
    "harmonic": 1 / INDICES,
    "steep": INDICES**-4,
    "nearly flat": 1.2 - INDICES / 1000,
    "one dominant value": np.where(INDICES == 1, 1e6, 1 / INDICES),
    "repeated values": 1 / np.ceil(INDICES / 8),
    "rank below the count": (INDICES <= 12) / INDICES,
}


def make_matrix(spectrum, device):
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(300, 300)))[0]
    return torch.tensor(basis * spectrum @ basis.T, device=device)


def get_tolerances(values):
    return 1e-6 * values[:20] + 1e-14 * values[0]


@pytest.mark.parametrize("name", SPECTRA)
def test_filtered_iteration_finds_the_leading_eigenpairs(device, name):
    spectrum, matrix = SPECTRA[name], make_matrix(SPECTRA[name], device)
    values, vectors, residuals = find_top_eigenpairs(matrix, 20, get_tolerances)
    vectors, floor = vectors.numpy(force=True)[:, :20], 1e-14 * spectrum[0]
    np.testing.assert_allclose(values[:20], spectrum[:20], rtol=1e-8, atol=floor)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(20), atol=1e-13)
    norms = np.linalg.norm(matrix.numpy(force=True) @ vectors - vectors * values[:20], axis=0)
    np.testing.assert_allclose(residuals[:20], norms, rtol=1e-3, atol=floor)
    assert (norms <= get_tolerances(spectrum)).all()


@pytest.mark.parametrize("spectrum", [1 - INDICES * 1e-6, 0 * INDICES], ids=["flat", "zero"])
def test_filtered_iteration_declines_a_spectrum_without_a_gap(device, spectrum):
    assert find_top_eigenpairs(make_matrix(spectrum, device), 20, get_tolerances) is None


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "u2", "?", "g"])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_ring_delivers_every_row_in_two_device_buffers(device, dtype, thread_count):
    array = np.random.default_rng(0).integers(0, 99, (7, 1003)).astype(dtype).T[::-1]
    array.flags.writeable = False
    chunks, addresses = [], set()
    for chunk in iter_device_chunks(array, device, 40, thread_count):
        chunks.append(chunk.to(torch.float64, copy=True))
        addresses.add(chunk.data_ptr())
    np.testing.assert_array_equal(torch.cat(chunks).numpy(force=True), array)
    assert (len(chunks), len(addresses)) == (26, 2)
