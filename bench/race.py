"""Runs the engines in turns, each in a process that is stopped while another is timed."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bench import machine
from bench.engines import NO_TELEMETRY
from bench.results import OURS, Measurement, Results, RowResult
from bench.rows import ROWS, Row

TOLERANCE = 1e-4
LOW_TOLERANCE = 0.1  # for 16-bit engines; bench.accuracy measures what their rounding costs
INT8_DEVIATION = 0.5  # Up to here an int8 engine is ranked, with its error beside its time.
PATIENCE_SECONDS = 900


@dataclass(frozen=True)
class Settings:
    mode: str
    seconds: float
    rounds: int
    jobs: int
    cache: Path
    data: Path | None
    our_environment: Mapping[str, str]
    baseline: Path | None = None

    @property
    def threads(self) -> int:
        return machine.cores() if self.mode == "all" else 1

    @property
    def callers(self) -> int:
        return machine.cores() if self.mode == "callers" else 1


class EngineError(Exception):
    def __init__(self, status: Literal["failed", "missing"], detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Contestant:
    """The race's end of a worker process."""

    def __init__(self, engine: str, workload: str, settings: Settings) -> None:
        environment = {
            **os.environ,
            **NO_TELEMETRY,
            **(settings.our_environment if engine in OURS else {}),
            "OMP_NUM_THREADS": str(settings.threads),
            "TORCHINDUCTOR_CACHE_DIR": str(settings.cache / "inductor"),
        }
        self._pipe, theirs = Pipe()
        with theirs, (settings.cache / f"{workload}.{engine}.log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "bench.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                cwd=Path(__file__).parent.parent,
                env=environment,
                stdout=log,
                stderr=log,
                process_group=0,  # Or the shell's job control would wake it or hang it up.
            )
        self._load = (engine, workload, settings.threads, settings.callers, settings.cache)
        self._checkout = settings.baseline if engine.startswith("baseline") else None
        self._unusable: EngineError | None = None

    def load(self) -> None:
        try:
            self.ask("load", *self._load, self._checkout)
        except EngineError as error:
            self._unusable = error

    def ask(self, request: str, *arguments: Any) -> Any:
        """Let the process run one method of its `Worker`. Stopped, its threads cannot spin."""
        if self._unusable:
            raise self._unusable
        self._process.send_signal(signal.SIGCONT)
        try:
            self._pipe.send((request, arguments))
            if not self._pipe.poll(PATIENCE_SECONDS):
                self._process.kill()
            status, answer = self._pipe.recv()
        except (EOFError, OSError):
            detail = f"the process ended with status {self._process.wait()} in {request}"
            raise EngineError("failed", detail) from None
        self._process.send_signal(signal.SIGSTOP)
        if status != "ok":
            raise EngineError(status, answer)
        return answer

    def close(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # With any compiler that it started.
        self._process.wait()
        self._pipe.close()


def relative_error(actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """The largest difference over eager's largest value; infinite for a NaN or another shape."""
    pairs = list(zip(actual, expected, strict=True))
    if any(ours.shape != eager.shape for ours, eager in pairs):
        return float("inf")
    worst = np.max([np.abs(ours - eager).max() / np.abs(eager).max() for ours, eager in pairs])
    return float("inf") if np.isnan(worst) else float(worst)


def race_row(
    row: Row, engines: Sequence[str], contestants: Mapping[str, Contestant], settings: Settings
) -> RowResult:
    replay = row.calls(settings.data)
    quantized = [engine for engine in engines if engine.endswith("int8")]
    calibration, scored = row.samples(settings.data) if quantized else ([], [])
    measured = {engine: Measurement() for engine in engines}
    rounds: dict[str, list[tuple[list[float], float]]] = {engine: [] for engine in engines}

    def running() -> list[str]:
        return [engine for engine in engines if measured[engine].status == "ok"]

    @contextmanager
    def recording_failure(engine: str) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            measured[engine] = Measurement(error.status, str(error))

    def prepare(engine: str) -> None:
        with recording_failure(engine):
            batches = calibration if engine in quantized else []
            measured[engine] = contestants[engine].ask("prepare", row.name, replay, batches)
            if settings.jobs > 1:
                measured[engine].ready = measured[engine].ready_after_export = None

    oracle = contestants["eager"]
    try:
        oracle.ask("prepare", row.name, replay)
        expected, flops = oracle.ask("outputs", scored), None if replay else oracle.ask("flops")
    except EngineError as error:
        unjudged = {engine: Measurement(error.status, f"eager: {error}") for engine in engines}
        return RowResult(row.name, settings.mode, bool(replay), row.tenth, None, unjudged)

    # A tuner that shared the cores would make its choices on false timings.
    alone = [engine for engine in engines if engine == "fusion-tuned"]
    with ThreadPool(settings.jobs) as pool:
        pool.map(prepare, [engine for engine in engines if engine not in alone], chunksize=1)
    for engine in alone:
        prepare(engine)

    for index in range(settings.rounds):
        for engine in np.roll(running(), index).tolist():
            with recording_failure(engine):
                request = ("run_round", index, settings.rounds, settings.seconds / settings.rounds)
                rounds[engine].append(contestants[engine].ask(*request))

    for engine in running():
        with recording_failure(engine):
            summarise(measured[engine], rounds[engine])
            measured[engine].total_again = contestants[engine].ask("seconds_again")
            measured[engine].peak_mb = contestants[engine].ask("peak_mb")
            actual = contestants[engine].ask("outputs", scored)
            if engine in quantized:
                score(measured[engine], actual, expected)
            else:
                tolerance = LOW_TOLERANCE if engine.endswith("f16") else TOLERANCE
                judge(measured[engine], relative_error(actual, expected), tolerance)
    return RowResult(row.name, settings.mode, bool(replay), row.tenth, flops, measured)


def summarise(measured: Measurement, rounds: Sequence[tuple[list[float], float]]) -> None:
    times = np.concatenate([each for each, _ in rounds])
    measured.calls, measured.total = len(times), float(times.sum())
    measured.median, measured.p99 = np.percentile(times, [50, 99]).tolist()
    measured.calls_per_second = len(times) / sum(elapsed for _, elapsed in rounds)
    measured.round_medians = [float(np.median(each)) for each, _ in rounds if each]


def judge(measured: Measurement, error: float, tolerance: float = TOLERANCE) -> None:
    measured.error = error if np.isfinite(error) else None
    if error > tolerance:
        measured.status = "wrong"
        measured.detail = f"differs from eager by {error:.1e} of its largest value"


def score(
    measured: Measurement, actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]
) -> None:
    """Record how far an int8 engine's answers are from eager's."""
    ours, eager = np.concatenate(actual), np.concatenate(expected)
    deviation = np.linalg.norm(ours - eager) / np.linalg.norm(eager)
    if not deviation <= INT8_DEVIATION:
        measured.status = "wrong"
        measured.detail = f"differs from eager by {deviation:.0%} of the norm of its outputs"
        return
    measured.deviation = float(deviation)
    if eager.ndim == 2 and eager.shape[1] > 1:
        measured.agreement = float(np.mean(ours.argmax(1) == eager.argmax(1)))


def race(
    lineup: Mapping[str, Sequence[str]], settings: Settings, results: Results
) -> Iterator[RowResult]:
    """Race each row's engines, and yield each row once it is in `results`."""
    settings.cache.mkdir(parents=True, exist_ok=True)
    for workload in dict.fromkeys(ROWS[name].workload for name in lineup):
        rows = [ROWS[name] for name in lineup if ROWS[name].workload == workload]
        engines = {"eager", *(engine for row in rows for engine in lineup[row.name])}
        with ExitStack() as stack:
            contestants = {
                engine: stack.enter_context(closing(Contestant(engine, workload, settings)))
                for engine in engines
            }
            with ThreadPool(len(engines)) as pool:
                pool.map(Contestant.load, contestants.values())
            for row in rows:
                result = race_row(row, lineup[row.name], contestants, settings)
                if result.flops and settings.mode not in results.peak_gflops:
                    results.peak_gflops[settings.mode] = contestants["eager"].ask("peak_gflops")
                results.rows.append(result)
                yield result
