"""Choosing kernels by measuring them."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from fusion_backend import native
from fusion_backend._util.progress import progress_bar
from fusion_backend.onednn import Library
from fusion_backend.runtime.choice_file import ChoiceFile

if TYPE_CHECKING:
    from rich.progress import Progress

# What one model may spend. After that, the rules choose.
BUDGET_SECONDS = 20.0
_SECONDS_FOR_A_CHOICE = 0.04
_MIN_ROUNDS, _MAX_ROUNDS = 3, 50
# A measurement has the weights in cache and the machine's noise, so a narrow win proves nothing.
_MARGIN = 0.98


class Tuner:
    def __init__(self, library: Library, threads: int, cache_dir: str | None) -> None:
        self._file = ChoiceFile(cache_dir, library, threads)
        self._choices = self._file.read()
        self._spent = 0.0
        self._progress: Progress | None = None

    @contextlib.contextmanager
    def showing_progress(self, layers: int) -> Iterator[None]:
        """For the making of one plan. The bar appears only if something has to be measured."""
        self._progress = progress_bar()
        self._progress.add_task("Tuning kernels", total=layers)
        spent = self._spent
        try:
            yield
        finally:
            if self._progress.live.is_started:
                self._progress.stop()
            self._progress = None
            if self._spent > spent:
                self._file.add(self._choices)

    def choose(
        self, key: str, options: Sequence[str], rehearse: Callable[[str], native.Plan]
    ) -> str:
        """The fastest option. The first is the one that the rules prefer."""
        is_known = self._choices.get(key) in options
        if not is_known and len(options) > 1 and self._spent < BUDGET_SECONDS:
            if self._progress:
                self._progress.start()
            start = time.perf_counter()
            seconds = measure({option: rehearse(option) for option in options})
            seconds[options[0]] *= _MARGIN
            self._choices[key], is_known = min(options, key=seconds.__getitem__), True
            self._spent += time.perf_counter() - start
        if self._progress:
            self._progress.advance(self._progress.task_ids[0])
        return self._choices[key] if is_known else options[0]


def measure(plans: Mapping[str, native.Plan]) -> dict[str, float]:
    """The plans take turns, so that a disturbance falls on all of them."""
    for plan in plans.values():
        plan.run([], False)
    times: dict[str, list[float]] = {name: [] for name in plans}
    deadline = time.perf_counter() + _SECONDS_FOR_A_CHOICE
    for done in range(_MAX_ROUNDS):
        if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, plan in plans.items():
            times[name].append(sum(plan.profile([], False)[1]))
    return {name: statistics.median(seconds) for name, seconds in times.items()}
