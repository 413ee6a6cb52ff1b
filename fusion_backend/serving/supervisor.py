"""The process that owns the ports and the files, and keeps the workers serving them.

It runs no model and starts no thread, so it can fork at any time. A new file is tried by one worker
first. Only if that succeeds does it become the version that all workers, and later ones, must have.
"""

import contextlib
import mmap
import multiprocessing
import os
import signal
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from socket import socket
from time import monotonic
from typing import IO, Any

from fusion_backend.errors import FusionError, suggest
from fusion_backend.serving import channel
from fusion_backend.serving.files import POLL_SECONDS, Files, Snapshot
from fusion_backend.serving.metrics import ROW_BYTES, Counters
from fusion_backend.serving.model import Loader
from fusion_backend.serving.ports import Ports
from fusion_backend.serving.refusal import log
from fusion_backend.serving.settings import Settings
from fusion_backend.serving.worker import Worker

_STOPS = (signal.SIGTERM, signal.SIGINT)
_EXIT_SECONDS = 5  # that a worker gets to exit, beyond its requests' deadline


@dataclass(eq=False)
class _Child:
    process: BaseProcess
    pipe: socket
    given: dict[str, Snapshot] = field(default_factory=dict)
    loading: Snapshot | None = None
    is_on_trial: bool = False  # whether it is the first to load that
    is_ready: bool = False

    def tell(self, *order: Any, file: IO[bytes] | None = None) -> None:
        with contextlib.suppress(ConnectionError):  # its death is noticed where replies are read
            channel.send(self.pipe, *order, file=file)


class Supervisor:
    def __init__(self, files: Files, ports: Ports, settings: Settings, loader: Loader) -> None:
        self._files, self._ports, self._settings, self._loader = files, ports, settings, loader
        self._children: dict[int, _Child] = {}
        self._proven: dict[str, Snapshot] = {}
        self._untried: dict[str, Snapshot] = {}
        self._tables: dict[str, IO[bytes]] = {}  # of each model's counters
        self._is_ready = self._is_stopping = False

    def run(self) -> None:
        """Serve until SIGTERM or SIGINT. A file that fails to load at the start is an error."""
        for number in _STOPS:
            signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))
        try:
            self._start()
            next_look = 0.0
            while not self._is_stopping:
                if self._is_ready and monotonic() > next_look:
                    self._notice_changes()
                    next_look = monotonic() + POLL_SECONDS
                self._assign()
                self._read_replies()
        finally:
            self._stop()

    def _start(self) -> None:
        self._untried = {n: Snapshot.take(n, path) for n, path in self._files.at_start.items()}
        for name in self._settings.assume_independent_rows:
            if name not in self._untried:
                log.warning("no model is named %r yet. %s", name, suggest(name, self._untried))
        for name in self._untried:
            self._add_table(name)
        for index in range(len(self._ports.http)):
            self._fork(index).tell("listen")  # to say that it lives, and is not ready

    def _fork(self, index: int) -> _Child:
        ours, theirs = channel.pair()
        process = multiprocessing.get_context("fork").Process(
            target=self._become_worker, args=(index, ours, theirs)
        )
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # until the worker has its own handler
        process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
        theirs.close()
        self._children[index] = child = _Child(process, ours)
        for name, table in self._tables.items():
            child.tell("count", name, file=table)
        return child

    def _become_worker(self, index: int, ours: socket, theirs: socket) -> None:
        """What it inherited would keep pipes from ending, and old models in memory."""
        snapshots = [*self._proven.values(), *self._untried.values()]
        for child in self._children.values():
            child.pipe.close()
            snapshots += filter(None, [child.loading, *child.given.values()])
        for file in (*self._tables.values(), *(snapshot.copy for snapshot in snapshots)):
            file.close()
        ours.close()
        ports = self._ports
        ports.close(but=ports.http[index])
        Worker(index, theirs, ports.http[index], ports.address, self._settings, self._loader).run()

    def _add_table(self, name: str) -> None:
        self._tables[name] = table = open(os.memfd_create("counters"), "r+b")  # noqa: SIM115
        table.truncate(ROW_BYTES * (len(self._ports.http) + 1))  # the last row is ours
        for child in self._children.values():
            child.tell("count", name, file=table)

    def _count_load(self, name: str, succeeded: bool) -> None:
        table = mmap.mmap(self._tables[name].fileno(), 0)
        Counters(table, len(self._ports.http)).count_load(succeeded)

    def _reject(self, name: str, cause: object) -> None:
        log.error("model %r stays as it was: %s", name, cause)
        self._count_load(name, succeeded=False)

    def _notice_changes(self) -> None:
        for name, path in self._files.changes():
            if path is not None:
                if name not in self._tables:
                    self._add_table(name)
                try:
                    self._untried[name] = Snapshot.take(name, path)
                except FusionError as error:
                    self._reject(name, error)
            elif name in self._tables:
                log.info("model %r is no longer served, as its file is gone", name)
                self._tables.pop(name).close()
                self._proven.pop(name, None)
                self._untried.pop(name, None)
                for child in self._children.values():
                    child.given.pop(name, None)
                    child.tell("drop", name)

    def _assign(self) -> None:
        """Give each idle worker a version that it lacks, or else a file to try."""
        children = list(self._children.values())
        for child in children:
            if child.loading:
                continue
            lacking = [s for name, s in self._proven.items() if child.given.get(name) is not s]
            if not lacking and self._is_ready and not child.is_ready:
                child.is_ready = True
                child.tell("ready")
                child.tell("listen")
            busy = {other.loading.name for other in children if other.loading}
            free = [s for name, s in self._untried.items() if name not in busy]
            if snapshot := next(iter(lacking or free), None):
                child.loading, child.is_on_trial = snapshot, not lacking
                child.given[snapshot.name] = snapshot
                if child.is_on_trial:
                    del self._untried[snapshot.name]
                child.tell("load", snapshot.name, str(snapshot.path), file=snapshot.copy)
        if not self._is_ready and not any(child.loading for child in children):
            self._announce()

    def _announce(self) -> None:
        self._is_ready = True
        for child in self._children.values():
            child.is_ready = True
            child.tell("ready")
        log.info("ready: %s", self._ports.address)

    def _read_replies(self) -> None:
        has_news = wait([child.pipe for child in self._children.values()], POLL_SECONDS)
        for index, child in list(self._children.items()):
            if child.pipe in has_news and not self._is_stopping:
                try:
                    succeeded, text = channel.receive(child.pipe)
                except ConnectionError:
                    self._replace(index, child)
                else:
                    self._loaded(child, succeeded, text)

    def _loaded(self, child: _Child, succeeded: bool, text: str) -> None:
        snapshot, child.loading = child.loading, None
        if snapshot is None or snapshot.name not in self._tables:
            return
        name = snapshot.name
        if succeeded:
            if child.is_on_trial:
                self._proven[name] = snapshot
                self._count_load(name, succeeded=True)
                log.info("model %r: %s", name, text)
        elif not child.is_ready:
            raise FusionError(text)
        else:
            self._reject(name, text)
            child.given.pop(name, None)
            if name in self._proven:
                child.given[name] = self._proven[name]

    def _replace(self, index: int, child: _Child) -> None:
        child.process.join()
        death = f"worker {child.process.pid} ended with status {child.process.exitcode}"
        if child.loading:
            death += f" while it loaded {child.loading.path}"
        if not child.is_ready:  # so another would end the same way
            raise FusionError(death)
        log.error("%s. Another takes its place", death)
        if child.loading and child.loading.name in self._tables:
            self._count_load(child.loading.name, succeeded=False)
        self._fork(index)

    def _stop(self) -> None:
        if self._is_ready:
            log.info("draining")
        self._ports.close()
        for child in self._children.values():
            child.pipe.close()
            child.process.terminate()
        end = monotonic() + self._settings.timeout + _EXIT_SECONDS
        for child in self._children.values():
            child.process.join(max(end - monotonic(), 0))
            child.process.kill()
