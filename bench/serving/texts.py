"""MiniLM behind /v1/embeddings: against its own rate in process and Infinity, and under stress."""

import asyncio
import contextlib
import json
import os
import shlex
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import fusion_backend as fb
from bench.serving import servers
from bench.serving.load import Load, Outcome
from bench.serving.servers import Server

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CONNECTIONS = 32
OURS, IN_PROCESS = "fusion-backend", f"In process, {CONNECTIONS} sentences a call"

_ROUTE = "/v1/embeddings"
_WARM_SECONDS = 3  # of load on each server, before any is timed
_TIMEOUT = 2.0  # seconds that a request may take under overload


def run(
    folder: Path,
    sentences_file: Path,
    infinity: Sequence[str],
    cores: int,
    rounds: int,
    seconds: int,
) -> None:
    """`infinity` has a Python and flags for each way in which Infinity is to be run."""
    allowed = sorted(os.sched_getaffinity(0))
    cpus, client_cpus = allowed[:cores], allowed[cores:] or allowed
    lines = sentences_file.read_text(encoding="utf-8").splitlines()[1:]
    sentences = [line.split("\t")[0] for line in lines]
    os.sched_setaffinity(0, cpus)
    fast = fb.optimize(MODEL, threads=len(cpus))
    fast.save(file := folder / "minilm.fused")
    expected = fast(sentences[:CONNECTIONS])
    os.sched_setaffinity(0, client_cpus)

    starting = {OURS: servers.ours(file, cpus, 1)}
    for command in map(shlex.split, infinity):
        starting[f"Infinity {shlex.join(command[1:])}"] = servers.infinity(command, MODEL, cpus)
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(each) for name, each in starting.items()}
        hurried = stack.enter_context(servers.ours(file, cpus, 1, "--timeout", _TIMEOUT))
        errors = {name: _error(each, sentences, expected) for name, each in running.items()}
        turns = {name: partial(_rate, each, sentences) for name, each in running.items()}
        turns[IN_PROCESS] = partial(_in_process, fast, sentences, cpus)
        for turn in (*turns.values(), partial(_rate, hurried, sentences)):
            turn(_WARM_SECONDS)
        for name, server in running.items():
            if server.cpus() - set(cpus):
                raise SystemExit(f"{name} has threads outside its cores")
        print("All are warm, and the timing starts", file=sys.stderr, flush=True)

        rates: dict[str, list[float]] = {name: [] for name in turns}
        for _ in range(rounds):
            for name, turn in turns.items():
                rates[name].append(turn(seconds))
        print(f"\nOn {len(cpus)} of {len(allowed)} cores; {rounds} rounds of {seconds} s\n")
        _print_table(rates, errors)
        capacity = statistics.median(rates[OURS])
        _overload(f"With --timeout {_TIMEOUT:g}", hurried, sentences, capacity, 60)
        _overload("With clients that give up", running[OURS], sentences, capacity, _TIMEOUT)
        _beside_large_requests(running[OURS], sentences)


def _bodies(inputs: Sequence[str | list[str]]) -> list[str]:
    return [json.dumps({"model": "minilm", "input": x, "encoding_format": "float"}) for x in inputs]


def _load(server: Server, inputs: Sequence[str | list[str]], *times: float) -> Load:
    return Load(f"http://{servers.HOST}:{server.port}{_ROUTE}", _bodies(inputs), *times)


def _error(server: Server, sentences: list[str], expected: np.ndarray) -> float:
    reply = server.fetch(_ROUTE, *_bodies([sentences[: len(expected)]]))[1]
    return float(abs(expected - [each["embedding"] for each in json.loads(reply)["data"]]).max())


def _rate(server: Server, sentences: list[str], seconds: float) -> float:
    outcomes = asyncio.run(_load(server, sentences, seconds).closed(CONNECTIONS))
    return sum(each.status == 200 for each in outcomes) / outcomes[-1].ended


def _in_process(fast: Callable, sentences: list[str], cpus: list[int], seconds: float) -> float:
    others = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    start, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        fast([sentences[(done + index) % len(sentences)] for index in range(CONNECTIONS)])
        done += CONNECTIONS
    os.sched_setaffinity(0, others)
    return done / elapsed


def _print_table(rates: dict[str, list[float]], errors: dict[str, float]) -> None:
    print("| Server | Sentences a second | Ours, as a multiple | Largest difference |")
    print("|---|--:|--:|--:|")
    for name, figures in rates.items():
        ratio = statistics.median(np.divide(rates[OURS], figures))
        error = f"{errors[name]:.0e}" if name in errors else ""
        print(f"| {name} | {statistics.median(figures):,.0f} | {ratio:.2f} | {error} |")


def _overload(
    title: str, server: Server, sentences: list[str], capacity: float, patience: float
) -> None:
    """The rate is taken once the queue has had time to fill, and while requests still come."""
    start, end = 2 * _TIMEOUT, 7 * _TIMEOUT
    outcomes = asyncio.run(_load(server, sentences, end, patience).open(3 * capacity))
    in_time = [x for x in outcomes if x.status == 200 and x.seconds <= _TIMEOUT]
    rate = sum(start <= x.ended < end for x in in_time) / (end - start)
    statuses = dict(sorted(Counter(x.status for x in outcomes).items()))
    print(
        f"\n{title}, at 3 times the capacity: {rate:,.0f} a second within {_TIMEOUT:g} s, "
        f"which is {rate / capacity:.0%} of it. Statuses: {statuses}",
        flush=True,
    )


def _beside_large_requests(server: Server, sentences: list[str], seconds: float = 15) -> None:
    passages = [" ".join(sentences[start : start + 20]) for start in range(0, 640, 20)]
    usage = json.loads(server.fetch(_ROUTE, *_bodies([passages]))[1])["usage"]
    queries = [" ".join(sentence.split()[:8]) for sentence in sentences]

    async def both() -> Sequence[list[Outcome]]:
        large, short = _load(server, [passages], seconds), _load(server, queries, seconds)
        return await asyncio.gather(large.closed(2), short.open(20))

    large, short = asyncio.run(both())
    p50, p99 = np.percentile([1e3 * x.seconds for x in short], [50, 99])
    print(
        f"\nBeside {len(large)} requests of {len(passages)} texts and {usage['total_tokens']} "
        f"tokens, {len(short)} short queries: p50 {p50:.0f} ms, p99 {p99:.0f} ms. "
        f"Refused: {sum(x.status != 200 for x in (*large, *short))}"
    )
