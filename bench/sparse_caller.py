"""The process of one engine in `bench.sparse`. It imports torch only if it is told to."""

import importlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np


def load(engine: str, path: str, threads: int) -> Callable[..., Any]:
    if engine == "onnxruntime":
        import onnxruntime as ort

        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        names = [argument.name for argument in session.get_inputs()]
        return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))
    if engine == "fusion-beside-torch":
        importlib.import_module("torch")
    import fusion_backend as fb

    return fb.load(path)


def main(engine: str, path: str, inputs: str, count: str, threads: str) -> None:
    call, calls = load(engine, path, int(threads)), [*zip(*np.load(inputs).values(), strict=True)]
    for arguments in calls:
        call(*arguments)
    times = []
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            time.sleep(0.1)
            for index, pause in enumerate(np.random.default_rng(0).uniform(5, 50, int(count))):
                time.sleep(pause / 1000)
                start = time.perf_counter()
                call(*calls[index % len(calls)])
                times.append(time.perf_counter() - start)
        finally:
            neighbour.kill()
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
