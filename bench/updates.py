"""Measure what new weights cost, in a process and in the server, and print it as JSON."""

import argparse
import json
import os
import re
import statistics
import tempfile
import threading
import time
import timeit
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.numpy import save_file
from torch import Tensor, nn

import fusion_backend as fb
from bench import machine, models
from bench.probes import Figures, seconds, tokens
from bench.rows import WORKLOADS
from bench.serving import servers
from bench.serving.workload import ROUTE, values_in

_TABLES, _WIDTH, _ROWS, _ROUNDS = 4, 64, 10_000, 7
_NAME = "deep.0.weight"


def wide_deep(megabytes: int) -> tuple[nn.Module, int]:
    """A model with that much in its deep tables, and the rows of each. They start as one row."""
    count = megabytes * 2**20 // (4 * _WIDTH * _TABLES)
    model = models.randomised(models.WideDeep([1] * _TABLES, _WIDTH))
    for table in (x for x in model.modules() if isinstance(x, nn.Embedding)):
        table.weight = nn.Parameter(table.weight[:1].expand(count, -1), requires_grad=False)
    return model.eval(), count


def _batch(ids: np.ndarray) -> np.ndarray:
    x = np.zeros((len(ids), _TABLES + models.DENSE_COLUMNS), "float32")
    x[:, 0] = ids
    return x


def _new_rows(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    return rng.choice(count, _ROWS, replace=False), rng.standard_normal((_ROWS, _WIDTH), "float32")


@torch.no_grad()
def _expected(model: nn.Module, rows: np.ndarray) -> np.ndarray:
    """Eager's answers where the first table gives these rows."""
    hook = model.get_submodule("deep.0").register_forward_hook(lambda *_: torch.from_numpy(rows))
    with hook:
        answers: np.ndarray = model(torch.from_numpy(_batch(np.zeros(len(rows))))).numpy()
    return answers


def rows() -> Figures:
    """10,000 rows at random, into 2 GB of tables and into a tenth of that, in turns."""
    sides = {}
    for megabytes in (2048, 205):
        model, count = wide_deep(megabytes)
        fast = fb.optimize(model, torch.from_numpy(_batch(np.arange(3))))
        fast(_batch(np.arange(64)))
        sides[megabytes] = model, count, fast, list[float]()
    before = machine.resident_mb()
    for seed in range(_ROUNDS):
        for model, count, fast, times in sides.values():
            ids, new = _new_rows(count, seed)
            times.append(1e3 * seconds(partial(fast.update_rows, _NAME, ids, new)))
            np.testing.assert_allclose(
                fast(_batch(ids[:64])), _expected(model, new[:64]), atol=1e-5
            )
    figures = {
        f"{megabytes} MB": {"first_ms": times[0], "median_ms": statistics.median(times)}
        for megabytes, (*_, times) in sides.items()
    }
    return {**figures, "growth_mb": machine.resident_mb() - before}


def served() -> Figures:
    """From a delta's rename until two workers under load both serve it, with 2 GB of tables."""
    model, count = wide_deep(2048)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "widedeep.fused"
        fb.optimize(model, torch.from_numpy(_batch(np.arange(3)))).save(path)
        with servers.ours(path, sorted(os.sched_getaffinity(0)), workers=2) as server:
            statuses, is_over = Counter[int](), threading.Event()

            def keep_asking() -> None:
                while not is_over.wait(0.002):
                    statuses[0] += 1  # until it is answered
                    statuses[server.fetch(ROUTE, _request(np.arange(1)))[0]] += 1
                    statuses[0] -= 1

            (client := threading.Thread(target=keep_asking)).start()
            try:
                time.sleep(1)
                before = _own_mb(server)
                delays = [_delay(server, path, model, count, n) for n in range(1, _ROUNDS + 1)]
                growth = (_own_mb(server) - before) / _ROUNDS
            finally:
                is_over.set()
                client.join()
    return {
        "median_seconds": statistics.median(delays),
        "most_seconds": max(delays),
        "requests": statuses.total(),
        "failed": statuses.total() - statuses[200],
        "growth_mb_per_delta": growth,
    }


def _own_mb(server: servers.Server) -> float:
    """Anonymous memory. The file's copy is there once, whichever of its pages a worker maps."""
    family: list[psutil.Process] = server.process.children(recursive=True)
    pages = (Path(f"/proc/{process.pid}/status").read_text() for process in family)
    return sum(int(re.findall(r"RssAnon:\s*(\d+)", page)[0]) for page in pages) / 1024


def _request(ids: np.ndarray) -> str:
    x = _batch(ids)
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    return json.dumps({"inputs": [tensor]})


def _delay(server: servers.Server, path: Path, model: nn.Module, count: int, number: int) -> float:
    def metrics() -> str:
        return server.fetch("/metrics")[1].decode()

    ids, new = _new_rows(count, number)
    (model_id,) = re.findall(r'\bid="(\w+)"', metrics())
    metadata = {"format": "fusion-backend-delta", "model": model_id, "sequence": str(number)}
    save_file({f"{_NAME}:ids": ids, f"{_NAME}:rows": new}, path.with_suffix(".tmp"), metadata)
    time.sleep(np.random.default_rng(number).random())  # at any phase of the workers' looks
    start = time.perf_counter()
    path.with_suffix(".tmp").replace(path.with_suffix(f".{number}.delta"))
    while f'fusion_last_delta{{model="widedeep"}} {number}.0' not in metrics():
        if time.perf_counter() - start > 60:
            raise SystemExit(f"delta {number} was not applied")
        time.sleep(0.005)
    delay = time.perf_counter() - start
    for _ in range(20):  # on new connections, which reach both workers
        answer = values_in(server.fetch(ROUTE, _request(ids[:4]))[1])
        np.testing.assert_allclose(answer, _expected(model, new[:4]).ravel(), atol=1e-5)
    return delay


@torch.no_grad()
def minilm() -> Figures:
    """A whole `state_dict`, and the first call after it, which packs the weights."""
    model, example, figures = WORKLOADS["minilm"].build().eval(), tokens(1, 16), {}
    for precision, near in (("float32", 1e-4), ("int8", 0.1)):
        fast, times = fb.optimize(model, example, precision=precision), []
        for _ in range(_ROUNDS):
            for weight in model.parameters():
                weight.mul_(1 + 0.02 * torch.randn_like(weight))
            update = partial(fast.update_weights, model.state_dict())
            times.append((seconds(update), seconds(partial(fast, *example))))
        assert (fast(*example) - model(*example)).norm() < near * model(*example).norm()
        figures[precision] = {
            "update_seconds": statistics.median(first for first, _ in times),
            "with_first_call_seconds": statistics.median(map(sum, times)),
        }
    return figures


class _Memory(nn.Module):
    table: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("table", torch.zeros(count, _WIDTH))

    def forward(self, ids: Tensor, x: Tensor) -> Tensor:
        self.table[ids] = 0.9 * self.table[ids] + x
        return self.table[ids].sum(1)


@torch.no_grad()
def buffer() -> Figures:
    """A call that changes three rows of a buffer of 256 MB, in turns with eager."""
    model, inputs = _Memory(2**20).eval(), (torch.tensor([5, 70_000, 9]), torch.ones(3, _WIDTH))
    calls = {"ours_us": fb.optimize(model, inputs), "eager_us": model}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            times[name].append(timeit.timeit(partial(call, *inputs), number=1000) * 1e3)
    torch.testing.assert_close(*(call(*inputs) for call in calls.values()))
    return {name: statistics.median(found) for name, found in times.items()}


PROBES: dict[str, Callable[[], Figures]] = {x.__name__: x for x in (rows, served, minilm, buffer)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.updates", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROBE", help=f"of {', '.join(PROBES)}")
    if unknown := set(names := parser.parse_args().names or PROBES) - PROBES.keys():
        parser.error(f"no probe is named {min(unknown)!r}")
    print(json.dumps({name: PROBES[name]() for name in names}, indent=2))


if __name__ == "__main__":
    main()
