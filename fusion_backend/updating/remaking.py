"""Following recipes on this machine."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from fusion_backend import native
from fusion_backend.calling.definition import Definition
from fusion_backend.errors import FusionError, InputError
from fusion_backend.graph import Array, Graph
from fusion_backend.graph.remaking import Remaker
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.program import Program
from fusion_backend.updating.checks import Update


def remaker(symbol: Definition, context: Context, update: Update) -> Remaker:
    """It has copies of the whole weights, so the caller may go on changing its own."""
    values = {name: _copy(array) for name, array in update.values.items()}
    run = functools.partial(_run, context, symbol._is_native)
    return Remaker(symbol._graph, values, update.rows, run, _copy)


@contextlib.contextmanager
def explained(update: Update) -> Iterator[None]:
    """A recipe may come from a file or a plugin, and so fail in any way."""
    try:
        yield
    except (FusionError, MemoryError):
        raise
    except Exception as error:
        first, *others = *update.values, *update.rows
        names = f"{first!r} and {len(others)} more" if others else repr(first)
        raise InputError(f"cannot update {names}: {error}") from error


def _run(context: Context, is_native: bool, graph: Graph, inputs: Sequence[Array]) -> Array:
    own = context.for_other_weights()
    own.check_shapes, own.arenas = None, native.Arenas()
    result: Array = Program(graph, own, native=is_native).run(inputs, {}, False)[0]
    return result


def _copy(array: Array) -> Array:
    """On huge pages, as capture's is."""
    copy = native.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
