"""Compile the kernel modules in parallel subprocesses, and link one library per target.

The build hook imports this module before Numba is installed, so it uses the standard library only.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from longaxis._backends.cpu.kernels import abi

# Slowest first, which balances the workers.
KERNEL_MODULES = "dense", "sparse", "tridiagonal", "imputation"
# On Linux the few C functions that LLVM calls are resolved against the interpreter's C library,
# so the result depends on no glibc version.
LINKER_FLAGS = ("-shared", "-nostdlib") if sys.platform == "linux" else ("-shared",)


class BuildError(OSError):
    """The compiler or the linker failed."""


def find_system_linker() -> list[str] | None:
    """Return the command of a C compiler that can link a shared library, or None."""
    command = shlex.split(os.environ.get("CC") or "cc", posix=os.name == "posix")
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "probe.c")
        source.write_text("int probe;\n")
        try:
            _run_command([*command, *LINKER_FLAGS, "-o", source.with_suffix(".out"), source])
        except OSError:
            return None
    return command


def build_libraries(target_names: Sequence[str], output_directory: Path) -> list[Path]:
    """Return the path of each target's library, building those that are missing or outdated."""
    digest = abi.compute_source_digest()
    paths = {
        name: output_directory / abi.format_library_name(name, digest) for name in target_names
    }
    if outdated := [name for name, path in paths.items() if not path.exists()]:
        linker = find_system_linker() or [sys.executable, "-m", "ziglang", "cc"]
        output_directory.mkdir(parents=True, exist_ok=True)
        # Linking beside the destination makes the final rename atomic.
        with tempfile.TemporaryDirectory(dir=output_directory) as directory:
            for name, objects in compile_objects(outdated, Path(directory)).items():
                linked = Path(directory, paths[name].name)
                _run_command([*linker, *LINKER_FLAGS, "-o", linked, *objects])
                linked.replace(paths[name])
                for path in output_directory.glob(abi.format_library_name(name, "*")):
                    if path != paths[name]:
                        path.unlink(missing_ok=True)
    return list(paths.values())


def compile_objects(target_names: Sequence[str], output_directory: Path) -> dict[str, list[Path]]:
    """Compile every kernel module for each target, and return each target's object files."""
    # A user's settings, such as NUMBA_DISABLE_JIT, must not change the machine code.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    import_root = os.fspath(Path(__file__).parents[__name__.count(".")])
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [import_root, environment.get("PYTHONPATH")])
    )
    # Numba would optimize a function again for each of its callers. `compiler` does it once.
    environment["NUMBA_OPT"] = "0"

    def compile_module(job: tuple[str, str]) -> Path:
        target_name, module_name = job
        path = output_directory / f"{target_name}.{module_name}.o"
        command = sys.executable, "-m", f"{__package__}.compiler", module_name, path
        _run_command(command, environment | {"LONGAXIS_BUILD_TARGET": target_name})
        return path

    jobs = [(name, module) for module in KERNEL_MODULES for name in target_names]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        paths = list(pool.map(compile_module, jobs))
    return {name: paths[i :: len(target_names)] for i, name in enumerate(target_names)}


def _run_command(command: Sequence[str | Path], environment: dict[str, str] | None = None) -> None:
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise BuildError(
            f"{shlex.join(map(str, command))} exited with status {result.returncode}:\n"
            f"{result.stderr.strip()}"
        )
