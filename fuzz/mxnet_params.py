"""Fuzz the reader of MXNet's `.params` files, byte by byte.

    python -m fuzz.mxnet_params CORPUS_DIR -max_total_time=1800

It may refuse a file with a reason. Any other error is a finding, as is a dense array that takes
more memory than the file's bytes explain.
"""

import contextlib
import io
import math
import sys
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["fusion_backend.importers.mxnet"]):
    from fusion_backend.importers.mxnet.params_file import DENSE, index_params

from fusion_backend._util.decline import Decline
from tests.importers.mxnet import files

LARGEST_SPARSE = 1 << 20  # elements. The graph's shapes refuse a larger one before it is read


def test_one_input(data):
    file = io.BytesIO(data)
    with contextlib.suppress(Decline):
        for stored in index_params(file).values():
            if stored.storage == DENSE or math.prod(stored.shape) <= LARGEST_SPARSE:
                array = stored.read(file)
                assert (array.shape, array.dtype.name) == (stored.shape, stored.dtype)
                assert stored.storage != DENSE or array.nbytes <= 2 * len(data)


def seeds():
    matrix = np.arange(6, dtype="float32").reshape(2, 3)
    yield from (files.dense(matrix, version) for version in range(4))
    yield from (files.dense(matrix.astype(dtype)) for dtype in ("float16", "int64", "bool"))
    yield files.row_sparse((4, 3), [1, 3], matrix)


if __name__ == "__main__":
    for number, record in enumerate(seeds()):
        Path(sys.argv[1], f"seed-{number}").write_bytes(
            files.params({"arg:w": record, "b": record})
        )
    atheris.Setup([*sys.argv, "-malloc_limit_mb=64"], test_one_input)
    atheris.Fuzz()
