"""Calibration data, read one batch at a time and checked as a call's arguments are."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion_backend.calling.arguments import Arguments, Entries, Items
from fusion_backend.calling.interface import Interface
from fusion_backend.calling.sharing import repeated
from fusion_backend.calling.tensors import dtype_name, is_tensor, is_torch, plain
from fusion_backend.errors import InputError, OptionError
from fusion_backend.graph import dtypes
from fusion_backend.quantization.settings import Settings


@dataclass(frozen=True)
class Batch:
    name: str
    tensors: list[Any]
    sizes: dict[str, int]

    @classmethod
    def of(cls, name: str, interface: Interface, args: Any, kwargs: Any) -> "Batch":
        given = zip(interface.limits.inputs, interface.arguments.read(args, kwargs), strict=True)
        tensors = [plain(spec.name, x) for spec, x in given]
        sizes = interface.limits.check(tensors)
        return cls(name, repeated(interface.limits.inputs, tensors, sizes), sizes)

    def copy(self) -> "Batch":
        """A stream may write each of its batches into one buffer."""
        tensors = [x.clone() if is_torch(x) else x.copy() for x in self.tensors]
        return Batch(self.name, tensors, self.sizes)


class Batches:
    def __init__(self, data: Any, interface: Interface, settings: Settings) -> None:
        if is_tensor(data) or isinstance(data, Mapping | str) or not _is_iterable(data):
            raise OptionError(
                f"calib_data must be an iterable of batches, not a {type(data).__name__}. "
                "For one batch, pass [batch]"
            )
        self._data, self._interface, self._settings = data, interface, settings

    @property
    def count(self) -> int | None:
        """How many there will be, if that is known."""
        try:
            known = [len(self._data) if isinstance(self._data, Sized) else None]
        except TypeError:  # a DataLoader of a stream
            known = []
        return min(filter(None, [*known, self._settings.num_calib_batches]), default=None)

    def __iter__(self) -> Iterator[Batch]:
        index = -1
        for index, item in enumerate(
            itertools.islice(self._data, self._settings.num_calib_batches)
        ):
            yield self._read(f"batch {index} of calib_data", item)
        if index < 0:
            raise InputError("calib_data is empty. An iterator that was used before is empty too")

    def _read(self, name: str, item: Any) -> Batch:
        interface, pick = self._interface, self._settings.calib_input_fn
        call = _as_call(pick(item) if pick else item, interface.arguments)
        try:
            given = zip(interface.limits.inputs, interface.arguments.read(*call), strict=True)
            tensors = [plain(spec.name, x) for spec, x in given]
        except InputError as error:
            raise InputError(
                f"{name}: {error}. If a batch holds labels too, calib_input_fn picks the inputs"
            ) from None
        try:
            sizes = interface.limits.check(tensors)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        for spec, tensor in zip(interface.limits.inputs, tensors, strict=True):
            if dtype_name(tensor) in dtypes.FLOATS:
                values = tensor.double().numpy() if is_torch(tensor) else tensor
                # A mask may hold -inf. If that reaches a layer, calibration finds it there.
                if not (values < np.inf).all():
                    raise InputError(f"{name}: input {spec.name!r} holds NaN or inf")
        return Batch(name, repeated(interface.limits.inputs, tensors, sizes), sizes)


def _is_iterable(data: Any) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")


def _as_call(item: Any, arguments: Arguments) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Read a batch as `example_inputs` is read, but a list may be a tuple from a DataLoader."""
    first_name, first = next(iter(arguments.given.items()), ("", None))
    if isinstance(item, Mapping):
        is_argument = isinstance(first, Entries) and not isinstance(item.get(first_name), Mapping)
        return ((item,), {}) if is_argument else ((), item)
    if isinstance(item, list) and isinstance(first, Items):
        is_nested = bool(item) and isinstance(item[0], list | tuple)
        return (tuple(item) if is_nested and not isinstance(first.items[0], Items) else (item,)), {}
    return (tuple(item) if type(item) is tuple or isinstance(item, list) else (item,)), {}
