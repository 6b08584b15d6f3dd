"""Report how this installation computes."""

import importlib.util
import platform
from importlib import metadata

import numpy as np
from threadpoolctl import threadpool_info

from longaxis._backends.cpu.kernels.loader import load_library
from longaxis._backends.threads import get_thread_count


def show_config() -> None:
    """Print the kernel target, the BLAS libraries, the thread count and the GPUs in use.

    If the compiled kernels are not in use, the report gives the reason. Include the report when
    you file a bug or publish a timing.

    Examples
    --------
    >>> import longaxis
    >>> longaxis.show_config()  # doctest: +ELLIPSIS
    longaxis: ...
    kernels:  ...
    BLAS:     ...
    threads:  ...
    GPU:      ...
    """
    target_name, _, reason = load_library()
    report = {
        "longaxis": _get_version("longaxis"),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "packages": ", ".join(
            f"{name} {_get_version(name)}" for name in ("numpy", "scipy", "scikit-learn")
        ),
        "kernels": target_name or f"none, using BLAS ({reason})",
        "BLAS": _describe_blas(),
        "threads": get_thread_count(),
        "GPU": _describe_gpus(),
    }
    for label, value in report.items():
        print(f"{label + ':':<10}{value}")


def _get_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _describe_blas() -> str:
    descriptions = [
        " ".join(filter(None, map(library.get, ("internal_api", "version", "architecture"))))
        for library in threadpool_info()
        if library["user_api"] == "blas"
    ]
    # threadpoolctl does not detect Apple's Accelerate.
    return (
        ", ".join(dict.fromkeys(descriptions))
        or np.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"]
    )


def _describe_gpus() -> str:
    if importlib.util.find_spec("torch") is None:
        return "none (PyTorch is not installed)"
    import torch

    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = ", ".join(f"{d.name} with {d.total_memory / 2**30:.0f} GiB" for d in devices)
    return f"{names or 'none'} (PyTorch {torch.__version__})"
