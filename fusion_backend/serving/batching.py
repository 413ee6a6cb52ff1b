"""One model's requests, from their admission to the calls that answer them.

A call has a budget of work. Requests within it share calls, in one lane. A larger request is cut
into pieces, in another lane, so that the first lane and other models get a turn after each piece.
"""

import asyncio
import math
from collections.abc import Hashable
from functools import partial
from time import monotonic

import numpy as np

from fusion_backend.errors import InputError
from fusion_backend.graph import Array
from fusion_backend.serving.costs import Cost
from fusion_backend.serving.exchange import Exchange
from fusion_backend.serving.lanes import (
    REMEMBERED,
    Answer,
    Call,
    Form,
    Job,
    Lane,
    Outcomes,
    Scheduler,
)
from fusion_backend.serving.metrics import Counters
from fusion_backend.serving.model import Model
from fusion_backend.serving.refusal import Refusal, as_refusal, log, too_much_memory
from fusion_backend.serving.settings import Settings

_MARGIN = 1.5  # on the time that a request is expected to take


class Batcher:
    """All of it but `run_alone` and `run_together` belongs to the event loop."""

    def __init__(
        self, model: Model, settings: Settings, counters: Counters, scheduler: Scheduler
    ) -> None:
        self.model, self.counters, self.settings = model, counters, settings
        self.max_batch = min(settings.max_batch, model.most_rows)
        self._scheduler = scheduler
        self._has_rows = model.why_unbatched is None
        self._forms: dict[Hashable, Form] = {}
        self._whole, self._in_pieces = _Batches(self, scheduler), _Pieces(self, scheduler)

    def submit(
        self, tensors: list[Array], exchange: Exchange, answer_factor: int, other_bytes: int = 0
    ) -> "asyncio.Future[Answer]":
        """The model's outputs, or a Refusal. What cannot be answered in time is refused at once."""
        model, limit, form = self.model, self.settings.max_memory, self.form_of(tensors)
        if model.layout.bags and form.kind is not None and not model.layout.are_bags_whole(tensors):
            form = form._replace(kind=None)
        work, peak_bytes, answer_bytes = form.cost
        is_cut = form.kind is not None and form.rows > 1 and model.takes_any_rows
        is_cut = is_cut and not self.fits(work, peak_bytes)
        held = other_bytes + form.input_bytes + answer_factor * answer_bytes
        if (peak_bytes > limit and not is_cut) or held > limit:
            raise too_much_memory(model.describe(tensors), max(peak_bytes, held), limit)

        lane = self._in_pieces if is_cut else self._whole
        self._require_room(lane, work, exchange)
        exchange.hold(held)
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        lane.add(Job(tensors, form, exchange, future, work))
        return future

    def require_room(self, work: int, rows: int, exchange: Exchange) -> None:
        """For a request that is yet to be prepared, by a guess at its work."""
        is_cut = rows > 1 and work > self.model.call_work
        self._require_room(self._in_pieces if is_cut else self._whole, work, exchange)

    def _require_room(self, lane: Lane, work: int, exchange: Exchange) -> None:
        if not lane.jobs:  # an empty lane refuses nothing, and so a wrong pace is put right
            return
        if (waiting := self._whole.waiting + self._in_pieces.waiting) >= self.settings.max_queue:
            self._scheduler.note_overload()
            raise Refusal(429, f"the queue is full, with {waiting} requests: try again")
        seconds = _MARGIN * lane.seconds_to_finish(work, self.model.call_work)
        if seconds > (left := exchange.deadline - monotonic()) > 0:
            self._scheduler.note_overload()
            raise Refusal(
                429,
                f"the server is overloaded: the answer would take about {seconds:.2f} s, "
                f"and is due in {left:.2f} s. Try again",
                retry_seconds=math.ceil(seconds - left),
            )

    def fits(self, work: int, peak_bytes: int) -> bool:
        """Whether one call may cost so much."""
        return work <= self.model.call_work and peak_bytes <= self.settings.max_memory

    def form_of(self, tensors: list[Array]) -> Form:
        """Check a request on its own: two that are wrong can add up to a batch that looks right."""
        shapes = tuple([tensor.shape for tensor in tensors])
        if form := self._forms.get(shapes):
            return form
        layout, input_bytes = self.model.layout, sum([tensor.nbytes for tensor in tensors])
        work, peak_bytes, answer_bytes = self.model.check(tensors)
        rows = layout.rows_of(shapes)
        kind = layout.kind_of(shapes) if self._has_rows and (rows or 0) > 0 else None
        if rows is None:
            rows = shapes[0][0] if shapes and shapes[0] else 1
        if len(self._forms) >= REMEMBERED:
            self._forms.clear()
        form = Form(kind, max(rows, 0), input_bytes, Cost(max(work, 1), peak_bytes, answer_bytes))
        self._forms[shapes] = form
        return form

    def run_alone(self, tensors: list[Array], rows: int) -> Answer | Refusal:
        try:
            return self._call(tensors, 1, rows)
        except Exception as error:
            refusal = as_refusal(error)
            return Refusal(refusal.status, str(refusal))  # without the frames, and their tensors

    def run_together(self, jobs: list[Job]) -> Outcomes:
        """If a batch fails, each request runs alone and meets only its own fault."""
        if len(jobs) > 1 and self._has_rows:
            spans, rows = [], 0
            for job in jobs:
                spans.append(slice(rows, rows := rows + job.form.rows))
            try:
                tensors = self.model.layout.join([job.tensors for job in jobs])
                outputs = self._call(tensors, len(jobs), rows)
            except Exception:
                pass
            else:
                if self.has_each_row(outputs, rows):
                    return [[output[span] for output in outputs] for span in spans]
        return [self.run_alone(job.tensors, job.form.rows) for job in jobs]

    def has_each_row(self, outputs: Answer, rows: int) -> bool:
        """Only a model that was assumed to have independent rows can fail this."""
        if all(output.shape[:1] == (rows,) for output in outputs):
            return True
        log.warning("an output does not have a row for each input row, so batching stops")
        self._has_rows, self._forms = False, {}
        return False

    def _call(self, tensors: list[Array], requests: int, rows: int) -> Answer:
        start = monotonic()
        outputs = self.model.run(tensors)
        self.counters.count_call(requests, rows, monotonic() - start)
        return outputs


class _Batches(Lane):
    """A call has the oldest request, and those that fit in with it."""

    def __init__(self, batcher: Batcher, scheduler: Scheduler) -> None:
        super().__init__(scheduler, batcher.counters)
        self._batcher = batcher
        self._enough = min(batcher.max_batch, batcher.settings.max_queue)

    def _is_worth_gathering(self) -> bool:
        return len(self.jobs) < self._enough and self._work < self._batcher.model.call_work

    def _next_call(self, jobs: list[Job]) -> Call:
        batcher, batch = self._batcher, jobs[:1]
        kind, rows, _, (work, peak_bytes, _) = jobs[0].form
        is_joinable = batcher.model.layout.is_joinable
        for job in jobs[1:] if kind is not None and is_joinable(jobs[0].tensors, rows) else ():
            if rows >= batcher.max_batch:
                break
            form = job.form
            if (
                form.kind == kind
                and is_joinable(job.tensors, form.rows)
                and rows + form.rows <= batcher.max_batch
                and batcher.fits(work + job.work, peak_bytes + form.cost.peak_bytes)
            ):
                batch.append(job)
                rows, work = rows + form.rows, work + job.work
                peak_bytes += form.cost.peak_bytes
        shapes = kind if kind is not None else tuple([x.shape for x in jobs[0].tensors])
        size = (shapes, rows, work.bit_length())
        return Call(batch, work, size, partial(batcher.run_together, batch))

    def _deliver(self, job: Job, outcome: Answer | Refusal) -> None:
        job.end(outcome)


class _Pieces(Lane):
    """A call has the next rows of one request: all that are left, or a power of two."""

    def __init__(self, batcher: Batcher, scheduler: Scheduler) -> None:
        super().__init__(scheduler, batcher.counters)
        self._batcher = batcher
        self._piece = Form(None, 0, 0, Cost(0))  # of the call under way

    def _next_call(self, jobs: list[Job]) -> Call:
        job = next((job for job in jobs if job.rows_done), jobs[0])
        batcher, limit = self._batcher, self._batcher.settings.max_memory
        try:
            tensors, piece = self._cut(job)
        except InputError:  # the model takes the request's sizes, and not those of this piece
            _start_again_whole(job)
            tensors, piece = self._cut(job)
        self._piece = piece
        if (peak_bytes := piece.cost.peak_bytes) > limit:
            refusal = too_much_memory(batcher.model.describe(tensors), peak_bytes, limit)
            return Call([job], piece.cost.work, None, lambda: [refusal])
        return Call([job], piece.cost.work, None, lambda: [batcher.run_alone(tensors, piece.rows)])

    def _cut(self, job: Job) -> tuple[list[Array], Form]:
        if job.form.kind is None:
            return job.tensors, job.form
        batcher, start, end = self._batcher, job.rows_done, job.form.rows
        # It starts above the number of rows that would fit if they were all alike.
        rows = 1 << min(end * batcher.model.call_work // job.form.cost.work, end).bit_length()
        while True:
            tensors = batcher.model.layout.cut(job.tensors, start, min(start + rows, end))
            piece = batcher.form_of(tensors)
            if rows == 1 or batcher.fits(piece.cost.work, piece.cost.peak_bytes):
                return tensors, piece
            rows //= 2

    def _deliver(self, job: Job, outcome: Answer | Refusal) -> None:
        if isinstance(outcome, Refusal):
            where = f"counting rows from row {job.rows_done}: " if job.rows_done else ""
            job.end(Refusal(outcome.status, f"{where}{outcome}"))
        elif self._piece.rows == job.form.rows:
            job.end(outcome)
        elif not self._batcher.has_each_row(outcome, self._piece.rows):
            _start_again_whole(job)
        else:
            job.parts.append(outcome)
            job.rows_done += self._piece.rows
            job.work = max(job.work - self._piece.cost.work, 1)
            if job.rows_done == job.form.rows:
                job.end(_joined(job.parts))
            elif job.work * self.pace > _MARGIN * (job.exchange.deadline - monotonic()) > 0:
                job.end(Refusal(429, "the request cannot finish by its deadline: send it in parts"))


def _start_again_whole(job: Job) -> None:
    job.form, job.rows_done, job.parts = job.form._replace(kind=None), 0, []


def _joined(parts: list[Answer]) -> Answer | Refusal:
    try:
        return [np.concatenate(each) for each in zip(*parts, strict=True)]
    except (MemoryError, ValueError) as error:  # which must not stop the lane
        return as_refusal(error)
