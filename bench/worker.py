"""The process of one engine. It holds one model, and does what the race asks over a pipe."""

import ctypes
import gc
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from bench import machine
from bench.engines import ENGINES, USE_THE_CACHE, Runner, Task, as_tensors
from bench.inputs import Arguments
from bench.results import Measurement
from bench.rows import ROWS, WORKLOADS

PR_SET_PDEATHSIG = 1
MOST_CALLS_IN_A_ROUND = 4096
WARM_UP_SECONDS = 0.02
EXAMPLE_SEED, CHECK_SEED, FIRST_ROUND_SEED = range(3)


def time_calls(call: Callable[..., Any], pool: list[Arguments]) -> list[float]:
    times = []
    with torch.no_grad():
        for arguments in pool:
            start = time.perf_counter()
            call(*arguments)
            times.append(time.perf_counter() - start)
    return times


class Worker:
    """Its public methods are the requests that the race can make."""

    def load(
        self,
        engine: str,
        workload: str,
        threads: int,
        callers: int,
        cache: Path,
        checkout: Path | None,
    ) -> None:
        sys.path[:0] = [str(checkout), str(checkout / "patterns")] if checkout else []
        self.engine, self.threads, self.callers, self.cache = engine, threads, callers, cache
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        self.model = WORKLOADS[workload].build().eval()
        for weight in self.model.parameters():
            weight.numpy(force=True).max()  # Weights mapped from a file belong in the baseline.
        self.caller_threads = ThreadPoolExecutor(callers)
        self.runner = Runner([])
        self.baseline_mb = machine.resident_mb()

    def prepare(
        self, row_name: str, replay: list[Arguments], calibration: Sequence[Arguments] = ()
    ) -> Measurement:
        self.row, self.replay, self.again = ROWS[row_name], replay, 0.0
        self.last_pool: list[Arguments] = []
        rng = np.random.default_rng(EXAMPLE_SEED)
        example = self.row.draw(rng)
        task = Task(
            self.model,
            example,
            bool(replay),
            self.threads,
            self.callers,
            self.cache,
            calibration,
            WORKLOADS[self.row.workload].shared,
        )
        # An ONNX file serves any number of threads; compiled code and tuning do not.
        threads = "any" if self.engine.startswith("onnxruntime") else self.threads
        seen = task.file(f".{self.engine}.{threads}")
        reused = self.runner.reusable
        measured = Measurement(start="reused" if reused else "warm" if seen.exists() else "cold")
        if not reused:
            self.runner = Runner([])
        machine.reset_peak()

        start = time.perf_counter()
        if not reused:
            self.runner = ENGINES[self.engine](task)
        # TorchScript compiles in its second call, and torch.compile again for a batch of one.
        warm_up = [example] * (2 if self.engine == "torchscript" else 1)
        if replay:
            warm_up.append(pytree.tree_map(lambda array: array[:1].copy(), self.row.draw(rng)))
        self._run(warm_up)
        if self.row.largest:
            largest = self.runner.adapt(WORKLOADS[self.row.workload].draw(rng, *self.row.largest))
            time_calls(self.runner.warm or self.runner.calls[0], [largest])
        end = time.perf_counter()

        if self.engine.startswith(USE_THE_CACHE):
            seen.touch()
        measured.ready, measured.torch_ops = end - start, self.runner.torch_ops
        if self.runner.export_end and not reused:
            measured.ready_after_export = end - self.runner.export_end
        measured.ready_peak_mb = self.peak_mb()
        self.call_seconds = self._run([example])[0]
        machine.reset_peak()
        return measured

    def _run(self, pool: list[Arguments]) -> list[float]:
        return time_calls(self.runner.calls[0], [self.runner.adapt(args) for args in pool])

    def run_round(self, index: int, rounds: int, seconds: float) -> tuple[list[float], float]:
        """Time calls on inputs never seen before. Gives each call's time, and the round's."""
        rng = np.random.default_rng(FIRST_ROUND_SEED + index)
        if self.replay:
            pool = self.replay[index::rounds]
        else:
            count = min(max(1, round(seconds / self.call_seconds)), MOST_CALLS_IN_A_ROUND)
            pool = [self.row.draw(rng) for _ in range(count * self.callers)]
        pool = [self.runner.adapt(arguments) for arguments in pool]
        # The engine before this one has emptied the CPU's caches, which a short call would feel.
        warm_up_calls = min(round(WARM_UP_SECONDS / self.call_seconds), 100)
        self._run([self.row.draw(rng) for _ in range(warm_up_calls)])

        shares = [pool[caller :: self.callers] for caller in range(self.callers)]
        spread = self.caller_threads.map if self.callers > 1 else map
        gc.disable()
        start = time.perf_counter()
        times = [each for share in spread(time_calls, self.runner.calls, shares) for each in share]
        elapsed = time.perf_counter() - start
        if self.row.varied:  # those of the round before, whose rows have left the caches
            self.again += sum(time_calls(self.runner.calls[0], self.last_pool))
            self.last_pool = pool
        gc.enable()
        if times and not self.replay:
            self.call_seconds = float(np.median(times))
        return times, elapsed

    def outputs(self, scored: Sequence[Arguments] = ()) -> list[NDArray[Any]]:
        """Answers to the same inputs in every process, none of which was the example."""
        rng = np.random.default_rng(CHECK_SEED)
        pool = (
            scored
            or self.replay[:: max(len(self.replay) // 4, 1)]
            or [self.row.draw(rng) for _ in range(2)]
        )
        call, adapt = self.runner.calls[0], self.runner.adapt
        return [np.asarray(call(*adapt(arguments))).copy() for arguments in pool]

    def seconds_again(self) -> float | None:
        last = sum(time_calls(self.runner.calls[0], self.last_pool))
        return self.again + last if self.callers == 1 and last else None

    def peak_mb(self) -> float:
        return max(0.0, machine.peak_mb() - self.baseline_mb)

    def flops(self) -> float:
        arguments = as_tensors(self.row.draw(np.random.default_rng(EXAMPLE_SEED)))
        # The counter sees into neither fused attention nor the fast path that no_grad turns on.
        counter = FlopCounterMode(display=False)
        with self._outside_the_count(), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), counter:
            self.model(*arguments)
        return counter.get_total_flops()

    def peak_gflops(self) -> float:
        with self._outside_the_count():
            return machine.peak_gflops() * self.callers

    @contextmanager
    def _outside_the_count(self) -> Iterator[None]:
        """What the benchmark's own work leaves in memory is not the engine's."""
        before = machine.resident_mb()
        yield
        self.baseline_mb += machine.resident_mb() - before


def serve(pipe: Connection) -> None:
    # The race keeps this process stopped between rounds, when it could not notice a closed pipe.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    worker = Worker()
    while True:
        request, arguments = pipe.recv()
        try:
            pipe.send(("ok", getattr(worker, request)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            status = "missing" if isinstance(error, ModuleNotFoundError) else "failed"
            first_line = str(error).strip().partition("\n")[0]
            pipe.send((status, f"{type(error).__name__}: {first_line}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
