"""Queues of work, which take turns on the worker's one thread for calls.

No request waits for company. A batch is whatever arrived while the last call ran, so an idle server
answers at once and a busy one batches more.

A call runs on the thread, so that the event loop goes on. But handing it over costs more than a
small model takes, so a call of a size that was quick last time runs on the loop itself.
"""

import asyncio
import statistics
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import NamedTuple, TypeAlias

from fusion_backend.graph import Array
from fusion_backend.serving.costs import Cost
from fusion_backend.serving.exchange import Exchange
from fusion_backend.serving.metrics import Counters
from fusion_backend.serving.refusal import Refusal

REMEMBERED = 4096  # sets of shapes

_QUICK = 0.003  # seconds for which a call may hold up the event loop
_TICK = 0.01  # seconds between looks at the deadlines, while a call is on the thread
_AWAKE = 0.001  # seconds between the loop's sleeps, under overload
_TIMED_CALLS = range(3, 8)  # whose median is the pace, so that one stall does not set it
_HURRY_SECONDS = 1.0  # for which a sign of overload holds

Answer: TypeAlias = Sequence[Array]
Outcomes: TypeAlias = Sequence[Answer | Refusal]
_Timed: TypeAlias = tuple[Outcomes, float]


class Form(NamedTuple):
    """What follows from a request's shapes."""

    kind: Hashable  # equal for requests that may share a call, and None for one that may not
    rows: int
    input_bytes: int
    cost: Cost


@dataclass(eq=False, slots=True)
class Job:
    tensors: list[Array]
    form: Form
    exchange: Exchange
    future: "asyncio.Future[Answer]"
    work: int  # that is left
    rows_done: int = 0
    parts: list[Answer] = field(default_factory=list)  # the outputs for those rows

    def end(self, outcome: Answer | Refusal) -> None:
        if self.future.done():
            return
        if isinstance(outcome, Refusal):
            self.future.set_exception(outcome)
        else:
            self.future.set_result(outcome)


class Call(NamedTuple):
    jobs: list[Job]
    work: int
    size: Hashable  # equal for calls that take about as long, and None if it is never quick
    run: Callable[[], Outcomes]  # which never raises, and gives an outcome for each job


class Scheduler:
    """One long call at a time, so that a worker keeps to its share of the cores."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "fusion-call")
        self._calls: list[Future[_Timed]] = []  # the latest, if there has been one
        self._overloaded_until = 0.0
        self.active: set[Lane] = set()
        self._holder: Lane | None = None
        self._next: deque[Lane] = deque()
        self._timer: asyncio.TimerHandle | None = None

    def take_turn(self, lane: "Lane") -> bool:
        """If the thread is taken, the lane's `advance` is called when its turn has come."""
        if self._holder not in (None, lane):
            self._next.append(lane)
            return False
        self._holder = lane
        self._timer = self._timer or asyncio.get_running_loop().call_later(_TICK, self._tick)
        return True

    def end_turn(self, lane: "Lane") -> None:
        if self._holder is not lane:
            return
        self._holder = self._next.popleft() if self._next else None
        if self._holder:
            self._holder.advance(since=monotonic())
        elif self._timer:
            self._calls = []
            self._timer.cancel()
            self._timer = None

    def run(self, call: Call) -> "asyncio.Future[_Timed]":
        self._calls = [self._thread.submit(_timed, call)]
        return asyncio.wrap_future(self._calls[0])

    def note_overload(self) -> None:
        self._overloaded_until = monotonic() + _HURRY_SECONDS

    def _tick(self) -> None:
        """One timer for all deadlines, as one for each request would cost more than its call."""
        for lane in self.active:
            lane.drop_unwanted()
        seconds = _TICK
        if monotonic() < self._overloaded_until:
            # Each request that woke the loop would find cold caches, and take them from the call.
            # So the loop sleeps, until the call ends at most, and then reads many at once.
            wait(self._calls, _TICK)
            seconds = _AWAKE
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick)


class Lane(ABC):
    """A queue with at most one call under way. A job stays in it until it has ended."""

    def __init__(self, scheduler: Scheduler, counters: Counters) -> None:
        self._scheduler, self._counters = scheduler, counters
        self.jobs: list[Job] = []
        self.waiting = 0  # jobs that are in no call
        self._running: list[Job] = []
        self._work = 0
        self._paces: deque[float] = deque(maxlen=_TIMED_CALLS[-1])
        self.pace = 0.0  # seconds for a unit of work, once that is known
        self._call_seconds = 0.0  # of the last call
        self._quick: set[Hashable] = set()
        self._hurry_until = 0.0

    @abstractmethod
    def _next_call(self, jobs: list[Job]) -> Call:
        """For the first of the jobs, and perhaps for others."""

    @abstractmethod
    def _deliver(self, job: Job, outcome: Answer | Refusal) -> None: ...

    def _is_worth_gathering(self) -> bool:
        return False

    def seconds_to_finish(self, work: int, call_work: int) -> float:
        """For a job that came now. Each other lane has a turn after each of this one's calls."""
        work += self._work
        seconds, calls = work * self.pace, 1 + work // call_work
        for other in self._scheduler.active:
            if other is not self:
                seconds += min(other._work * other.pace, calls * other._call_seconds)
        return seconds

    def add(self, job: Job) -> None:
        self.jobs.append(job)
        self._work += job.work
        self.waiting += 1
        self._counters.add_queued(1)
        if self not in self._scheduler.active:
            self._scheduler.active.add(self)
            asyncio.get_running_loop().call_soon(self._gather, 0, monotonic())

    def _gather(self, seen: int, since: float) -> None:
        """Let the loop read the requests that have already arrived. That takes no waiting."""
        if seen < len(self.jobs) and self._is_worth_gathering():
            asyncio.get_running_loop().call_soon(self._gather, len(self.jobs), since)
        else:
            self.advance(since)

    def advance(self, since: float) -> None:
        """Start the next call. Its time counts from `since`, so that the loop's share is in it."""
        scheduler = self._scheduler
        self.drop_unwanted()
        self._drop_hopeless()
        if not self.jobs:
            scheduler.active.discard(self)
            scheduler.end_turn(self)
            return
        # Where clients wait less long than the queue is, the oldest would all leave in their call.
        call = self._next_call(self.jobs[::-1] if since < self._hurry_until else self.jobs)
        if call.size in self._quick:
            self._finish(call, since, *_timed(call))
        elif scheduler.take_turn(self):
            self._running = call.jobs
            self._recount()
            running = scheduler.run(call)
            running.add_done_callback(lambda _: self._finish(call, since, *running.result()))

    def _finish(self, call: Call, since: float, outcomes: Outcomes, cpu_seconds: float) -> None:
        now = monotonic()
        self._note(call, now - since, cpu_seconds)
        for job, outcome in zip(call.jobs, outcomes, strict=True):
            self._deliver(job, outcome)
        self._running = []
        self._recount()
        if self.jobs:
            asyncio.get_running_loop().call_soon(self._gather, 0, now)
        else:
            self._scheduler.active.discard(self)
        self._scheduler.end_turn(self)

    def _note(self, call: Call, seconds: float, cpu_seconds: float) -> None:
        self._call_seconds = seconds
        self._paces.append(seconds / call.work)
        if len(self._paces) in _TIMED_CALLS:
            self.pace = statistics.median_low(self._paces)
        if cpu_seconds > _QUICK:
            self._quick.discard(call.size)
        elif call.size is not None:
            if len(self._quick) >= REMEMBERED:
                self._quick.clear()
            self._quick.add(call.size)

    def drop_unwanted(self) -> None:
        """End the jobs that are late, or whose client has left."""
        now, has_ended = monotonic(), False
        for job in self.jobs:
            if job.exchange.deadline < now or job.exchange.has_left() or job.future.done():
                has_ended = True
                if job.exchange.deadline >= now and job not in self._running:
                    self._hurry_until = now + _HURRY_SECONDS
                    self._scheduler.note_overload()
                try:
                    job.exchange.check()
                except Refusal as refusal:
                    job.end(refusal.with_traceback(None))
        if has_ended:
            self._recount()

    def _drop_hopeless(self) -> None:
        """Once the pace has fallen, the oldest would expire in their call, time after time."""
        end = monotonic() + self._call_seconds
        if (
            self.pace
            and self.jobs
            and self.jobs[0].exchange.deadline < end < self.jobs[-1].exchange.deadline
        ):
            for job in self.jobs:
                if job.exchange.deadline < end:
                    job.end(Refusal(429, "the server is overloaded, and its answer would be late"))
            self._recount()

    def _recount(self) -> None:
        self.jobs = [job for job in self.jobs if not job.future.done()]
        self._work = sum([job.work for job in self.jobs])
        waiting = len(self.jobs) - sum([not job.future.done() for job in self._running])
        self._counters.add_queued(waiting - self.waiting)
        self.waiting = waiting


def _timed(call: Call) -> _Timed:
    start = thread_time()  # which a pause of the whole process does not count in
    return call.run(), thread_time() - start
