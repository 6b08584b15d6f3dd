"""What the compiled library and its callers must agree on.

The build hook imports this module before NumPy is installed, so it uses the standard library only.
"""

import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

SOURCE_DIRECTORY = Path(__file__).with_name("source")
LIBRARY_DIRECTORY = Path(__file__).with_name("lib")
LIBRARY_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")

CACHE_LINE_BYTES = 64
FLOAT64_LANES = CACHE_LINE_BYTES // 8
# Dense products take this many vectors at a time, so that their scores stay in the cache.
MAX_GROUP_COLUMNS = 128
# A float32 sum of equal terms, such as counts or indicators, rounds in the same direction at every
# step. Sparse kernels therefore flush a partial sum after about this many terms.
MAX_SUM_LENGTH = 2048
# Imputation stops at this residual norm, relative to the norm of the standardized row.
IMPUTATION_TOLERANCE = 1e-13

# Dtypes are a NumPy kind and item size. Callers convert whatever these lists lack.
FLOAT_DTYPES = "f4", "f8"
INDEX_DTYPES = "i4", "i8"
# (storage dtype, compute dtype) of a dense matrix.
DENSE_DTYPES = (
    *((storage, "f4") for storage in ("f2", "f4", "i1", "u1")),
    *((storage, "f8") for storage in ("f2", "f4", "f8", "i1", "u1", "i2", "u2", "i4", "i8")),
)
# (storage dtype, compute dtype) of the values of a sparse matrix.
SPARSE_DTYPES = ("f4", "f4"), ("f4", "f8"), ("f8", "f8"), ("i8", "f8")
# (column dtype, output dtype) of a data frame.
COLUMN_DTYPES = (
    *((column, "f8") for column in ("f4", "f8", "b1", "i1", "u1", "i2", "i4", "i8")),
    *((column, "f4") for column in ("f4", "b1", "i1", "u1")),
    *((column, column) for column in ("i1", "u1", "i2", "i4", "i8")),
    ("b1", "u1"),
    ("b1", "i8"),
)


class Target(NamedTuple):
    """An instruction set that has its own library, and the blocking that suits its CPUs."""

    architecture: str
    cpu_features: tuple[str, ...]
    """NumPy's names of the features that the CPU must have."""
    llvm_cpu: str
    llvm_features: str
    register_bytes: int
    tile_rows: int
    """Rows of a floating-point register tile."""
    integer_tile_rows: int
    tile_bytes: int
    """The width of a register tile, and so of a packed panel."""
    panel_depth: int
    """Rows per floating-point panel, such that the panels of one tile fit the L1 cache."""
    l2_block_bytes: int
    """Packed operands that stay in the L2 cache while the others stream past."""
    has_integer_products: bool


# In order of preference.
TARGETS = {
    "x86-64-v4-vnni": Target(
        architecture="x86_64",
        cpu_features=("AVX512_SKX", "AVX512VNNI"),
        llvm_cpu="x86-64-v4",
        llvm_features="+avx512vnni,+fast-dpwssd",
        register_bytes=64,
        tile_rows=8,
        integer_tile_rows=8,
        tile_bytes=128,
        panel_depth=256,
        l2_block_bytes=2**19,
        has_integer_products=True,
    ),
    # Of 16 registers, a float tile takes 12 accumulators, 2 operands and 2 broadcasts. An integer
    # tile has fewer rows because vpmaddwd needs temporaries. Six rows can span two panels, so
    # three panels must fit the L1 cache.
    "x86-64-v3": Target(
        architecture="x86_64",
        cpu_features=("AVX2", "FMA3", "F16C"),
        llvm_cpu="x86-64-v3",
        llvm_features="",
        register_bytes=32,
        tile_rows=6,
        integer_tile_rows=4,
        tile_bytes=64,
        panel_depth=128,
        l2_block_bytes=3 * 2**16,
        has_integer_products=True,
    ),
    "aarch64": Target(
        architecture="aarch64",
        cpu_features=("ASIMD",),
        llvm_cpu="generic",
        llvm_features="+neon",
        register_bytes=16,
        tile_rows=4,
        integer_tile_rows=4,
        tile_bytes=64,
        panel_depth=256,
        l2_block_bytes=2**19,
        has_integer_products=False,
    ),
}


def format_symbol(kernel_name: str, parameter_types: Iterable[tuple[str, int]]) -> str:
    """Return the exported name of one signature, from each parameter's (dtype, ndim).

    A call with other argument types therefore fails to resolve instead of misreading memory.
    """
    return "_".join([kernel_name, *(f"{dtype}x{ndim}" for dtype, ndim in parameter_types)])


def compute_source_digest() -> str:
    """Return a checksum of the files that determine the machine code."""
    paths = Path(__file__), *sorted(SOURCE_DIRECTORY.glob("*.py"))
    return f"{zlib.crc32(b''.join(map(Path.read_bytes, paths))):08x}"


def format_library_name(target_name: str, digest: str) -> str:
    """Return a library's file name. With `digest` "*" it is a glob pattern."""
    return f"{target_name}.{digest}{LIBRARY_SUFFIX}"
