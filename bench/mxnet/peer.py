"""MXNet's side of the race. It takes a line of JSON for each turn, and answers with another."""

import json
import pickle
import sys
import time
from pathlib import Path

import mxnet as mx
import numpy as np

from bench.mxnet import models

MODELS = {
    "wide-deep": (models.wide_and_deep, models.wide_and_deep_inputs),
    "resnet50": (lambda: models.zoo("resnet50_v1"), models.images(224)),
}


def main(folder: Path, model: str, rows: int) -> None:
    np.random.seed(0)
    build, make_inputs = MODELS[model]
    inputs, symbol_file = make_inputs(rows), folder / "model-symbol.json"
    if not symbol_file.exists():
        models.save(folder / "model", build(), inputs)
    symbol = mx.sym.load(str(symbol_file)).get_backend_symbol("MKLDNN")
    arrays = models.to_mxnet(inputs)
    executor = models.bind(symbol, folder / "model-0000.params", arrays)
    shapes = {name: x.shape for name, x in arrays.items()}
    expected = executor.forward(is_train=False)[0].asnumpy()
    (folder / "call.pickle").write_bytes(pickle.dumps((shapes, inputs, expected)))
    print("[]", flush=True)

    # The inputs are in place, and the result is not copied out: MXNet's best case.
    for line in sys.stdin:
        times, deadline = [], time.perf_counter() + json.loads(line)
        while (start := time.perf_counter()) < deadline:
            executor.forward(is_train=False)[0].wait_to_read()
            times.append(time.perf_counter() - start)
        print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
