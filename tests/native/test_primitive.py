from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusion_backend import native
from fusion_backend.onednn import Arg
from tests.helpers import LIBRARY, needs_onednn
from tests.native.harness import assert_close

pytestmark = needs_onednn

SHAPES = {Arg.SRC: (30, 200), Arg.WEIGHTS: (200, 50), Arg.DST: (30, 50)}


def matmul(threads, shapes=SHAPES):
    source, weights, destination = map(LIBRARY.strided, SHAPES.values())
    implementation = next(LIBRARY.matmul(source, weights, None, destination, threads=threads))
    primitive = implementation.create()
    layouts = {arg: implementation.layout(arg) for arg in [*SHAPES, Arg.SCRATCHPAD]}
    arguments = [
        (arg, layouts[arg].handle.address, (slot, 0, "float32", shape, (shape[1], 1)), slot == 2)
        for slot, (arg, shape) in enumerate(shapes.items())
    ]
    scratchpad = layouts[Arg.SCRATCHPAD].handle.address, layouts[Arg.SCRATCHPAD].nbytes
    owner = primitive, layouts
    step = native.primitive(primitive.handle.address, arguments, scratchpad, "mm", owner, threads)
    ports = [(slot, "float32", shape) for slot, shape in enumerate(shapes.values())]
    return native.Plan([step], ports[:2], ports[2:], {}, {}, native.Arenas())


@pytest.mark.parametrize("count", [1, 2])
def test_calls_at_once_keep_their_memory_and_thread_counts(count):
    plan = matmul(count)

    def call(_):
        a, b = torch.randn(SHAPES[Arg.SRC]), torch.randn(SHAPES[Arg.WEIGHTS])
        expected = a @ b
        native.set_max_threads(3)
        assert_close(plan.run([a, b], True)[0], expected, atol=1e-4)
        assert native.max_threads() == 3

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(call, range(30)))


def test_operand_smaller_than_its_descriptor():
    with pytest.raises(ValueError, match="needs 6000 bytes, but has 5800"):
        matmul(1, SHAPES | {Arg.DST: (29, 50)})


@pytest.mark.skipif(native.SANITIZED, reason="the sanitizer may see the write first")
@pytest.mark.parametrize("count", [95, 96])
def test_guard_bytes_find_a_write_past_a_temporary(count):
    """The primitive writes 96 numbers, whatever its step says."""
    source, claimed = LIBRARY.strided([96]), LIBRARY.strided([count])
    primitive = LIBRARY.reorder(source, source, 1).create()
    arguments = [
        (Arg.SRC, source.handle.address, (0, 0, "float32", (96,), (1,)), False),
        (Arg.DST, claimed.handle.address, (1, 0, "float32", (count,), (1,)), True),
    ]
    step = native.primitive(primitive.handle.address, arguments, None, "reorder", primitive, 1)
    places = {1: (64, 4 * count)}
    plan = native.Plan([step], [(0, "float32", (96,))], [], {}, places, native.Arenas(), 64)
    if count == 96:
        assert plan.run([torch.ones(96)], True) == []
    else:
        with pytest.raises(RuntimeError, match="reorder wrote past the end of slot 1"):
            plan.run([torch.ones(96)], True)
