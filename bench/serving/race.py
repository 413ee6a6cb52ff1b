"""The servers take turns under wrk, on the same cores. Each figure is a median over the rounds."""

import contextlib
import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from bench.serving import servers, workload

OURS, UNBATCHED = "fusion-backend", "ONNX Runtime behind our HTTP, unbatched"
MLSERVER_BATCHES = (16, 32)  # half of the connections, and all

Figures = dict[str, float]


def run(folder: Path, mlserver: Path | None, cores: int, rounds: int, seconds: int) -> None:
    allowed = sorted(os.sched_getaffinity(0))
    cpus, client_cpus = allowed[:cores], allowed[cores:] or allowed
    fused, onnx, bodies = (folder / f"widedeep.{kind}" for kind in ("fused", "onnx", "jsonl"))
    model, expected = workload.make(0, fused)
    example, free = (torch.from_numpy(workload.ROWS[:2]),), [{0: torch.export.Dim.DYNAMIC}]
    torch.onnx.export(model, example, onnx, dynamic_shapes=free, external_data=False, verbose=False)
    bodies.write_text("\n".join(workload.BODIES))

    starting = {
        OURS: servers.ours(fused, cpus, len(cpus)),
        UNBATCHED: servers.unbatched(fused, onnx, cpus),
    }
    for batch in MLSERVER_BATCHES if mlserver else ():
        name = f"MLServer with ONNX Runtime, batches of {batch}"
        starting[name] = servers.mlserver(mlserver, onnx, cpus, batch)
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(each) for name, each in starting.items()}
        for name, server in running.items():
            _check(name, server, expected)
            _turn(server, bodies, client_cpus, 1)
        turns: dict[str, list[Figures]] = {name: [] for name in running}
        for _ in range(rounds):
            for name, server in running.items():
                turns[name].append(_turn(server, bodies, client_cpus, seconds))
    print(f"\nEach server on {len(cpus)} of {len(allowed)} cores; {rounds} rounds of {seconds} s\n")
    _print_table(turns)


def _check(name: str, server: servers.Server, expected: np.ndarray) -> None:
    for body, answer in zip(workload.BODIES[:32], expected, strict=False):
        status, reply = server.fetch(workload.ROUTE, body)
        if status != 200 or not abs(workload.values_in(reply) - answer).max() < workload.TOLERANCE:
            raise SystemExit(f"{name} answers {reply!r}; eager gives {answer}")


def _turn(server: servers.Server, bodies: Path, cpus: Sequence[int], seconds: int) -> Figures:
    command = [
        *("taskset", "--cpu-list", ",".join(map(str, cpus))),
        *("wrk", f"-t{min(len(cpus), 4)}", f"-c{workload.CONNECTIONS}", f"-d{seconds}s"),
        *("-s", str(Path(__file__).with_name("requests.lua"))),
        *(f"http://{servers.HOST}:{server.port}{workload.ROUTE}", "--", str(bodies)),
    ]
    before = server.cpu_seconds()
    figures: Figures = json.loads(subprocess.check_output(command).splitlines()[-1])
    return figures | {
        "rate": figures["requests"] / figures["seconds"],
        "per_cpu": figures["requests"] / (server.cpu_seconds() - before),
    }


def _print_table(turns: dict[str, list[Figures]]) -> None:
    def median(name: str, figure: str) -> float:
        return statistics.median(turn[figure] for turn in turns[name])

    print("| Server | Requests a second | A CPU second | p50, ms | p99, ms | Failed | Our lead |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in turns:
        cells = [
            *(f"{median(name, figure):,.0f}" for figure in ("rate", "per_cpu")),
            *(f"{median(name, figure):.1f}" for figure in ("p50_ms", "p99_ms")),
            f"{sum(turn['failures'] for turn in turns[name])}",
            f"{median(OURS, 'rate') / median(name, 'rate'):.1f}x" if name != OURS else "",
        ]
        print(f"| {name} | {' | '.join(cells)} |")
