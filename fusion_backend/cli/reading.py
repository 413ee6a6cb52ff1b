"""A model's inputs from .npz, .npy and JSON files, which are told apart by their content."""

import io
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fusion_backend.calling.arguments import Entries
from fusion_backend.calling.interface import Interface
from fusion_backend.calling.shapes import TensorSpec
from fusion_backend.calling.values import conform
from fusion_backend.errors import InputError, suggest
from fusion_backend.graph import Array
from fusion_backend.serving.tensors import DATATYPES, Datatype, Signature, finite_float

# What a file holds, under its name. None stands for the next input that has no value yet.
_Entry: TypeAlias = tuple[str | None, Any]


def read_inputs(interface: Interface, files: Sequence[str]) -> list[Array]:
    """An array for each input, in order. A file is `PATH`, `NAME=PATH`, or `-` for stdin."""
    specs = {spec.name: spec for spec in interface.limits.inputs}
    found: dict[str, Any] = {}
    unnamed = []
    for key, value in (entry for file in files for entry in _entries(file, interface)):
        if key is None:
            unnamed.append(value)
        elif name := _input_for(key, interface):
            if name in found:
                raise InputError(f"input {name!r} is given twice")
            found[name] = value
    missing = [name for name in specs if name not in found]
    if len(unnamed) > len(missing):
        raise InputError(f"there are more arrays than the model has inputs: {_listed(specs)}")
    if lacking := missing[len(unnamed) :]:
        raise InputError(f"no file gives input {_listed(lacking)}")
    found.update(zip(missing, unnamed, strict=True))
    return [
        conform(spec, x) if isinstance(x := found[name], np.ndarray) else _from_json(spec, x)
        for name, spec in specs.items()
    ]


def _input_for(key: str, interface: Interface) -> str | None:
    """A dict's column may go by its key alone. As in a call, one that is not read is ignored."""
    names = [spec.name for spec in interface.limits.inputs]
    if key in names:
        return key
    dicts = [x for x in interface.arguments.given.values() if isinstance(x, Entries)]
    if len(matches := [name for x in dicts if (name := f"{x.name}.{key}") in names]) > 1:
        raise InputError(f"{key!r} could be any of the inputs {_listed(matches)}")
    if matches:
        return matches[0]
    is_unread = (not x.exhaustive and key.removeprefix(f"{x.name}.") not in x.absent for x in dicts)
    if dicts and all(is_unread) and key not in interface.arguments.parameters.parameters:
        return None
    raise InputError(f"the model has no input {key!r}. {suggest(key, names)}")


def _entries(file: str, interface: Interface) -> list[_Entry]:
    name, path = file.split("=", 1) if "=" in file and not os.path.exists(file) else (None, file)
    content = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    if content.startswith((b"PK", b"\x93NUMPY")):
        entries = _numpy_entries(path, content)
    else:
        entries = _json_entries(_parse(path, content), interface)
    return [(".".join(filter(None, (name, key))) or None, value) for key, value in entries]


def _numpy_entries(path: str, content: bytes) -> list[_Entry]:
    try:
        loaded = np.load(io.BytesIO(content), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [(None, loaded)]
        arrays = dict(loaded)
    except Exception as error:  # zipfile, zlib and NumPy have a dozen kinds between them
        raise InputError(f"cannot read {path!r} as .npy or .npz: {error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path!r} is a zip file, but not of NumPy arrays")
    # These are the names that np.savez gives to arrays that came with none.
    unnamed = [key for number in range(len(arrays)) if (key := f"arr_{number}") in arrays]
    return [*((None, arrays.pop(key)) for key in unnamed), *arrays.items()]


def _parse(path: str, content: bytes) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"the key {twice[0]!r} is given twice")
        return dict(pairs)

    try:
        return json.loads(content, object_pairs_hook=unique, parse_float=finite_float)
    except ValueError as error:
        raise InputError(f"{path!r} is not .npz, .npy or valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"the JSON in {path!r} is nested too deeply") from None


def _json_entries(document: Any, interface: Interface) -> list[_Entry]:
    specs = interface.limits.inputs
    if not isinstance(document, dict):
        return [(None, document)]
    request: Any = document.get("inputs")
    if _is_request(request):
        fields = ((x.get("name"), x["datatype"], x.get("shape"), x.get("data")) for x in request)
        arrays = Signature(specs, ()).read(fields)
        return [(spec.name, array.copy()) for spec, array in zip(specs, arrays, strict=True)]
    paths = [spec.name.split(".") for spec in specs]
    branches = {".".join(path[:end]) for path in paths for end in range(1, len(path))}
    return list(_leaves(document, branches))


def _is_request(inputs: Any) -> bool:
    """Whether these are the inputs of a request to the server, and no argument of that name."""
    entries = inputs if isinstance(inputs, list) and inputs else [None]
    return all(isinstance(entry, dict) and "datatype" in entry for entry in entries)


def _leaves(tree: Mapping[Any, Any], branches: set[str], prefix: str = "") -> Iterator[_Entry]:
    """An input that lies inside an argument has its key path for a name."""
    for key, value in tree.items():
        if (name := f"{prefix}{key}") in branches and isinstance(value, dict | list):
            parts = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _leaves(parts, branches, f"{name}.")
        else:
            yield name, value


def _from_json(spec: TensorSpec, data: Any) -> Array:
    if spec.dtype not in DATATYPES:
        raise InputError(f"input {spec.name!r} is {spec.dtype}, which JSON cannot carry")
    shape, first = [], data
    while isinstance(first, list):
        shape.append(len(first))
        first = first[0] if first else None
    if isinstance(first, dict):
        raise InputError(f"input {spec.name!r} holds an object; expected lists of numbers")
    if len(shape) != len(spec.shape):
        shape = _shape_of_flat(spec, shape)
    values = data if isinstance(data, list) else [data]
    return Datatype(spec.dtype).from_values(spec.name, shape, values).copy()


def _shape_of_flat(spec: TensorSpec, found: list[int]) -> list[int]:
    """The number of values gives one free size, and no more."""
    fixed = [size for size in spec.shape if isinstance(size, int)]
    free = len(spec.shape) - len(fixed)
    count, unit = math.prod(found), math.prod(fixed)
    if len(found) > 1 or free > 1 or not unit or (count % unit if free else count != unit):
        raise InputError(
            f"input {spec.name!r} has shape {found}; expected lists nested as {list(spec.shape)}"
        )
    return [size if isinstance(size, int) else count // unit for size in spec.shape]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
