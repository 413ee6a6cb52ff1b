"""A model's outputs as .npz, .npy or JSON."""

import io
import json
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import typer

from fusion_backend.errors import FusionError
from fusion_backend.graph import Array


def check_target(target: Path, flag: str, reads: Iterable[str]) -> None:
    """Refuse, before any long work, a file that cannot be written or that the command reads."""
    if not target.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {str(target.parent)!r}", param_hint=flag)
    for read in reads:
        for path in map(Path, (read, read.partition("=")[2], read.rpartition(":")[0])):
            if target.exists() and path.is_file() and target.samefile(path):
                raise typer.BadParameter(f"{str(target)!r} is also read", param_hint=flag)


def as_json(outputs: Mapping[str, Array]) -> bytes:
    """JSON has no NaN or infinity, so they are written as the server writes them: as text."""
    document = {}
    for name, array in outputs.items():
        if array.dtype.kind == "c":
            raise FusionError(f"output {name!r} is complex, which JSON cannot carry: use .npz")
        array = _portable(array)
        if (odd := ~np.isfinite(array)).any():
            array = array.astype(object)
            array[odd] = [json.dumps(value) for value in array[odd]]
        document[name] = array.tolist()
    return json.dumps(document).encode() + b"\n"


def as_npy(outputs: Mapping[str, Array]) -> bytes:
    if len(outputs) != 1:
        raise FusionError(f"a .npy file holds one array, and there are {len(outputs)}: use .npz")
    np.save(buffer := io.BytesIO(), _portable(*outputs.values()))
    return buffer.getvalue()


def as_npz(outputs: Mapping[str, Array]) -> bytes:
    # np.savez would take an output that is called "file" for its own argument.
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in outputs.items():
            archive.writestr(f"{name}.npy", as_npy({name: array}))
    return buffer.getvalue()


FORMATS: dict[str, Callable[[Mapping[str, Array]], bytes]] = {
    ".json": as_json,
    ".npy": as_npy,
    ".npz": as_npz,
}


def _portable(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
