"""Whether this CPU computes in float16, bfloat16 or int8, or we emulate them."""

import functools
import logging

import numpy as np

from fusion_backend import native
from fusion_backend.errors import FusionError
from fusion_backend.graph import Array, Graph, dtypes
from fusion_backend.onednn import Arg, Library
from fusion_backend.ops import LAYERS
from fusion_backend.runtime.context import Context

# oneDNN takes bfloat16 on these too, by an emulation of its own that is slower than float32.
_WITHOUT_INSTRUCTIONS = ("avx512_core", "avx512_core_vnni")


def choose_precisions(graph: Graph, context: Context) -> None:
    """Note which low dtypes of the graph's layers have kernels here, and report the rest."""
    used = {node.dtype for node in graph.nodes if node.op in LAYERS} & dtypes.LOW_FLOATS
    for dtype in sorted(used):
        if context.library and has_kernels(context.library, dtype):
            context.features.add(dtype)
            context.notes.append(f"{dtype} layers run on oneDNN's {dtype} kernels")
        else:
            _report_emulation(dtype, context)


def has_int8_kernels(context: Context | None) -> bool:
    """Their portable form is right, but slower than float32."""
    has_kernels = "avx2" in native.cpu_features()
    if context and not has_kernels:
        _report_emulation("int8", context)
    return has_kernels


def _report_emulation(dtype: str, context: Context) -> None:
    message = (
        f"{dtype} is emulated: there is no kernel for it on this CPU, so values are rounded "
        "to it and computed in float32. That is no faster than float32"
    )
    if context.options.strict:
        raise FusionError(f"strict is on, and {message}")
    context.notes.append(message)
    _warn_once(message)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("fusion_backend").warning("%s", message)


@functools.cache
def has_kernels(library: Library, dtype: str) -> bool:
    """Whether oneDNN has a real inner product in `dtype`, that also gives the right answer."""
    shape = (32, 32)
    source, weights = library.strided(shape, dtype=dtype), library.any_layout(shape, dtype)
    found = library.inner_product(source, weights, None, library.strided(shape), threads=1)
    product = next((x for x in found if not x.is_reference), None)
    if product is None or library.isa in _WITHOUT_INSTRUCTIONS:
        return False
    matrix = (np.arange(32 * 32, dtype=np.float32) % 7).reshape(shape)
    arrays: dict[int, Array] = {
        Arg.SRC: matrix.astype(dtypes.numbers(dtype)),
        Arg.WEIGHTS: library.pack(matrix, product.layout(Arg.WEIGHTS), threads=1),
        Arg.DST: np.empty(shape, np.float32),
    }
    product.create().execute(arrays)
    return np.array_equal(arrays[Arg.DST], np.einsum("mk,nk->mn", matrix, matrix))
