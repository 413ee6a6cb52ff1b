"""Load on two workers, with every answer checked, while the model's file is changed under them."""

import asyncio
import itertools
import os
import re
import statistics
from collections import Counter
from pathlib import Path
from time import monotonic

import numpy as np

from bench.serving import servers, workload

_SWAP_SECONDS = 10
_MOST_GROWTH = 0.05


def run(folder: Path, seconds: int, rate: int) -> None:
    served = folder / "widedeep.fused"
    versions, answers = [], []
    for seed in (1, 0):
        answers.insert(0, workload.make(seed, served)[1])
        versions.insert(0, served.read_bytes())
    with servers.ours(served, sorted(os.sched_getaffinity(0)), workers=2) as server:
        soak = _Soak(server, np.stack(answers), monotonic() + seconds)
        asyncio.run(soak.run(served, versions, rate))
    soak.conclude()


class _Soak:
    def __init__(self, server: servers.Server, answers: np.ndarray, end: float) -> None:
        self._server, self._answers, self._end = server, answers, end
        self._counts: Counter[str] = Counter()
        self._latest = [0] * workload.CONNECTIONS  # the version that last answered each
        self._memory: list[float] = []

    async def run(self, served: Path, versions: list[bytes], rate: int) -> None:
        clients = (self._ask(n, workload.CONNECTIONS / rate) for n in range(workload.CONNECTIONS))
        await asyncio.gather(self._swap(served, versions), *clients)

    async def _ask(self, client: int, interval: float) -> None:
        """A connection that is lost ends the soak, with its error."""
        reader, writer = await asyncio.open_connection(servers.HOST, self._server.port)
        for number in itertools.count(client, workload.CONNECTIONS):
            if (start := monotonic()) > self._end:
                break
            body = workload.BODIES[row := number % len(workload.BODIES)]
            head = f"POST {workload.ROUTE} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}"
            writer.write(f"{head}\r\n\r\n{body}".encode())
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            reply = await reader.readexactly(int(re.findall(r"content-length: (\d+)", head)[0]))
            if head.startswith("HTTP/1.1 200"):
                errors = abs(self._answers[:, row] - workload.values_in(reply)).max(1)
                self._counts["right" if errors.min() < workload.TOLERANCE else "wrong"] += 1
                self._latest[client] = int(errors.argmin())
            else:
                self._counts["failed"] += 1
            await asyncio.sleep(start + interval - monotonic())
        writer.close()

    async def _swap(self, served: Path, versions: list[bytes]) -> None:
        """By turns: a rename, a write in place, and half a file, which must change nothing."""
        current = 0
        for way in itertools.cycle(("renamed", "overwritten", "broken")):
            if monotonic() + _SWAP_SECONDS > self._end:
                return
            content = versions[1 - current]
            target = served.with_suffix(".new") if way == "renamed" else served
            await asyncio.to_thread(
                target.write_bytes, content[: len(content) // 2] if way == "broken" else content
            )
            target.replace(served)
            current = current if way == "broken" else 1 - current
            await asyncio.sleep(_SWAP_SECONDS)
            self._counts[way if set(self._latest) == {current} else "missed swaps"] += 1
            self._memory.append(await asyncio.to_thread(self._server.memory_mb))

    def conclude(self) -> None:
        faults = {name: self._counts[name] for name in ("failed", "wrong", "missed swaps")}
        print(", ".join(f"{count:,} {name}" for name, count in {**self._counts, **faults}.items()))
        print("PSS after each change, MB:", *(f"{size:.0f}" for size in self._memory))
        if any(faults.values()):
            raise SystemExit("the soak failed")
        if quarter := len(self._memory) // 4:  # the first is left out, as the server settles
            early = statistics.median(self._memory[quarter : 2 * quarter])
            late = statistics.median(self._memory[-quarter:])
            print(f"median of the second quarter {early:.1f} MB, and of the last {late:.1f} MB")
            if late > early * (1 + _MOST_GROWTH):
                raise SystemExit("memory grew")
