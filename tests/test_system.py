import os

import pytest

from oblong import system

VERSION_2 = {
    "list": "0::/pod/job\n",
    "pod/cpu.max": "300000 100000",
    "pod/job/cpu.max": "max 100000",
    "pod/memory.max": "1000000",
    "pod/memory.current": "700000",
    "pod/memory.stat": "anon 1\ninactive_file 200000\n",
    "pod/job/memory.max": "max",
    "pod/job/memory.current": "5",
}
VERSION_1 = {
    "list": "4:cpu,cpuacct:/docker/a\n3:memory:/docker/a\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "300000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "1000000",
    "memory/memory.usage_in_bytes": "700000",
    "memory/memory.stat": "total_inactive_file 200000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_system_limits_follow_cgroups_affinity_and_local_ranks(tmp_path, monkeypatch, request, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system, "CGROUP_LIST", tmp_path / "list")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    system.get_cpu_quota.cache_clear()
    request.addfinalizer(system.get_cpu_quota.cache_clear)
    assert system.get_available_memory() == 500_000
    assert [system.get_default_worker_count(), system.get_default_worker_count(world_size=3)] == [3, 1]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert system.get_default_worker_count(world_size=3) == 3
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    assert system.get_default_worker_count() == 2
