"""Limits of memory and CPU, in trees of files laid out as the kernel's are."""

import math

import pytest

from nnprec.engine import cgroups
from nnprec.engine.executor import thread_count
from nnprec.engine.memory import free_bytes

MB = 10**6
V2 = "30 23 0:26 {root} {at}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "31 23 0:27 {root} {at}/memory rw - cgroup cgroup rw,memory\n"
    "32 23 0:28 {root} {at}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "33 23 0:29 {root} {at}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
)
NO_LIMIT = 9223372036854771712  # as version 1 writes it


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS", tmp_path)
    monkeypatch.delenv("NNPREC_MEMORY", raising=False)
    monkeypatch.delenv("NNPREC_THREADS", raising=False)

    def lay_out(mounts, memberships, files, root="/"):
        own = {"mountinfo": mounts.format(root=root, at=tmp_path), "cgroup": memberships}
        for name, text in (own | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")

    return lay_out


@pytest.mark.parametrize("limited", ["v2", "v2/jobs", "v2/jobs/a:b"])
def test_a_limit_at_any_level_of_version_2(system, limited):
    files = {f"{group}/memory.max": "max" for group in ("v2/jobs", "v2/jobs/a:b")}
    files |= {"v2/other/memory.max": MB, f"{limited}/memory.max": 300 * MB}
    system(V2, "0::/jobs/a:b", files | {f"{limited}/cpu.max": "150000 100000"})
    assert (cgroups.memory_left(100 * MB), cgroups.cpu_quota()) == (200 * MB, 1.5)


@pytest.mark.parametrize(("root", "folder"), [("/", "/docker/7f"), ("/docker/7f", ""), ("/x", "")])
def test_version_1_on_a_host_and_in_a_container(system, root, folder):
    files = {
        "memory/memory.limit_in_bytes": NO_LIMIT,
        f"memory{folder}/memory.limit_in_bytes": 300 * MB,
        f"memory{folder}/memory.usage_in_bytes": 290 * MB,
        f"memory{folder}/memory.stat": f"inactive_file 0\ntotal_inactive_file {200 * MB}",
        f"cpu,cpuacct{folder}/cpu.cfs_quota_us": 25_000,
        f"cpu,cpuacct{folder}/cpu.cfs_period_us": 50_000,
    }
    memberships = "5:memory:/docker/7f\n4:cpuset:/\n3:cpu,cpuacct:/docker/7f\n0::/"
    system(V1 + V2, memberships, files, root)
    assert (free_bytes(), thread_count()) == (210 * MB, 1)


def test_other_processes_in_a_group_above_count_and_cached_files_do_not(system):
    files = {
        "v2/pod/app/memory.max": 400 * MB,
        "v2/pod/memory.max": 900 * MB,
        "v2/pod/memory.current": 890 * MB,
        "v2/pod/memory.stat": f"anon {740 * MB}\nactive_file {100 * MB}\ninactive_file {50 * MB}",
    }
    system(V2, "0::/pod/app", files)
    assert cgroups.memory_left(MB) == 160 * MB


@pytest.mark.parametrize(("quota", "threads"), [("max", 8), (50, 1), (250, 3), (6400, 8)])
def test_threads_under_a_quota(system, monkeypatch, quota, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    system(V2, "0::/", {"v2/cpu.max": f"{quota} 100"})
    assert thread_count() == threads


def test_no_limit(system):
    assert cgroups.memory_left(MB) == cgroups.cpu_quota() == math.inf  # no such files at all
    files = {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100_000}
    system(V1, "3:cpu,cpuacct:/", files)
    assert cgroups.memory_left(MB) == cgroups.cpu_quota() == math.inf
