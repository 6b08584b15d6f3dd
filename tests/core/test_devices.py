"""Arrays of other libraries, and host data that streams through a device."""

import array_api_strict as strict
import numpy as np
import pytest
from reference import assert_accuracy, make_harmonic
from test_contract import HostAttributes, make_counts

from longaxis import PCA, InputError
from longaxis._backends.config import ExecutionConfig, use_config

torch = pytest.importorskip("torch")
DEVICES = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]


@pytest.mark.parametrize("device_name", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tensors_stay_tensors(device_name, dtype):
    x = make_counts()
    data = torch.asarray(x, dtype=dtype, device=device_name).requires_grad_()
    pca = PCA(3).fit(data)
    scores = pca.transform(data)
    for result in (pca.components_, scores, pca.inverse_transform(scores), pca.score_samples(data)):
        assert (result.dtype, result.device.type) == (torch.float32, device_name)
    assert_accuracy(HostAttributes(pca), x)


@pytest.fixture
def small_chunks():
    with use_config(ExecutionConfig(max_device_chunk_cells=500, max_block_cells=2000)):
        yield


def test_a_tensor_on_the_cpu_gives_the_bits_of_its_array():
    x = make_harmonic(5000, 120).astype("f4")
    ours, plain = PCA(5).fit(torch.asarray(x)), PCA(5).fit(x)
    np.testing.assert_array_equal(ours.components_, plain.components_)
    np.testing.assert_array_equal(ours.transform(torch.asarray(x)), plain.transform(x))


@pytest.mark.parametrize("device_name", DEVICES)
@pytest.mark.parametrize("shape", [(900, 20), (20, 3000)])
@pytest.mark.parametrize("solver", ["auto", "krylov", "full"])
def test_host_data_streams_through_a_device_in_chunks(small_chunks, device_name, shape, solver):
    x, weights = make_harmonic(*shape) + 1e6, np.arange(shape[0]) % 3
    for w in (None, weights):
        pca = PCA(3, device=device_name, svd_solver=solver, scale=True).fit(x, sample_weight=w)
        assert_accuracy(pca, x, w)
    scores = pca.transform(tall := np.tile(x, (2, 1)))
    assert isinstance(scores, np.ndarray)
    np.testing.assert_allclose(scores, (tall - pca.mean_) / pca.scale_ @ pca.components_.T, 0, 1e-7)


@pytest.mark.parametrize("device_name", DEVICES)
def test_integers_beyond_float64_keep_their_spread(device_name):
    small = np.random.default_rng(0).integers(0, 100, (400, 5))
    assert_accuracy(PCA(device=device_name).fit(small + 2**60), small)
    assert_accuracy(HostAttributes(PCA().fit(strict.asarray(small + 2**60))), small)


def test_a_device_without_float64_is_fitted_on_the_host():
    x = (make_harmonic(2000, 20) + 1000).astype("f4")
    data = strict.asarray(x, device=strict.Device("no_float64"))
    pca = PCA(3).fit(data)
    assert_accuracy(pca, x)
    assert pca.mean_.dtype == np.float64
    np.testing.assert_array_equal(pca.transform(data), PCA(3).fit(x).transform(x))


def test_an_array_that_only_exports_its_memory_is_read_by_numpy():
    class Exporter:
        """As TensorFlow's tensors."""

        ndim, __dlpack__ = 2, None

        def __array__(self, dtype=None, copy=None):
            return make_counts()

    assert_accuracy(PCA(3).fit(Exporter()), make_counts())


def test_a_missing_device_is_named():
    with pytest.raises(InputError, match=r"cuda:99. is not available"):
        PCA(device="cuda:99").fit(make_counts())
