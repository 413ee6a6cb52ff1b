"""Time a call every 5 to 50 ms, beside one busy process.

Whether a call stalls depends on where its threads land. So each engine warms up before the
neighbour starts, and does so in several new processes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree as pytree

import fusion_backend as fb
from bench import machine
from bench.engines import NO_TELEMETRY, Task, as_tensors
from bench.engines.onnx_runtime import exported
from bench.rows import ROWS, WORKLOADS
from bench.table import duration, grid

ENGINES = ("fusion", "fusion-beside-torch", "onnxruntime")


def prepare(name: str, folder: Path) -> dict[str, Path]:
    """The file of each engine, and that of the inputs."""
    torch.manual_seed(0)
    row, rng = ROWS[name], np.random.default_rng(0)
    model, example = WORKLOADS[row.workload].build().eval(), row.draw(rng)
    calls = [pytree.tree_leaves(row.draw(rng)) for _ in range(64)]
    np.savez(inputs := folder / f"{name}.npz", *map(np.stack, zip(*calls, strict=True)))
    fb.optimize(model, as_tensors(example)).save(saved := folder / f"{name}.fused")
    onnx = exported(Task(model, example, True, machine.cores(), 1, folder))
    return {"inputs": inputs, **dict.fromkeys(ENGINES, saved), "onnxruntime": onnx}


def times_in_a_new_process(engine: str, files: dict[str, Path], calls: int) -> list[float]:
    arguments = (engine, files[engine], files["inputs"], calls, machine.cores())
    command = [sys.executable, "-m", "bench.sparse_caller", *map(str, arguments)]
    times: list[float] = json.loads(subprocess.check_output(command))
    return times


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.sparse", description=__doc__)
    parser.add_argument("--rows", default="widedeep-1,widedeep-16,widedeep-256,minilm-1x32")
    parser.add_argument("--processes", type=int, default=3, help="for each engine and row (3)")
    parser.add_argument("--calls", type=int, default=70, help="in each process (70)")
    options = parser.parse_args(arguments)
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.rows.split(","):
            files, times = prepare(name, Path(folder)), {x: list[float]() for x in ENGINES}
            for engine in ENGINES * options.processes:
                times[engine] += times_in_a_new_process(engine, files, options.calls)
            cells = (map(duration, np.percentile(each, [50, 99])) for each in times.values())
            lines.append([name, *map(" / ".join, cells)])
    print(grid("p50 / p99 beside a busy process", ["Row", *ENGINES], lines))


if __name__ == "__main__":
    os.environ.update(NO_TELEMETRY)
    main()
