"""Stream a host array to a device through a ring of pinned buffers, in bounded memory.

Three stages overlap: worker threads copy rows into pinned buffers, a second stream copies those
into one of two device buffers, and the caller's stream computes on the other device buffer.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from longaxis._backends.arrays import Matrix
from longaxis._backends.threads import map_in_order

PINNED_BUFFER_BYTES = 2**23
MAX_THREADS = 12
# Buffers beyond one per thread, which hold the rows that are queued for the device.
SPARE_BUFFERS = 8


def iter_device_chunks(
    array: Matrix, device: torch.device, chunk_rows: int, thread_count: int
) -> Iterator[Tensor]:
    """Yield at most `chunk_rows` consecutive rows at a time, each valid until the next."""
    (row_count, column_count), runtime = array.shape, torch.get_device_module(device)
    dtype = np.dtype(array.dtype.name if array.dtype.itemsize <= 8 else np.float64)
    torch_dtype = getattr(torch, dtype.name)
    buffer_rows = PINNED_BUFFER_BYTES // (dtype.itemsize * column_count)
    buffer_rows = max(1, min(buffer_rows, chunk_rows, row_count))
    if chunk_rows < row_count:
        chunk_rows -= chunk_rows % buffer_rows
    starts = range(0, row_count, buffer_rows)
    thread_count = min(thread_count, MAX_THREADS, len(starts))
    ring = [
        torch.empty(
            (buffer_rows, column_count), dtype=torch_dtype, pin_memory=device.type == "cuda"
        )
        for _ in range(min(thread_count + SPARE_BUFFERS, len(starts)))
    ]
    uploaded = [runtime.Event() for _ in ring]

    def fill_buffer(index: int) -> Tensor:
        rows = array[starts[index] : starts[index] + buffer_rows]
        uploaded[index % len(ring)].synchronize()
        buffer = ring[index % len(ring)][: rows.shape[0]]
        buffer.numpy()[...] = rows
        return buffer

    filled = enumerate(map_in_order(fill_buffer, range(len(starts)), thread_count))
    targets = [
        torch.empty((min(chunk_rows, row_count), column_count), dtype=torch_dtype, device=device)
        for _ in range(1 + (row_count > chunk_rows))
    ]
    consumed = [runtime.Event() for _ in targets]
    compute_stream, copy_stream = runtime.current_stream(device), runtime.Stream(device)
    # Queued work may still use the memory that the allocator has just handed out.
    copy_stream.wait_stream(compute_stream)
    try:
        for chunk_index, start in enumerate(range(0, row_count, chunk_rows)):
            chunk = targets[chunk_index % 2][: row_count - start]
            consumed[chunk_index % 2].wait(copy_stream)
            with runtime.stream(copy_stream):
                parts = chunk.split(buffer_rows)
                for part, (index, buffer) in zip(parts, islice(filled, len(parts)), strict=True):
                    part.copy_(buffer, non_blocking=True)
                    uploaded[index % len(ring)].record(copy_stream)
            compute_stream.wait_stream(copy_stream)
            yield chunk
            consumed[chunk_index % 2].record(compute_stream)
    finally:
        compute_stream.wait_stream(copy_stream)
