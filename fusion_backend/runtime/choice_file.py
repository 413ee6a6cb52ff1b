"""The tuner's choices, remembered on disk."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fusion_backend import native
from fusion_backend.onednn import Library
from fusion_backend.runtime import processor

# Raise it when a kernel changes enough to make old choices wrong.
_GENERATION = 2

_log = logging.getLogger("fusion_backend")


class ChoiceFile:
    """The choices for one CPU, library and thread count. No fault of the disk is an error."""

    def __init__(self, folder: str | None, library: Library, threads: int) -> None:
        machine = (
            _GENERATION,
            processor.identity(),
            native.isa(),
            library.version,
            library.isa,
            threads,
        )
        digest = hashlib.sha256(repr(machine).encode()).hexdigest()[:16]
        base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(folder or Path(base, "fusion-backend"), f"kernels-{digest}.json")

    def read(self) -> dict[str, str]:
        try:
            stored = json.loads(self._path.read_text(encoding="utf-8"))
        except (OSError, ValueError, RecursionError):
            return {}
        pairs = stored.items() if isinstance(stored, dict) else ()
        return {key: choice for key, choice in pairs if isinstance(choice, str)}

    def add(self, choices: Mapping[str, str]) -> None:
        """Keeps what other processes have added, and is never seen half written."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                draft = Path(folder, self._path.name)
                draft.write_text(json.dumps({**self.read(), **choices}, indent=1), encoding="utf-8")
                draft.replace(self._path)
        except OSError as error:
            _log.warning("The tuned choices cannot be kept in %s: %s", self._path.parent, error)
