"""Interleaved timing, peak memory, and the machine's limits."""

import functools
import os
import platform
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from threadpoolctl import threadpool_info

from .data import SETTINGS, limit_shape

ROUND_COUNT = 3
# A contender repeats its call for this long in each round.
TURN_SECONDS = 0.08
# A contender gets a second run unless the first took this long, and more while within the budget.
SINGLE_RUN_SECONDS, BUDGET_SECONDS = 2.0, 0.6
PACKAGES = ["longaxis", "numpy", "scipy", "scikit-learn", "scikit-learn-intelex", "faiss-cpu"]


class Case(NamedTuple):
    """A job that is ready to be timed."""

    calls: dict[str, Callable]
    """By contender. The first is the subject, and the speedup is over the fastest other one."""
    compute_error: Callable | None = None
    """Maps the result of a call to its error."""
    flops: float = 0
    """Of the dense products in a direct solution."""
    byte_count: float = 0
    dtype: str = "f8"
    close: Callable = lambda: None


class Timed(NamedTuple):
    """The result of a call that times itself."""

    seconds: float
    value: object = None
    detail: str = ""


def get_cpu_count():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def wait_until_idle(timeout=0.5):
    """Wait for the worker threads that keep spinning after a parallel call."""
    deadline = time.perf_counter() + timeout * (not SETTINGS.is_tiny)
    while time.perf_counter() < deadline:
        cpu_seconds = time.process_time()
        time.sleep(0.015)
        if time.process_time() - cpu_seconds < 0.002:
            return


def time_calls(call, duration):
    """Repeat `call` for `duration` seconds, at least once. Return its fastest run."""
    wait_until_idle()
    best, deadline = Timed(np.inf), time.perf_counter() + duration * (not SETTINGS.is_tiny)
    while True:
        start = time.perf_counter()
        value = call()
        stop = time.perf_counter()
        run = value if isinstance(value, Timed) else Timed(stop - start, value)
        best = run if run.seconds < best.seconds else best
        if stop >= deadline:
            return best


def measure_best_time(call, budget=1.5):
    """Return the minimum time of the runs that fit in `budget` seconds, and the call's result."""
    return time_calls(call, budget)[:2]


@contextmanager
def sample_memory(pid=None):
    """Yield a list that receives the resident size of a process every few milliseconds."""
    process, stop = psutil.Process(pid), threading.Event()
    sizes = [process.memory_info().rss]

    def append_sizes():
        with suppress(psutil.Error):
            while not stop.wait(0.004):
                sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=append_sizes)
    thread.start()
    try:
        yield sizes
    finally:
        stop.set()
        thread.join()


def measure_case(case, only_ours=False, with_memory=False):
    """Time the contenders in turns. Return their results and the limits, as JSON values."""
    if case is None:
        return None
    subject = next(iter(case.calls))
    calls = {subject: case.calls[subject]} if only_ours else case.calls
    results, elapsed = {}, dict.fromkeys(calls, 0.0)
    try:
        for index in range(1 if SETTINGS.is_tiny else ROUND_COUNT):
            for name, call in calls.items():
                if elapsed[name] > (SINGLE_RUN_SECONDS if index == 1 else BUDGET_SECONDS):
                    continue
                start = time.perf_counter()
                run = time_calls(call, TURN_SECONDS)
                elapsed[name] += time.perf_counter() - start
                if name not in results:
                    error = float(case.compute_error(run.value)) if case.compute_error else None
                    results[name] = {"seconds": np.inf, "error": error}
                if run.seconds < results[name]["seconds"]:
                    results[name] |= {"seconds": run.seconds, "detail": run.detail}
        for name, call in calls.items() if with_memory else ():
            with sample_memory() as sizes:
                is_self_timed = isinstance(call(), Timed)
            if not is_self_timed:
                results[name]["detail"] = f"{(max(sizes) - sizes[0]) / 1e6:.0f} MB"
    finally:
        case.close()
    return {
        "subject": subject,
        "results": results,
        "syrk_seconds": case.flops / measure_syrk_rate(case.dtype),
        "memory_seconds": case.byte_count / measure_memory_rate(),
    }


@functools.cache
def measure_memory_rate():
    """Return the bytes per second that all cores read together."""
    values = np.ones(limit_shape(2**14, 2**12))
    parts = np.array_split(values, get_cpu_count())
    with ThreadPoolExecutor(len(parts)) as pool:
        return values.nbytes / time_calls(lambda: list(pool.map(np.max, parts)), 0.3).seconds


@functools.cache
def measure_syrk_rate(dtype):
    """Return the floating-point operations per second of XᵀX, counting n d² of them."""
    values = np.ones(limit_shape(4000, 1500), dtype)
    return values.size * values.shape[1] / time_calls(lambda: values.T @ values, 0.5).seconds


def describe_machine():
    """Return the CPU, its limits and the library versions, as a paragraph."""
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line for line in lines if line.startswith("model name")).split(": ", 1)[1]
    libraries = [library for library in threadpool_info() if library["user_api"] == "blas"]
    blas = {
        f"{library['internal_api']} {library.get('architecture', '')}, "
        f"{library['num_threads']} threads"
        for library in libraries
    }
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return (
        f"{cpu}, {get_cpu_count()} cores; {'; '.join(sorted(blas))}; "
        f"LONGAXIS_KERNELS={os.environ.get('LONGAXIS_KERNELS', 'auto')}. "
        f"Memory {measure_memory_rate() / 1e9:.0f} GB/s; syrk {measure_syrk_rate('f8') / 1e9:.0f} "
        f"GFLOP/s in float64 and {measure_syrk_rate('f4') / 1e9:.0f} in float32. "
        f"{', '.join(versions)}."
    )
