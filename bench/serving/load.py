"""Clients that post bodies to one route, and note the status and the time of each."""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

import aiohttp

_JSON = {"Content-Type": "application/json"}


class Outcome(NamedTuple):
    status: int  # 0 if the client gave up
    ended: float  # seconds from the start of the run
    seconds: float


class Load:
    """Requests start for `seconds`, and each is then waited for, up to `patience`."""

    def __init__(self, url: str, bodies: Sequence[str], seconds: float, patience: float = 60):
        self._url, self._bodies = url, itertools.cycle(bodies)
        self._seconds, self._timeout = seconds, aiohttp.ClientTimeout(patience)
        self._outcomes: list[Outcome] = []

    async def closed(self, connections: int) -> list[Outcome]:
        """Each connection sends its next request when it has an answer."""

        async def keep_asking() -> None:
            while (now := time.perf_counter()) < self._start + self._seconds:
                await self._post(session, now)

        async with self._session() as session:
            await asyncio.gather(*(keep_asking() for _ in range(connections)))
        return self._outcomes

    async def open(self, rate: float) -> list[Outcome]:
        """Requests come at random times, whatever the server does, and are timed from then."""
        rng = random.Random(0)
        async with self._session() as session, asyncio.TaskGroup() as tasks:
            due = self._start
            while (due := due + rng.expovariate(rate)) < self._start + self._seconds:
                await asyncio.sleep(due - time.perf_counter())
                tasks.create_task(self._post(session, due))
        return self._outcomes

    def _session(self) -> aiohttp.ClientSession:
        self._start = time.perf_counter()
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=self._timeout)

    async def _post(self, session: aiohttp.ClientSession, due: float) -> None:
        try:
            async with session.post(self._url, data=next(self._bodies), headers=_JSON) as reply:
                await reply.read()
                status = reply.status
        except TimeoutError:
            status = 0
        now = time.perf_counter()
        self._outcomes.append(Outcome(status, now - self._start, now - due))
