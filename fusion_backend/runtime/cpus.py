"""How many threads this process can keep busy."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from fusion_backend import native


def thread_count(requested: int | None = None) -> int:
    # Another thread may be half way through importing torch.
    wanted = requested or getattr(sys.modules.get("torch"), "get_num_threads", native.max_threads)()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(wanted, allowed or 1, native.thread_limit(), *quotas()))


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
        for folder in (mount / controllers / part for part in (group, *group.parents)):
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
