"""The devices of array API libraries, and the conversion of their arrays to matrices."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from longaxis._backends.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Matrix,
    get_namespace,
    has_numpy_dtype,
    to_host,
)
from longaxis.exceptions import InputError, Option, import_extra


@dataclass(frozen=True)
class Device:
    """An array library and one of its devices, held as an empty array so that it pickles."""

    template: Array

    @classmethod
    def from_array(cls, array: Array) -> "Device | None":
        """Return None for a device without float64 (Apple's GPUs) or mutable arrays (JAX)."""
        import array_api_compat

        if array_api_compat.is_jax_array(array):
            return None
        xp = get_namespace(array)
        try:
            return cls(xp.zeros(0, dtype=xp.float64, device=array_api_compat.device(array)))
        except (TypeError, ValueError):
            return None

    @classmethod
    def from_name(cls, name: object) -> "Device":
        """Return a PyTorch device, such as "cuda" or "cuda:1"."""
        torch = import_extra("torch", "gpu")
        try:
            return cls(torch.zeros(0, dtype=torch.float64, device=name))
        except (RuntimeError, AssertionError, TypeError) as error:
            raise InputError(
                (Option("device", name), f" is not available ({str(error).splitlines()[0]})."),
                ("Omit ", Option("device"), " to use the CPU."),
            ) from error

    @property
    def xp(self) -> ModuleType:
        return get_namespace(self.template)

    def get_torch_name(self) -> str | None:
        """Return PyTorch's name for this device, or None if the CUDA backend cannot use it."""
        template, library = self.template, type(self.template).__module__.partition(".")[0]
        if library == "torch" and template.device.type in ("cuda", "cpu"):
            return str(template.device)
        if library == "cupy" and _has_torch_cuda():
            return f"cuda:{template.device.id}"
        return None

    def create_empty(self, shape: tuple[int, int], dtype: np.dtype) -> Array:
        xp = self.xp
        return xp.empty(shape, dtype=getattr(xp, dtype.name), device=self.template.device)

    def asarray(self, array: Array) -> Array:
        """Return `array` on this device, in the same dtype."""
        if isinstance(array, np.ndarray):
            array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
        return self.xp.asarray(array, device=self.template.device)


def _has_torch_cuda() -> bool:
    try:
        import torch
    except ImportError:
        return False
    return torch.cuda.is_available()


def convert_device_array(array: Array) -> tuple[Matrix, Device | None]:
    """Return the values in the form that multiplies fastest, and the device of the results."""
    import array_api_compat

    device = Device.from_array(array)
    if array_api_compat.is_torch_array(array):
        array = array.detach()
        if array.layout != get_namespace(array).strided:
            return _convert_sparse_tensor(array.to_sparse_coo().coalesce()), device
        if array.is_cpu and has_numpy_dtype(array):
            # NumPy reads it in place, and the CPU kernels are faster than PyTorch's products.
            return to_host(array), device
    return array if device else to_host(array), device


def _convert_sparse_tensor(tensor: Array) -> Matrix:
    import scipy.sparse as sp

    values = to_host(tensor.values())
    values = values.astype(FLOAT32) if values.dtype.char == "e" else values
    return sp.coo_array((values, tuple(to_host(tensor.indices()))), tuple(tensor.shape))


def get_storage_dtype(array: Array) -> np.dtype:
    """Return the NumPy dtype that stands for the dtype of a device array."""
    xp = get_namespace(array)
    if xp.isdtype(array.dtype, "complex floating"):
        return np.dtype(complex)
    if xp.isdtype(array.dtype, "real floating"):
        return FLOAT64 if array.dtype == xp.float64 else FLOAT32
    return np.dtype(np.int64)
