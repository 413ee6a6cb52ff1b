import argparse
import contextlib
import json
import os
import pickle
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import fusion_backend as fb
from bench import machine
from bench.mxnet import PYTHON, ROOT

ROWS = [("wide-deep", 1), ("wide-deep", 256), ("resnet50", 1), ("resnet50", 8)]
ENGINES = ("ThreadedEnginePerDevice", "NaiveEngine")  # MXNet's default, and one with no queue
_SETTLE_SECONDS = 0.1  # for the last contestant's threads to stop spinning

Turn = Callable[[float], list[float]]  # from the seconds of a turn to the time of each call


@contextlib.contextmanager
def mxnet_turns(folder: Path, model: str, rows: int, engine: str, threads: int) -> Iterator[Turn]:
    command = [PYTHON, "-m", "bench.mxnet.peer", folder, model, str(rows)]
    env = os.environ | {"OMP_NUM_THREADS": str(threads), "MXNET_ENGINE_TYPE": engine}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=env) as peer:

        def turn(seconds: float) -> list[float]:
            print(seconds, file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        json.loads(peer.stdout.readline())  # it is ready
        yield turn


def our_turns(folder: Path, threads: int) -> Turn:
    shapes, inputs, expected = pickle.loads((folder / "call.pickle").read_bytes())
    symbol = fb.from_mxnet(folder / "model-symbol.json", input_shapes=shapes)
    fast, args = symbol.bind(threads=threads, strict=True), list(inputs.values())
    np.testing.assert_allclose(fast(*args), expected, rtol=0, atol=1e-4 * abs(expected).max())

    def turn(seconds: float) -> list[float]:
        times, deadline = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline:
            fast(*args)
            times.append(time.perf_counter() - start)
        return times

    return turn


def race(model: str, rows: int, threads: int, rounds: int, seconds: float) -> dict[str, float]:
    """The median time of each contestant's calls. They take turns."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as peers:
        turns = {
            engine: peers.enter_context(mxnet_turns(Path(folder), model, rows, engine, threads))
            for engine in ENGINES
        }
        turns["ours"] = our_turns(Path(folder), threads)
        times: dict[str, list[float]] = {name: [] for name in turns}
        for name, turn in [*turns.items()] * rounds:
            time.sleep(_SETTLE_SECONDS)
            times[name] += turn(seconds)
    return {name: statistics.median(taken) for name, taken in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.mxnet", description="Race MXNet's MKLDNN backend on the same files."
    )
    parser.add_argument("--threads", type=int, default=machine.cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn")
    given = parser.parse_args()
    if not PYTHON.exists():
        parser.error(f"there is no {PYTHON}. Run `make mxnet`, or set MXNET_PYTHON")
    print(f"{machine.describe()['cpu']}, {given.threads} threads\n")
    print("| Model | Batch | MXNet, ms | With `NaiveEngine` | Ours | The faster of those ÷ ours |")
    print("|---|---|---|---|---|---|")
    for model, rows in ROWS:
        *theirs, ours = race(model, rows, given.threads, given.rounds, given.seconds).values()
        times = " | ".join(f"{1000 * seconds:.3g}" for seconds in (*theirs, ours))
        print(f"| {model} | {rows} | {times} | {min(theirs) / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()
