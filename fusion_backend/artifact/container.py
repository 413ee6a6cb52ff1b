"""The bytes of a file: a safetensors header, the tensors, and one checksum over both.

A file is always copied, and never mapped: what is then done to it cannot reach a loaded model.
"""

import contextlib
import hashlib
import json
import math
import mmap
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from fusion_backend import native
from fusion_backend._util.formats import foreign_format
from fusion_backend._util.memory_files import forbid_changes, is_sealed, memory_file
from fusion_backend.artifact.values import expect, typed
from fusion_backend.errors import ArtifactError
from fusion_backend.graph import Array, dtypes
from fusion_backend.graph.weights import raw_bytes

FORMAT, VERSION = "fusion-backend", 2

StrPath: TypeAlias = str | os.PathLike[str]
_Place: TypeAlias = tuple[np.dtype[Any], list[int], int, int]  # dtype, shape, start, stop

_PREFIX = 8  # bytes that give the header's length
_MAX_HEADER = 100_000_000  # safetensors' own limit
_ALIGNMENT = 64
_CHUNK = 1 << 20  # small enough to be hashed while it is in cache
_BLANK = "0" * 64
_DTYPES = {
    "BOOL": np.dtype("bool"),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_CUT_SHORT = "it was truncated while it was being read"
_FROM_TORCH_SAVE = "it is a zip file or a pickle, as torch.save writes, and not a safetensors file"
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Tensor:
    """A tensor to write. Its data is fetched when its turn comes, so few are in memory at once."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: Callable[[], Array]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Contents:
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Array]


def write(path: StrPath, metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
    # The format allows no gaps, so the order alone aligns a tensor: as well as its size does.
    order = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, _ALIGNMENT))
    own = {"sha256": _BLANK, "format": FORMAT}
    entries: dict[str, Any] = {"__metadata__": {**own, **metadata}}
    end = 0
    for name in order:
        start, end = end, end + (tensor := tensors[name]).nbytes
        code = _CODES[tensor.dtype]
        entries[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(_PREFIX + len(text)) % _ALIGNMENT)
    expect(len(text) <= _MAX_HEADER, f"its graph takes more than {_MAX_HEADER:,} bytes")
    head = len(text).to_bytes(_PREFIX, "little") + text

    with replacing(path) as file:
        digest = hashlib.sha256(head)
        file.write(head)
        for name in order:
            data = raw_bytes(tensors[name].data())
            digest.update(data)
            file.write(data)
        file.seek(head.index(_BLANK.encode()))
        file.write(digest.hexdigest().encode())


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A reader finds the old file or the whole of the new one, after a power cut too."""
    target = Path(os.path.realpath(path))
    expect(target.is_file() or not target.exists(), "something other than a file has that name")
    temporary = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@dataclass(frozen=True)
class _Header:
    raw: bytes  # with the prefix
    metadata: Mapping[str, Any]
    places: Mapping[str, _Place]

    def contents(self, data: Array) -> Contents:
        tensors = {}
        for name, (dtype, shape, start, stop) in self.places.items():
            try:
                tensors[name] = data[start:stop].view(dtype).reshape(shape)
            except ValueError:  # an empty one may have sizes whose product overflows
                raise ArtifactError(f"the tensor {name!r} has the shape {shape}") from None
        return Contents(self.metadata, tensors)


def read(path: StrPath) -> Contents:
    """Read a file into this process's own memory, where large tables get huge pages."""
    with _opened(path) as (descriptor, size):
        header = _read_header(descriptor, size)
        data, start = native.allocate(size - len(header.raw)), 0
        for chunk in _verified_data(descriptor, size, header):
            data.data[start : start + len(chunk)] = chunk
            start += len(chunk)
    return header.contents(data)


def read_plain(path: StrPath) -> Contents:
    """Read a safetensors file that anyone wrote. It has no checksum, and may have bfloat16."""
    with _opened(path) as (descriptor, size):
        start = os.pread(descriptor, _PREFIX + 1, 0)
        expect(not start.startswith((b"PK\3\4", b"\x80\x02\x8a")), _FROM_TORCH_SAVE)
        raw, entries = _read_entries(descriptor, size, "a safetensors file")
        metadata = typed(entries.pop("__metadata__", None) or {}, dict, "its metadata")
        known = _DTYPES | {"BF16": dtypes.numbers("bfloat16")} if b'"BF16"' in raw else _DTYPES
        header = _Header(raw, metadata, _places(entries, size, len(raw), known))
        data = np.empty(size - len(raw), np.uint8)
        with open(descriptor, "rb", closefd=False) as file:
            file.seek(len(raw))
            expect(file.readinto(data.data) == len(data), _CUT_SHORT)
    return header.contents(data)


def seal(path: StrPath) -> int:
    """The descriptor of a checked copy in memory that nobody can change. The caller closes it."""
    with naming(path), _opened(path) as (descriptor, size):
        header = _read_header(descriptor, size)
        with open(memory_file(FORMAT), "wb") as copy:
            copy.write(header.raw)
            copy.writelines(_verified_data(descriptor, size, header))
            copy.flush()
            forbid_changes(copy.fileno())
            return os.dup(copy.fileno())


def map_sealed(descriptor: int) -> Contents:
    """Map the copy that `seal` made. All the processes that map it share its pages."""
    expect(is_sealed(descriptor), "it is not a sealed copy")
    size = os.fstat(descriptor).st_size
    header = _read_header(descriptor, size)
    # Nothing writes to it. But torch takes only arrays that could be written, and copies others.
    pages = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
    return header.contents(np.frombuffer(pages, np.uint8)[len(header.raw) :])


@contextlib.contextmanager
def naming(path: StrPath, verb: str = "load") -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except ArtifactError as error:
        raise ArtifactError(f"cannot {verb} {os.fspath(path)}: {error}") from error.__cause__


@contextlib.contextmanager
def _opened(path: StrPath) -> Iterator[tuple[int, int]]:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # else a pipe waits for a writer
        try:
            status = os.fstat(descriptor)
            expect(stat.S_ISREG(status.st_mode), "it is not a regular file")
            yield descriptor, status.st_size
        finally:
            os.close(descriptor)
    except OSError as error:
        raise ArtifactError(error.strerror) from error


def _read_header(descriptor: int, size: int) -> _Header:
    start = os.pread(descriptor, _PREFIX + 1, 0)
    if start[_PREFIX:] != b"{" and (advice := foreign_format(f"/proc/self/fd/{descriptor}")):
        raise ArtifactError(advice)
    expect(not start.startswith(b"PK\3\4"), "it is a zip file, as a .pt2 is: optimize that first")
    raw, entries = _read_entries(descriptor, size, "a saved model")

    metadata = entries.pop("__metadata__", None)
    is_ours = isinstance(metadata, dict) and metadata.get("format") == FORMAT
    expect(is_ours, f"it is a safetensors file, but not a model that {FORMAT} saved")
    _check_version(metadata.get("version"))
    checksum = metadata.get("sha256")
    expect(
        isinstance(checksum, str) and re.fullmatch("[0-9a-f]{64}", checksum), "it lacks a checksum"
    )

    expect(len(raw) % _ALIGNMENT == 0, "it was altered: its tensors are not aligned")
    return _Header(raw, metadata, _places(entries, size, len(raw), _DTYPES))


def _read_entries(descriptor: int, size: int, kind: str) -> tuple[bytes, dict[str, Any]]:
    """A header with its prefix, and what it holds."""
    start = os.pread(descriptor, _PREFIX + 1, 0)
    expect(len(start) > _PREFIX, f"it is truncated: it has {len(start)} bytes")
    length = _PREFIX + int.from_bytes(start[:_PREFIX], "little")
    expect(start[_PREFIX:] == b"{" and length <= _PREFIX + _MAX_HEADER, f"it is not {kind}")
    expect(length <= size, f"it is truncated: it has {size:,} bytes, and its header {length:,}")
    raw = os.pread(descriptor, length, 0)
    try:
        return raw, json.loads(raw[_PREFIX:].decode())
    except (ValueError, RecursionError) as error:
        raise ArtifactError(f"its header is damaged: {error}") from None


def _places(
    entries: Mapping[str, Any], size: int, length: int, known: Mapping[str, np.dtype[Any]]
) -> dict[str, _Place]:
    """Where the tensors lie, in a file of `size` bytes whose header has `length`."""
    places = {name: _place(name, entry, known) for name, entry in entries.items()}
    end = 0
    for name in sorted(places, key=lambda name: places[name][2:]):
        dtype, _, first, last = places[name]
        expect(first == end, f"the tensor {name!r} does not start where the one before it ends")
        expect(first % dtype.itemsize == 0, f"the tensor {name!r} is not aligned")
        end = last
    expect(size >= length + end, f"it is truncated: it has {size:,} of {length + end:,} bytes")
    expect(size == length + end, f"it was altered: {size - length - end:,} bytes follow its end")
    return places


def _check_version(version: Any) -> None:
    is_number = isinstance(version, str) and re.fullmatch("[1-9][0-9]{0,8}", version)
    expect(is_number, f"its format version is {version!r}, which is not a version number")
    expect(
        int(version) <= VERSION,
        f"its format version {version} is newer than {VERSION}, the last that this release "
        f"reads: upgrade {FORMAT}",
    )


def _place(name: str, entry: Any, known: Mapping[str, np.dtype[Any]]) -> _Place:
    what = f"the tensor {name!r}"
    code = typed(typed(entry, dict, what).get("dtype"), str, f"the dtype of {what}")
    expect(code in known, f"{what} has the unknown dtype {code!r}")
    shape, offsets = (
        typed(entry.get(k), list, f"the {k} of {what}") for k in ("shape", "data_offsets")
    )
    are_sizes = all(type(n) is int and 0 <= n < 1 << 62 for n in (*shape, *offsets))
    expect(are_sizes and len(shape) <= 64 and len(offsets) == 2, f"{what} has a damaged entry")
    (start, stop), dtype = offsets, known[code]
    fits = stop - start == math.prod(shape) * dtype.itemsize
    expect(fits, f"{what} has {stop - start} bytes, which is not {dtype}{shape}")
    return dtype, shape, start, stop


def _verified_data(descriptor: int, size: int, header: _Header) -> Iterator[bytes]:
    """What follows the header, in pieces. Raises after the last if the checksum differs."""
    checksum = header.metadata["sha256"]
    digest = hashlib.sha256(header.raw.replace(checksum.encode(), _BLANK.encode(), 1))
    position = len(header.raw)
    while position < size:
        chunk = os.pread(descriptor, min(_CHUNK, size - position), position)
        expect(chunk, _CUT_SHORT)
        digest.update(chunk)
        position += len(chunk)
        yield chunk
    expect(digest.hexdigest() == checksum, "it was altered or damaged: its checksum does not match")
