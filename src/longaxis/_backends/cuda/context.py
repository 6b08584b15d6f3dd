"""The state that the blocks of one job share: their device, and whether the kernels work on it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from longaxis._backends.arrays import Array
from longaxis._backends.config import ExecutionConfig
from longaxis._backends.threads import get_thread_count
from longaxis._resources import get_free_memory

MAX_NOTE_LENGTH = 200


class DeviceContext:
    """A device, with the notes on its fallbacks that `plan_.reason` reports."""

    def __init__(self, device: torch.device, config: ExecutionConfig) -> None:
        self.device, self.config = device, config
        self.chunk_cells = config.max_device_chunk_cells
        can_run_triton = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
        self.has_kernels = config.use_kernels and can_run_triton
        self.notes: list[str] = []

    @property
    def thread_count(self) -> int:
        """The number of host threads that may fill pinned buffers."""
        return self.config.thread_count or get_thread_count()

    def to_tensor(self, array: Array) -> Tensor:
        """Return an array of any library on the device. A CuPy array shares its memory."""
        if isinstance(array, np.ndarray | np.generic):
            array = np.asarray(array)
            is_supported = array.flags.writeable and array.dtype.isnative
            if not is_supported or min(array.strides, default=0) < 0:
                array = np.array(array, array.dtype.newbyteorder("="))
            array = torch.from_numpy(array)
        elif not isinstance(array, Tensor):
            # PyTorch has no negative strides.
            is_reversed = min(getattr(array, "strides", ()), default=0) < 0
            array = torch.from_dlpack(array.copy() if is_reversed else array)
        # A copy from pageable memory is staged before the call returns, so it need not block.
        return array.to(self.device, non_blocking=array.is_cpu and not array.is_pinned())

    def get_free_memory(self) -> int:
        """Return the free bytes on the device, with those that PyTorch's allocator has cached."""
        if self.device.type != "cuda":
            return get_free_memory()
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    @contextmanager
    def guard_kernel(self, name: str) -> Iterator[None]:
        """Run Triton kernels on the device. A failure is noted, and disables them for the job."""
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.has_kernels = False
            cause = " ".join(str(error).split())[-MAX_NOTE_LENGTH:] or type(error).__name__
            self.notes.append(f"products in float64, since the {name} kernel failed: {cause}")
