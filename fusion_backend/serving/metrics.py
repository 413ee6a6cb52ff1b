"""Counts that cost a request almost nothing, and that any worker can report for all.

Each model has a table in shared memory, with a row for each worker. A worker adds to its own row,
and a scrape sums the rows. The table outlives workers and swaps, so no counter ever falls.
prometheus-client's own multiprocess mode would take a lock for each count, and a writable folder.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector, CollectorRegistry

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

UNNAMED = ""  # the table of the refusals that belong to no model

_STATUSES = (200, 400, 401, 404, 405, 408, 413, 415, 429, 499, 500, 503, 504)
_SECONDS = (
    *(1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10),
    *(20, 30, 60, 120, 300, 900, 3600, 86400),  # shown as far as the timeout reaches
)
_REQUESTS = (1, 2, 4, 8, 16, 32, 64, 128)
_DELTA_RESULTS = ("applied", "unreadable", "foreign", "repeated", "out_of_order", "invalid")

# The columns. A histogram has one for each bound, one for the rest, and one for the sum.
_WIDTHS = (1, 1, 1, 1, 1, len(_STATUSES), len(_SECONDS) + 2, len(_REQUESTS) + 2)
_NEXT_DELTA, _DELTAS = 0, 1  # and then one for each result
_ROWS, _BUSY, _QUEUED, _LOADS, _BAD_LOADS, _ANSWERS, _LATENCY, _BATCH, _WIDTH = accumulate(
    _WIDTHS, initial=_DELTAS + len(_DELTA_RESULTS)
)
_BY_STATUS = {status: _ANSWERS + index for index, status in enumerate(_STATUSES)}

ROW_BYTES = 8 * _WIDTH


class Counters:
    """One row of a model's table, which by default has no other."""

    def __init__(self, table: Any = None, row: int = 0) -> None:
        self._table = memoryview(bytearray(ROW_BYTES) if table is None else table)
        self._row = self._table[row * ROW_BYTES : (row + 1) * ROW_BYTES].cast("d")

    def count_request(self, status: int, seconds: float) -> None:
        row = self._row
        row[_BY_STATUS[status]] += 1
        row[_LATENCY + bisect_left(_SECONDS, seconds)] += 1
        row[_BATCH - 1] += seconds

    def count_call(self, requests: int, rows: int, seconds: float) -> None:
        row = self._row
        row[_BATCH + bisect_left(_REQUESTS, requests)] += 1
        row[_WIDTH - 1] += requests
        row[_ROWS] += rows
        row[_BUSY] += seconds

    def count_load(self, succeeded: bool) -> None:
        self._row[_LOADS if succeeded else _BAD_LOADS] += 1

    def count_deltas(self, results: Mapping[str, int], sequence: int) -> None:
        self._row[_NEXT_DELTA] = sequence + 1  # so that 0 is a row that has no model
        for result, count in results.items():
            self._row[_DELTAS + _DELTA_RESULTS.index(result)] += count

    def add_queued(self, requests: int) -> None:
        self._row[_QUEUED] += requests

    def clear_queued(self) -> None:
        self._row[_QUEUED] = 0

    def totals(self) -> list[float]:
        """Sums, but for the deltas, each of which every worker meets."""
        rows = np.frombuffer(self._table).reshape(-1, _WIDTH)
        earliest = min(filter(None, rows[:, _NEXT_DELTA]), default=1)
        return [earliest, *rows[:, _DELTAS:_ROWS].max(0), *rows[:, _ROWS:].sum(0)]


_Models: TypeAlias = Iterable[tuple[str, Mapping[str, str] | None, Counters]]


def render(models: _Models, timeout: float) -> bytes:
    """The page for a scrape, from each model's name, its labels if it is loaded, and its counts."""
    registry = CollectorRegistry()
    registry.register(_Scrape(models, timeout))
    return generate_latest(registry)


class _Scrape(Collector):
    def __init__(self, models: _Models, timeout: float) -> None:
        self._models = models
        self._seconds = _SECONDS[: bisect_left(_SECONDS, max(timeout, 10)) + 1]

    def collect(self) -> Iterator[Metric]:
        def family(kind: Any, name: str, text: str, *labels: str) -> Any:
            families.append(kind(f"fusion_{name}", text, labels=["model", *labels]))
            return families[-1]

        families: list[Metric] = []
        info = family(GaugeMetricFamily, "model_info", "The model that is being served.")
        loads = family(CounterMetricFamily, "model_loads", "Files that were tried.", "result")
        deltas = family(CounterMetricFamily, "deltas", "Delta files that were met.", "result")
        last = family(GaugeMetricFamily, "last_delta", "The last that all workers have applied.")
        answers = family(CounterMetricFamily, "requests", "Inferences, and all refusals.", "code")
        latency = family(HistogramMetricFamily, "request_seconds", "From request to answer.")
        queued = family(GaugeMetricFamily, "queued_requests", "Requests that wait for a call.")
        batch = family(HistogramMetricFamily, "batch_requests", "Requests in one call.")
        rows = family(CounterMetricFamily, "rows", "Rows that were computed.")
        busy = family(CounterMetricFamily, "compute_seconds", "Time inside the model.")

        for name, labels, counters in self._models:
            totals = counters.totals()
            for status, column in _BY_STATUS.items():
                if name != UNNAMED or status != 200:
                    answers.add_metric([name, str(status)], totals[column])
            if name == UNNAMED:
                continue
            if labels is not None:
                info.add_sample(info.name, {"model": name, **labels}, 1)
            loads.add_metric([name, "ok"], totals[_LOADS])
            loads.add_metric([name, "failed"], totals[_BAD_LOADS])
            for column, result in enumerate(_DELTA_RESULTS, _DELTAS):
                deltas.add_metric([name, result], totals[column])
            last.add_metric([name], totals[_NEXT_DELTA] - 1)
            latency.add_metric([name], *_histogram(self._seconds, totals[_LATENCY:_BATCH]))
            queued.add_metric([name], totals[_QUEUED])
            batch.add_metric([name], *_histogram(_REQUESTS, totals[_BATCH:]))
            rows.add_metric([name], totals[_ROWS])
            busy.add_metric([name], totals[_BUSY])
        yield from families


def _histogram(
    bounds: Sequence[float], columns: Sequence[float]
) -> tuple[list[tuple[str, float]], float]:
    names = [*(str(float(bound)) for bound in bounds), "+Inf"]
    counts = list(accumulate(columns[:-1]))
    return list(zip(names, [*counts[: len(bounds)], counts[-1]], strict=True)), columns[-1]
