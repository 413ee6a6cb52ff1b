import os

import pytest
import torch

from fusion_backend.runtime import cpus


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, [1]),
        ("0::/outside/the/namespace", {"cpu.max": "400000 100000"}, [4]),
        (
            "5:memory:/x\n4:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [3],
        ),
        (
            "4:cpuacct,cpu:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [2],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("", {}, []),
    ],
)
def test_quotas_of_both_kinds_of_control_group(tmp_path, groups, files, expected):
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and f"{text}\n")
    assert list(cpus.quotas(tmp_path)) == expected


def test_threads_follow_torch_the_affinity_and_the_quota(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(cpus, "quotas", list)
    assert [cpus.thread_count(n) for n in (None, 3, 64)] == [12, 3, 16]
    monkeypatch.setattr(cpus, "quotas", lambda: [8, 4])
    assert [cpus.thread_count(n) for n in (None, 3, 64)] == [4, 3, 4]
