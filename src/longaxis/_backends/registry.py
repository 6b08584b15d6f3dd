"""The choice of backend for a device."""

from longaxis._backends.array_api import ArrayApiBackend
from longaxis._backends.config import ExecutionConfig
from longaxis._backends.cpu.backend import CpuBackend
from longaxis._backends.devices import Device
from longaxis._backends.protocols import Backend


def select_backend(
    device: Device | None, is_sparse: bool, config: ExecutionConfig, is_resident: bool = False
) -> Backend:
    """Return the backend that multiplies data on `device`, where None is the host.

    Data that `is_resident` is on the device already, so a pass over it needs no transfer.
    """
    if device is None:
        return CpuBackend(config)
    if (name := device.get_torch_name()) is not None:
        from longaxis._backends.cuda.backend import CudaBackend

        return CudaBackend(config, name, is_resident or is_sparse)
    return CpuBackend(config) if is_sparse else ArrayApiBackend(config, device)
