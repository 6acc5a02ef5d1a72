"""The limits that Linux's control groups put on this process, as in a container or a batch job.

A limit on any group above the process's own holds too. Versions 1 and 2 may both be mounted.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROCESS = Path("/proc/self")

# The limit, the use, and the lines of memory.stat that count cached files.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)
# Between them they hold a quota and its period.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def memory_left(own: int) -> float:
    """In bytes. `own` is this process's use, which stands for a group's where that is not told."""
    left = math.inf
    for group in _groups("memory"):
        for limit_file, use_file, cached in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version's file, or "max"
                limit = int((group / limit_file).read_text())
                left = min(left, max(limit - _used(group, use_file, cached, own), 0))
    return left


def cpu_quota() -> float:
    """In cores."""
    cores = math.inf
    for group in _groups("cpu"):
        for files in _CPU_FILES:
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / x).read_text() for x in files).split())
                if quota > 0:  # version 1 writes -1 for none
                    cores = min(cores, quota / period)
    return cores


def _used(group: Path, file: str, cached: tuple[str, ...], own: int) -> int:
    """By all the group's processes. The kernel drops cached files before it ends any of them."""
    try:
        counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        return int((group / file).read_text()) - sum(int(counts.get(x, 0)) for x in cached)
    except OSError:
        return own


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of those above it, as far up as they are mounted."""
    try:
        memberships, mounts = (
            (PROCESS / name).read_text(errors="replace").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return
    paths: dict[str, Path] = {}  # by controller. Version 2 has one hierarchy, and names none.
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for mount, _, system in (line.partition(" - ") for line in mounts):
        kind, *_, options = system.split()
        if kind == "cgroup2":
            own = paths.get("")
        elif kind == "cgroup" and controller in options.split(","):
            own = paths.get(controller)
        else:
            continue
        root, folder = mount.split()[3:5]  # a container mounts only its own part of the hierarchy
        inner = own.relative_to(root) if own and own.is_relative_to(root) else Path()
        yield from (folder / each for each in (inner, *inner.parents))
