"""Choosing kernels by measuring them, and remembering the choices on disk."""

import contextlib
import hashlib
import json
import logging
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fusion_backend import native
from fusion_backend.onednn import Library
from fusion_backend.progress import progress_bar

if TYPE_CHECKING:
    from rich.progress import Progress

# What one model may spend. After that, the rules choose.
BUDGET_SECONDS = 20.0
_SECONDS_FOR_A_CHOICE = 0.04
_MIN_ROUNDS, _MAX_ROUNDS = 3, 50
# A measurement has the weights in cache and the machine's noise, so a narrow win proves nothing.
_MARGIN = 0.98
# Raise it when a kernel changes enough to make old choices wrong.
_GENERATION = 1

_log = logging.getLogger("fusion_backend")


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


class ChoiceFile:
    """The choices for one CPU, library and thread count. No fault of the disk is an error."""

    def __init__(self, folder: str | None, library: Library, threads: int) -> None:
        machine = _GENERATION, _cpu_name(), native.isa(), library.version, library.isa, threads
        digest = hashlib.sha256(repr(machine).encode()).hexdigest()[:16]
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(folder or Path(base, "fusion-backend"), f"kernels-{digest}.json")

    def read(self) -> dict[str, str]:
        try:
            stored = json.loads(self._path.read_text(encoding="utf-8"))
        except (OSError, ValueError, RecursionError):
            return {}
        pairs = stored.items() if isinstance(stored, dict) else ()
        return {key: choice for key, choice in pairs if isinstance(choice, str)}

    def add(self, choices: Mapping[str, str]) -> None:
        """Keeps what other processes have added, and is never seen half written."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                draft = Path(folder, self._path.name)
                draft.write_text(json.dumps({**self.read(), **choices}, indent=1), encoding="utf-8")
                draft.replace(self._path)
        except OSError as error:
            _log.warning("The tuned choices cannot be kept in %s: %s", self._path.parent, error)


def _cpu_name() -> str:
    """With its family and model, as a virtual machine may give many CPUs one name."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return platform.processor()
    return " ".join(line for line in lines if line.startswith(("model", "cpu family", "CPU part")))
