"""Checking an update against the model's weights, before anything changes."""

import difflib
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion_backend.calling.definition import Definition
from fusion_backend.calling.tensors import dtype_name, is_tensor, plain, to_array
from fusion_backend.errors import IdOutOfRangeError, InputError
from fusion_backend.graph import Array, Graph, dtypes
from fusion_backend.graph.graph import every_node
from fusion_backend.graph.remaking import Rows
from fusion_backend.graph.weights import Weight, constants_of, digest, origins, raw_bytes


@dataclass(frozen=True)
class Update:
    """The arrays may still be the caller's own."""

    values: Mapping[str, Array]
    rows: Mapping[str, Rows]

    def only(self, names: Container[str]) -> "Update":
        values = {name: x for name, x in self.values.items() if name in names}
        return Update(values, {name: x for name, x in self.rows.items() if name in names})


class Catalog:
    """The weights of one model, whatever their values."""

    def __init__(self, symbol: Definition) -> None:
        graph, interface = symbol._graph, symbol._interface
        state = graph.inputs[len(interface.limits.inputs) :]
        read = origins(constants_of(graph))
        self.read = frozenset(read)  # the names behind the graph's constants
        self.state = {node.name: place for place, node in enumerate(state)}
        self._weights = {x.name: Weight(x.dtype, x.shape) for x in (*read.values(), *state)}
        self._weights.update(interface.weights)
        self._roundings = dict(_roundings(graph))

    def check(self, values: Mapping[str, Any], rows: Mapping[str, tuple[Any, Any]]) -> Update:
        arrays: dict[str, Array] = {}
        for given, value in values.items():
            name, weight = self._find(given)
            if weight.why_frozen and not weight.digest:  # even its dtype and shape may be unknown
                raise _frozen(given, weight)
            array = _as_array(f"the weight {given!r}", given, value, weight.dtype, weight.shape)
            if weight.why_frozen and digest(array) != weight.digest:
                raise _frozen(given, weight)
            if name not in arrays:
                self._check_range(given, name, array)
                arrays[name] = array
            elif not _same(arrays[name], array):
                raise InputError(
                    f"the weight {given!r} is tied to {name!r}, and their values differ"
                )

        patches: dict[str, Rows] = {}
        for given, (ids, new) in rows.items():
            name, weight = self._find(given)
            if weight.why_frozen:
                raise _frozen(given, weight)
            if name in arrays or name in patches:
                raise InputError(f"the update has the table {name!r} twice")
            patches[name] = _as_rows(given, weight, ids, new)
            self._check_range(given, name, patches[name].values)
        return Update(arrays, {name: x for name, x in patches.items() if len(x.ids)})

    def _find(self, name: str) -> tuple[str, Weight]:
        if name not in self._weights:
            near = difflib.get_close_matches(str(name), self._weights, cutoff=0)
            hint = f"The nearest are: {', '.join(near)}" if near else "It has none"
            raise InputError(f"the model has no weight {name!r}. {hint}")
        name = self._weights[name].tied_to or name
        return name, self._weights[name]

    def _check_range(self, given: str, name: str, array: Array) -> None:
        """A new conversion would have kept such a weight's layer in float32."""
        if (low := self._roundings.get(name)) is None or array.dtype != np.float32:
            return
        peak = np.maximum(-array.min(initial=0), array.max(initial=0))
        if low == "int8":
            if not np.isfinite(peak):
                raise InputError(f"the weight {given!r} holds NaN or inf, which int8 cannot")
        elif not peak <= (largest := dtypes.largest(low)):
            magnitudes = np.abs(array)
            if (peak := magnitudes.max(initial=0, where=magnitudes < np.inf)) > largest:
                raise InputError(f"the weight {given!r} holds {peak:g}, too large for {low}")


def _frozen(name: str, weight: Weight) -> InputError:
    return InputError(f"the weight {name!r} cannot change: {weight.why_frozen}")


def _roundings(graph: Graph) -> Iterator[tuple[str, str]]:
    """The weights that are rounded, each with the type that it must fit."""
    for node in every_node(graph):
        is_int8 = any(x.op == "dequantize_rows" for x in (node, *node.inputs))
        for source in filter(lambda x: x.is_constant, node.inputs):
            low = "int8" if is_int8 else (node if node.op == "amp_cast" else source).dtype
            if is_int8 or low in dtypes.LOW_FLOATS:
                yield from ((name, low) for name in origins([source]))


def _as_array(what: str, name: str, value: Any, dtype: str, shape: Any) -> Array:
    if not is_tensor(value) and not isinstance(value, np.generic):
        raise InputError(f"{what} must be a tensor or an array, not {type(value).__name__}")
    value = plain(name, value)
    if dtype_name(value) != dtype:
        raise InputError(f"{what} must be {dtype}, not {dtype_name(value)}")
    if tuple(value.shape) != shape:
        raise InputError(f"{what} must have the shape {list(shape)}, not {list(value.shape)}")
    array: Array = to_array(value).view(dtypes.numbers(dtype))
    return array


def _as_rows(name: str, weight: Weight, ids: Any, rows: Any) -> Rows:
    if not weight.shape:
        raise InputError(f"the weight {name!r} is one number, and has no rows")
    if isinstance(ids, list | tuple | range):
        ids = np.array(ids, None if ids else np.int64, ndmin=1) if _is_flat(ids) else None
    if not (is_tensor(ids) and ids.ndim == 1 and "int" in dtype_name(ids)):
        found = f", not {dtype_name(ids)}{list(ids.shape)}" if is_tensor(ids) else ""
        raise InputError(f"the ids for {name!r} must be integers along one axis{found}")
    ids, (count, *row) = to_array(plain(name, ids)), weight.shape
    for place in np.flatnonzero((ids < 0) | (ids >= count))[:1]:
        raise IdOutOfRangeError(
            f"ids[{place}]: id {ids[place]} is outside table {name!r} ({count} rows)"
        )
    values = _as_array(f"the rows for {name!r}", name, rows, weight.dtype, (len(ids), *row))
    ids, from_the_end = np.unique(ids[::-1], return_index=True)  # the last for an id counts
    return Rows(ids.astype(np.int64), values[len(values) - 1 - from_the_end])


def _is_flat(items: Any) -> bool:
    return all(isinstance(x, int | float | np.number) for x in items)


def _same(a: Array, b: Array) -> bool:
    return a.__array_interface__ == b.__array_interface__ or raw_bytes(a) == raw_bytes(b)
