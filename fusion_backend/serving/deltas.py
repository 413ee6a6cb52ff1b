"""The delta files beside a served model, applied in order.

The folder is the only log. Each worker and each replica reads it for itself, so one that starts
late replays what the others have applied.
"""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from fusion_backend import artifact
from fusion_backend.artifact import Delta
from fusion_backend.errors import ArtifactError
from fusion_backend.model import FusedModel
from fusion_backend.serving.files import Stamp, stamp_of
from fusion_backend.serving.refusal import log
from fusion_backend.updating.update import update_model


class Deltas:
    """Of one loaded model. `ranker.fused` takes the files `ranker.LABEL.delta`."""

    def __init__(self, name: str, path: Path, model: FusedModel) -> None:
        self._name, self._folder, self._model = name, path.parent, model
        self._saved = lineage = model._symbol._lineage
        self._pattern = re.compile(rf"{re.escape(path.stem)}\.[^.]+\.delta")
        self._last_look: dict[str, Stamp] = {}
        self._settled: dict[str, Stamp] = {}  # the files that need no other look, as they were
        self._early: dict[str, int] = {}  # those among them that wait for their turn
        self.sequence = lineage.sequence  # of the last one that was applied
        self.results = Counter[str]()  # which whoever reports them may clear
        self.warm: Callable[[FusedModel], object] = lambda model: None  # for a new binding

    def catch_up(self) -> None:
        """Apply all that are due. Any other that is new is logged and counted, once."""
        before, self._last_look = self._last_look, self._look()
        now = self._last_look
        self._settled = {file: x for file, x in self._settled.items() if now.get(file) == x}
        self._early = {file: x for file, x in self._early.items() if file in self._settled}
        new = sorted(now.keys() - self._settled.keys())
        for file in new:
            self._try(file, is_still=now[file] == before.get(file))
            while due := [x for x, number in self._early.items() if number <= self.sequence + 1]:
                del self._early[due[0]], self._settled[due[0]]
                self._try(due[0], is_still=False)
        for file in filter(self._early.__contains__, new):
            cause = f"it is number {self._early[file]}, and waits for {self.sequence + 1}"
            self._refuse(file, "out_of_order", cause)

    def _look(self) -> dict[str, Stamp]:
        try:
            names = list(filter(self._pattern.fullmatch, os.listdir(self._folder)))
        except OSError:  # as on a network's disk, for a while
            return self._last_look
        stamps = {}
        for name in names:
            with contextlib.suppress(OSError):
                stamps[name] = stamp_of(self._folder / name)
        return stamps

    def _try(self, file: str, is_still: bool) -> None:
        try:
            delta = artifact.read_delta(self._folder / file)
        except (ArtifactError, MemoryError) as error:
            if is_still:  # or else it may be on its way
                self._refuse(file, "unreadable", error)
            return
        self._settled[file] = self._last_look[file]
        if delta.model != self._saved.model:
            self._refuse(file, "foreign", f"it is for {delta.model}, not {self._saved.model}")
        elif delta.sequence > self.sequence + 1:
            self._early[file] = delta.sequence
        elif delta.sequence > self.sequence:
            self._apply(file, delta)
        elif delta.sequence > self._saved.sequence:  # the saved model has the earlier ones
            self._refuse(file, "repeated", f"number {delta.sequence} was applied before")

    def _apply(self, file: str, delta: Delta) -> None:
        try:
            update_model(self._model, delta.weights, delta.rows, self.warm)
        except Exception as error:
            self._refuse(file, "invalid", str(error) or repr(error))
            return
        self.sequence = delta.sequence
        self.results["applied"] += 1
        log.info("model %r: applied delta %d, from %r", self._name, delta.sequence, file)

    def _refuse(self, file: str, result: str, cause: object) -> None:
        self._settled[file] = self._last_look[file]
        self.results[result] += 1
        log.error("model %r does not take %r: %s", self._name, file, cause)
