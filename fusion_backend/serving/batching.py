"""One model's queue, and the calls that empty it.

No request waits for company. A batch is whatever arrived while the last call ran, so an idle server
answers at once and a busy one batches more.

A call runs on a thread, so that the event loop goes on. But handing it over costs more than a small
model takes, so a call whose shapes were quick last time runs on the loop itself.
"""

import asyncio
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor
from time import monotonic, thread_time
from typing import NamedTuple, TypeAlias

import numpy as np

from fusion_backend.graph import Array
from fusion_backend.serving.metrics import Counters
from fusion_backend.serving.model import Model
from fusion_backend.serving.refusal import Refusal, as_refusal, log
from fusion_backend.serving.settings import Settings

_QUICK = 0.003  # seconds for which a call may hold up the event loop
_TICK = 0.005  # seconds between looks at the deadlines, while a call is on the thread
_REMEMBERED = 4096  # sets of shapes


class _Form(NamedTuple):
    """What follows from a request's shapes."""

    kind: Hashable  # equal for requests that may share a call
    rows: int
    can_share: bool
    input_bytes: int
    peak_bytes: int


_Answer: TypeAlias = Sequence[Array]
_Call: TypeAlias = tuple[list[Array], _Form, float, "asyncio.Future[_Answer]"]
_Outcome: TypeAlias = tuple[Sequence[_Answer | Refusal], float]  # for each call, and the seconds


class Batcher:
    """All of it but `_run` belongs to the event loop."""

    def __init__(
        self, model: Model, settings: Settings, counters: Counters, executor: Executor
    ) -> None:
        self.model, self.counters = model, counters
        self._max_batch, self._executor = min(settings.max_batch, model.most_rows), executor
        self._max_queue, self._max_memory = settings.max_queue, settings.max_memory
        self._batches = model.why_unbatched is None
        self._forms: dict[Hashable, _Form] = {}
        self._quick: set[Hashable] = set()
        self._waiting: list[_Call] = []
        self._waiting_bytes = 0
        self._is_active = False

    def submit(self, tensors: list[Array], deadline: float) -> "asyncio.Future[_Answer]":
        """The model's outputs, or a Refusal. The deadline is on the clock of `monotonic`."""
        shapes = tuple([tensor.shape for tensor in tensors])
        form = self._forms.get(shapes) or self._admit(shapes, tensors)
        waiting_bytes = self._waiting_bytes + form.input_bytes
        if len(self._waiting) >= self._max_queue or waiting_bytes > self._max_memory:
            raise Refusal(429, f"the queue is full, with {len(self._waiting)} requests: try again")
        loop = asyncio.get_running_loop()
        future: asyncio.Future[_Answer] = loop.create_future()
        self._waiting.append((tensors, form, deadline, future))
        self._waiting_bytes = waiting_bytes
        if not self._is_active:
            self._is_active = True
            loop.call_soon(self._gather, 0)
        return future

    def _admit(self, shapes: tuple[tuple[int, ...], ...], tensors: list[Array]) -> _Form:
        """Check a request on its own: two that are wrong can add up to a batch that looks right."""
        if (peak := self.model.check(tensors)) > self._max_memory:
            given = zip(self.model.signature.inputs, shapes, strict=True)
            raise Refusal(
                413,
                f"input {', '.join(f'{spec.name!r} {list(shape)}' for spec, shape in given)} needs "
                f"a tensor of {peak >> 20} MB, past the limit of {self._max_memory >> 20} MB "
                "(16 times --max-body-mb): send it in parts",
            )
        rows = shapes[0][0] if shapes and shapes[0] else 1
        can_share = self._batches and rows > 0 and all(shape[:1] == (rows,) for shape in shapes)
        kind = (can_share, *(shape[1:] if can_share else shape for shape in shapes))
        if len(self._forms) >= _REMEMBERED:
            self._forms.clear()
        form = _Form(kind, rows, can_share, sum(x.nbytes for x in tensors), peak)
        self._forms[shapes] = form
        return form

    def _gather(self, seen: int) -> None:
        """Let the loop read the requests that have already arrived. That takes no waiting."""
        if seen < len(self._waiting) < min(self._max_batch, self._max_queue):
            asyncio.get_running_loop().call_soon(self._gather, len(self._waiting))
        else:
            self._advance()

    def _advance(self) -> None:
        batch, rows = self._take()
        if not batch:
            self._is_active = False
            return
        key = (batch[0][1].kind, rows)
        if key in self._quick:
            self._finish(batch, key, self._run(batch))
            return
        running = asyncio.get_running_loop().run_in_executor(self._executor, self._run, batch)
        running.add_done_callback(lambda _: self._finish(batch, key, running.result()))
        self._watch(batch, running)

    def _take(self) -> tuple[list[_Call], int]:
        """The oldest request, and those that fit into one call with it."""
        batch: list[_Call] = []
        rest: list[_Call] = []
        rows = peak = 0
        for call in _alive(self._waiting):
            form = call[1]
            if not batch or (
                form.can_share
                and form.kind == batch[0][1].kind
                and rows + form.rows <= self._max_batch
                and peak + form.peak_bytes <= self._max_memory
            ):
                batch.append(call)
                rows, peak = rows + form.rows, peak + form.peak_bytes
            else:
                rest.append(call)
        self._keep(rest)
        return batch, rows

    def _keep(self, calls: list[_Call]) -> None:
        self._waiting = calls
        self._waiting_bytes = sum([call[1].input_bytes for call in calls])
        self.counters.set_queued(len(calls))

    def _watch(self, batch: list[_Call], running: "asyncio.Future[_Outcome]") -> None:
        """One timer for all deadlines, as one for each request would cost more than its call."""
        if not running.done():
            self._keep(_alive(self._waiting))
            running.get_loop().call_later(_TICK, self._watch, _alive(batch), running)

    def _finish(self, batch: list[_Call], key: Hashable, outcome: _Outcome) -> None:
        answers, seconds = outcome
        if seconds > _QUICK:
            self._quick.discard(key)
        else:
            if len(self._quick) >= _REMEMBERED:
                self._quick.clear()
            self._quick.add(key)
        for (_, _, _, future), answer in zip(batch, answers, strict=True):
            if future.done():
                continue
            if isinstance(answer, Refusal):
                future.set_exception(answer)
            else:
                future.set_result(answer)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._gather, 0)
        else:
            self._is_active = False

    def _run(self, batch: list[_Call]) -> _Outcome:
        """Never raises. If a batch fails, each request runs alone and meets only its own fault."""
        start = thread_time()  # which a pause of the whole process does not count in
        answers: Sequence[_Answer | Refusal] | None = None
        if len(batch) > 1 and self._batches:
            answers = self._run_together(batch)
        if answers is None:
            answers = [self._run_alone(call) for call in batch]
        return answers, thread_time() - start

    def _run_alone(self, call: _Call) -> _Answer | Refusal:
        try:
            return self._call(call[0], 1, call[1].rows)
        except Exception as error:
            refusal = as_refusal(error)
            return Refusal(refusal.status, str(refusal))  # without the frames, and their tensors

    def _run_together(self, batch: list[_Call]) -> Sequence[_Answer] | None:
        spans, rows = [], 0
        for call in batch:
            spans.append(slice(rows, rows := rows + call[1].rows))
        try:
            columns = zip(*[call[0] for call in batch], strict=True)
            outputs = self._call([np.concatenate(parts) for parts in columns], len(batch), rows)
        except Exception:
            return None
        if any(output.shape[:1] != (rows,) for output in outputs):
            log.warning("an output does not have a row for each input row, so batching stops")
            self._batches = False
            self._forms = {}
            return None
        return [[output[span] for output in outputs] for span in spans]

    def _call(self, tensors: list[Array], requests: int, rows: int) -> _Answer:
        start = monotonic()
        outputs = self.model.run(tensors)
        self.counters.count_call(requests, rows, monotonic() - start)
        return outputs


def _alive(calls: list[_Call]) -> list[_Call]:
    """Those whose client still waits. The late ones are told so."""
    now = monotonic()
    for _, _, deadline, future in calls:
        if deadline < now and not future.done():
            future.set_exception(Refusal(504, "the deadline passed before the model could answer"))
    return [call for call in calls if not call[3].done()]
