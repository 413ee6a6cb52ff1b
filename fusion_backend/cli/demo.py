"""`fusion-backend demo`: a Wide & Deep model of Criteo's shape, before and after fusion."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from rich.console import Console
from torch import Tensor, nn

import fusion_backend as fb
from fusion_backend import config
from fusion_backend.cli.output import column, heading, make_table
from fusion_backend.runtime.cpus import thread_count
from fusion_backend.subgraph.backends import choose_backends

_ID_COLUMNS, _NUMBER_COLUMNS = 26, 13
_TABLE_ROWS, _TABLE_WIDTH = 1000, 32
_BATCHES = (1, 16, 256)
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS_IN_A_ROUND = 5, 0.1, 200


class WideDeep(nn.Module):
    """Takes rows of floats: the ids, then the numbers."""

    offsets: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.Embedding(_TABLE_ROWS, _TABLE_WIDTH) for _ in range(_ID_COLUMNS)
        )
        self.wide = nn.Embedding(_ID_COLUMNS * _TABLE_ROWS, 2)
        nn.init.normal_(self.wide.weight, std=0.1)  # A saturated softmax would hide a difference.
        self.register_buffer("offsets", torch.arange(_ID_COLUMNS) * _TABLE_ROWS)
        widths = (_NUMBER_COLUMNS + _ID_COLUMNS * _TABLE_WIDTH, 1024, 512, 256, 2)
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.mlp = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> Tensor:
        ids, numbers = x[:, :_ID_COLUMNS].long(), x[:, _ID_COLUMNS:]
        columns = zip(self.tables, torch.split(ids, 1, dim=1), strict=True)
        embedded = [table(each.squeeze(1)) for table, each in columns]
        deep = self.mlp(torch.cat([numbers, *embedded], dim=1))
        return torch.softmax(deep + self.wide(ids + self.offsets).sum(1), dim=1)


def run(console: Console, backend: str | None, threads: int | None, full: bool) -> None:
    options = config.resolve({"backend": backend, "threads": threads})
    backends = ",".join(name for name, _ in choose_backends(options))
    threads = thread_count(options.threads)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model = WideDeep().eval()
    console.print(f"Wide & Deep on {_ID_COLUMNS} id columns and {_NUMBER_COLUMNS} numbers")

    with console.status("Capturing"):
        captured = fb.capture(model, _random_rows(16))
    _show_graph(console, "Captured", captured, full)
    fast = captured.get_backend_symbol(backends).bind(threads=threads)
    _show_graph(console, f"After {backends}", fast.symbol, full)

    heading(console, f"Median time of a call in float32, threads: {threads}")
    headers = ("batch", "eager (us)", "fused (us)", "speed-up", "largest difference")
    table = make_table(*(column(header, "right") for header in headers))
    with torch.no_grad():
        for batch in _BATCHES:
            rows = _random_rows(batch)
            difference = (fast(rows) - model(rows)).abs().max()
            eager, fused = _race([model, fast], batch)
            times = (f"{eager * 1e6:,.0f}", f"{fused * 1e6:,.0f}", f"{eager / fused:.1f}x")
            table.add_row(str(batch), *times, f"{difference:.1e}")
    console.print(table)
    console.print(f"\nOps left in torch: {len(fast.report().torch_ops)}")


def _random_rows(batch: int) -> Tensor:
    ids = torch.randint(_TABLE_ROWS, (batch, _ID_COLUMNS))
    return torch.cat([ids, torch.randn(batch, _NUMBER_COLUMNS)], dim=1)


def _race(models: Sequence[Callable[[Tensor], Tensor]], batch: int) -> list[float]:
    """Each model's median time. They take turns, so that a busy moment costs all of them alike."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(_ROUNDS):
        pool = [_random_rows(batch) for _ in range(_MOST_CALLS_IN_A_ROUND)]
        for model, taken in zip(models, times, strict=True):
            deadline = time.perf_counter() + _ROUND_SECONDS
            for rows in pool:
                start = time.perf_counter()
                model(rows)
                taken.append(time.perf_counter() - start)
                if time.perf_counter() > deadline:
                    break
    return [statistics.median(taken) for taken in times]


def _show_graph(console: Console, title: str, symbol: fb.Symbol, full: bool) -> None:
    heading(console, f"{title}: {len(symbol.nodes)} nodes")
    if full:
        console.print(str(symbol), soft_wrap=True)
        return
    table = make_table(column("", "right"), column("op"), column("result"), column("replaces"))
    for whole in table.columns[:3]:  # only the list of what a node replaces is wrapped
        whole.no_wrap = True
    if not any(node.subgraph for node in symbol.nodes):
        table.columns.pop()
    for line, count in Counter(map(_describe, symbol.nodes)).items():
        table.add_row(f"{count} x" if count > 1 else "", *line)
    console.print(table)


def _describe(node: fb.Node) -> tuple[str, ...]:
    """A node without its name and its operands, so that those of the 26 columns share a line."""
    result = node.dtype + (str(list(node.shape)) if node.shape else "")
    if node.subgraph is None:
        return node.op, result
    counts = node.subgraph.op_counts().items()
    return node.op, result, ", ".join(f"{count} {op}" if count > 1 else op for op, count in counts)
