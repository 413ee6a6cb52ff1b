"""The files that are served, and how they change.

A model is never mapped from the operator's own file: `cp` over that would change the weights under
a running call, or cut them off. It is mapped from a sealed copy in memory, which workers share.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import IO, Self, TypeAlias

from fusion_backend import artifact
from fusion_backend.errors import FusionError

Stamp: TypeAlias = tuple[int, ...]  # of a file: it differs once the file has changed

POLL_SECONDS = 0.25
_SUFFIX = ".fused"
_GONE_SECONDS = 10.0  # so that a file which is deleted and written again is never missed


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A file as it was at one moment. Its memory is free once nothing holds or maps it."""

    name: str
    path: Path
    copy: IO[bytes]

    @classmethod
    def take(cls, name: str, path: Path) -> Self:
        """A copy that a writer tears fails its checksum, and the writer's last change is seen."""
        return cls(name, path, open(artifact.seal(path), "rb"))

    def __del__(self) -> None:
        self.copy.close()


class Files:
    """One file, or those of a folder. A model is named after its file."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_folder = path, path.is_dir()
        self._last_seen: dict[Path, float] = {}
        try:
            self._last_look = self._look()
        except OSError as error:
            raise FusionError(f"cannot read {error.filename}: {error.strerror}") from None
        if not self._last_look:
            lack = f"has no {_SUFFIX} file" if self._is_folder else "is not a file or a folder"
            raise FusionError(f"{path} {lack}. `fusion-backend optimize` makes a model's file")
        self._reported = dict(self._last_look)
        self.at_start = {_name(file): file for file in self._last_look}

    def changes(self) -> Iterator[tuple[str, Path | None]]:
        """Each model whose file changed and has been still since the last look, or is gone."""
        before = self._last_look
        try:
            self._last_look = now = self._look()
        except OSError:  # as on a network's disk, for a while
            return
        for path, stamp in now.items():
            if stamp == before.get(path) != self._reported.get(path):
                self._reported[path] = stamp
                yield _name(path), path
        for path, seen in list(self._last_seen.items()):
            if self._is_folder and path not in now and monotonic() - seen > _GONE_SECONDS:
                del self._last_seen[path]
                self._reported.pop(path, None)
                yield _name(path), None

    def _look(self) -> dict[Path, Stamp]:
        paths = sorted(filter(_is_model, self._path.iterdir())) if self._is_folder else [self._path]
        found = {path: stamp_of(path) for path in paths if path.is_file()}
        self._last_seen |= dict.fromkeys(found, monotonic())
        return found


def stamp_of(path: Path) -> Stamp:
    facts = path.stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _is_model(path: Path) -> bool:
    return path.suffix == _SUFFIX and not path.name.startswith(".")


def _name(path: Path) -> str:
    """A file's name need not be Unicode, as JSON and the metrics' labels must."""
    return path.stem.encode(errors="replace").decode()
