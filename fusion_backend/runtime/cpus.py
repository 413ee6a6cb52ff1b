"""The cores that this process has, and how many threads it can keep busy on them."""

import itertools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from fusion_backend import native


def thread_count(requested: int | None = None) -> int:
    # Another thread may be half way through importing torch.
    wanted = requested or getattr(sys.modules.get("torch"), "get_num_threads", native.max_threads)()
    # OpenMP narrows this thread's affinity to one core if the environment tells it to pin threads.
    allowed = set(native.pinned_cpus()) or os.sched_getaffinity(0)
    return max(1, min(wanted, len(allowed), native.thread_limit(), *quotas()))


def take_share(index: int, count: int) -> None:
    """Move one of `count` forked workers to cores of its own, where OpenMP would pin all alike."""
    if count > 1 and (cpus := list(dict.fromkeys(native.pinned_cpus()))):
        start, stop = (len(cpus) * n // count for n in (index, index + 1))
        native.confine(cpus[start : max(stop, start + 1)])


def quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota of each control group that holds this process, in whole cores.

    It is rounded down: threads that wait for one another are all held up when one is throttled.
    """
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # Some systems list "cpuacct,cpu" and mount "cpu,cpuacct".
        names = dict.fromkeys(map(",".join, itertools.permutations(controllers.split(",")[:4])))
        for folder in (mount / name / part for name in names for part in (group, *group.parents)):
            limit = _read(folder / "cpu.max") or [
                *_read(folder / "cpu.cfs_quota_us"),
                *_read(folder / "cpu.cfs_period_us"),
            ]
            if len(limit) == 2 and all(word.isdigit() and int(word) for word in limit):
                yield max(1, math.floor(int(limit[0]) / int(limit[1])))


def _read(path: Path) -> list[str]:
    try:
        text = path.read_text()
    except OSError:
        return []
    return text.splitlines() if path.name == "cgroup" else text.split()
