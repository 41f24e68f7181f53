"""This machine's cores and memory, within the limits of the job or container."""

import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# glibc's mallopt parameters.
_FAST_BINS, _TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = 1, -1, -3, -4


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def is_amd() -> bool:
    with suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def ranks_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cores_per_rank() -> int:
    return max(1, cores() // ranks_on_node())


def memory() -> int:
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            limit = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):
                    path = Path("/sys/fs/cgroup", controllers, folder, limit)
                    limits.append(int(path.read_text()))
    return int(min(limits))


def peak_resident_bytes() -> int:
    # getrusage would report the launcher's peak where that is higher: it survives exec.
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return int(psutil.Process().memory_info().rss)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """glibc hands each large tensor back to the kernel, and the next step faults it in again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_FAST_BINS, 0)  # Their scraps keep freed neighbours from merging.
    try:
        yield
    finally:
        # Where glibc's own tuning ends up in a process that has freed large blocks.
        for parameter, value in (
            (_FAST_BINS, 128),
            (_MMAP_MAX, 2**16),
            (_MMAP_THRESHOLD, 2**25),
            (_TRIM_THRESHOLD, 2**26),
        ):
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


def launch_time() -> float:
    """When this process started, by `time.time()`."""
    return float(psutil.Process().create_time())
