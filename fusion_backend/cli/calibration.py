"""Files of many rows, as the batches on which int8 is calibrated."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fusion_backend.calling.arguments import bind
from fusion_backend.calling.interface import Interface
from fusion_backend.calling.shapes import Limits
from fusion_backend.calling.values import as_call, batch_names
from fusion_backend.cli.reading import read_inputs
from fusion_backend.cli.texts import read_texts
from fusion_backend.graph import Array
from fusion_backend.text.padding import calibration_batches
from fusion_backend.text.tokens import Tokenizer

_MOST_ROWS = 32


def read_batches(interface: Interface, files: Sequence[str]) -> list[Any]:
    """Each file holds all the inputs."""
    if interface.text:
        tokenizer = Tokenizer(interface.text)
        return calibration_batches(interface, [x for f in files for x in read_texts(tokenizer, f)])
    batches = []
    for file in files:
        for tensors in _cut(interface.limits, read_inputs(interface, [file])):
            args, kwargs = as_call(interface.arguments, tensors)
            batches.append(bind(interface.arguments.parameters, args, kwargs) if kwargs else args)
    return batches


def _cut(limits: Limits, tensors: Sequence[Array]) -> Iterator[Sequence[Array]]:
    """Inputs that differ in their number of rows, as ragged bags do, stay whole."""
    counts = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
    batches = [spec.shape[0] for spec in limits.inputs if spec.shape]
    fixed = {size for size in batches if isinstance(size, int)}
    rows = counts.pop() if len(counts) == 1 else 0
    if not rows or not batches or rows <= max(fixed, default=0) or 0 in fixed:
        yield tensors
    elif fixed:
        size = max(fixed)
        for start in range(0, rows, size):  # the last batch is filled up from the first rows
            yield [x.take(range(start, start + size), 0, mode="wrap") for x in tensors]
    else:
        highest = (limits.ranges[name].highest or rows for name in batch_names(limits))
        most = min([_MOST_ROWS, *highest])
        yield from zip(*(np.array_split(x, math.ceil(rows / most)) for x in tensors), strict=True)
