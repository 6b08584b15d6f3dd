"""Hatch build hook: compile the kernels for this architecture, and add them to the wheel.

If they cannot be built, the wheel is pure Python and longaxis runs on BLAS. LONGAXIS_KERNELS=off
skips them. LONGAXIS_KERNELS=<target> builds that target only, and makes a failure an error.
"""

import os
import platform
import re
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE_ROOT = Path(__file__).with_name("src")
sys.path.insert(0, os.fspath(SOURCE_ROOT))

from longaxis._backends.cpu.kernels import abi  # noqa: E402
from longaxis._backends.cpu.kernels.source import build  # noqa: E402

NUMBA_REQUIREMENT = "numba>=0.68.1"
LINKER_REQUIREMENT = "ziglang>=0.17.1"
# Where Numba publishes wheels. Elsewhere pip would try to build LLVM, and fail the installation.
NUMBA_MAX_PYTHON = 3, 15
NUMBA_PLATFORMS = {
    ("linux", "x86_64"),
    ("linux", "aarch64"),
    ("darwin", "aarch64"),
    ("win32", "x86_64"),
}
ARCHITECTURE_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}


def get_architecture() -> str:
    machine = platform.machine().lower()
    return ARCHITECTURE_ALIASES.get(machine, machine)


def has_numba_wheel() -> bool:
    return (
        (sys.platform, get_architecture()) in NUMBA_PLATFORMS
        and sys.implementation.name == "cpython"
        and sys.version_info[:2] <= NUMBA_MAX_PYTHON
        and sys.maxsize > 2**32
        and (sys.platform != "linux" or platform.libc_ver()[0] == "glibc")
    )


def select_targets(setting: str) -> list[str]:
    """Return the targets to build for a value of LONGAXIS_KERNELS."""
    names = [name for name, t in abi.TARGETS.items() if t.architecture == get_architecture()]
    if setting in names:
        return [setting]
    if setting not in ("auto", "off"):
        choices = ", ".join(["auto", "off", *names])
        raise ValueError(f"LONGAXIS_KERNELS={setting} must be one of: {choices}.")
    return names if setting == "auto" and has_numba_wheel() else []


def get_platform_tag() -> str:
    if sys.platform == "darwin":
        # A universal2 interpreter would claim both architectures.
        return "macosx_11_0_arm64" if get_architecture() == "aarch64" else "macosx_11_0_x86_64"
    return re.sub(r"\W", "_", sysconfig.get_platform())


class KernelBuildHook(BuildHookInterface):
    @property
    def setting(self) -> str:
        return os.environ.get("LONGAXIS_KERNELS") or "auto"

    def dependencies(self) -> list[str]:
        if not select_targets(self.setting):
            return []
        return [NUMBA_REQUIREMENT, *([] if build.find_system_linker() else [LINKER_REQUIREMENT])]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Libraries in the source tree are reused by later builds.
        output_directory = abi.LIBRARY_DIRECTORY
        if version != "editable" and not os.access(output_directory.parent, os.W_OK):
            self.temporary_directory = tempfile.TemporaryDirectory()
            output_directory = Path(self.temporary_directory.name)
        try:
            paths = build.build_libraries(select_targets(self.setting), output_directory)
        except OSError as error:
            if self.setting != "auto":
                raise
            self.app.display_warning(f"longaxis will run on BLAS, without its kernels: {error}")
            return
        if not paths:
            return
        if version == "editable":
            # The loader rebuilds the library after the kernel source changes.
            build_data["dependencies"] += self.dependencies()
            return
        wheel_directory = abi.LIBRARY_DIRECTORY.relative_to(SOURCE_ROOT).as_posix()
        for path in paths:
            build_data["force_include"][os.fspath(path)] = f"{wheel_directory}/{path.name}"
        # The library does not use Python's C API, so one wheel serves every Python version.
        build_data["pure_python"], build_data["tag"] = False, f"py3-none-{get_platform_tag()}"
