"""The CPU and memory that this process may use, including a container's limits."""

import math
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")


def _read_fields(root: Path, *names: str) -> list[str]:
    """Return the whitespace-separated fields of those control group files that exist."""
    paths = (root / name for name in names)
    return [field for path in paths if path.is_file() for field in path.read_text().split()]


def get_cpu_quota(root: Path = CGROUP_ROOT) -> float:
    """Return the control group's CPU quota in cores, rounded up, or infinity without one."""
    fields = _read_fields(root, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(fields) < 2 or not fields[0].isdigit():
        return math.inf
    return math.ceil(int(fields[0]) / int(fields[1]))


def get_free_memory(root: Path = CGROUP_ROOT) -> int:
    """Return the bytes that can be allocated within both the machine and the control group."""
    import psutil

    free_bytes: int = psutil.virtual_memory().available
    limit = _read_fields(root, "memory.max", "memory/memory.limit_in_bytes")
    if not (limit and limit[0].isdigit()):
        return free_bytes
    # The group's page cache is reclaimed on demand, so only anonymous memory counts as used.
    fields = _read_fields(root, "memory.stat", "memory/memory.stat")
    statistics = dict(zip(fields[::2], fields[1::2], strict=True))
    used_bytes = int(statistics.get("anon") or statistics.get("total_rss") or 0)
    return min(free_bytes, int(limit[0]) - used_bytes)
