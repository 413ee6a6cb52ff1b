"""The process that owns the ports and the files, and keeps the workers serving them.

It runs no model and starts no thread, so it can fork at any time. A new file is first loaded by a
scout, a process that serves nobody and so may crash or hang. Then one worker tries it. Only if that
succeeds too does it become the version that all workers, and later ones, must have.
"""

import contextlib
import mmap
import multiprocessing
import signal
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from socket import socket
from time import monotonic
from typing import IO, Any

from fusion_backend._util.memory_files import memory_file
from fusion_backend.errors import FusionError, suggest
from fusion_backend.runtime.cpus import take_share
from fusion_backend.serving import channel
from fusion_backend.serving.files import POLL_SECONDS, Files, Snapshot
from fusion_backend.serving.metrics import ROW_BYTES, UNNAMED, Counters
from fusion_backend.serving.model import Loader
from fusion_backend.serving.ports import Ports
from fusion_backend.serving.refusal import log
from fusion_backend.serving.settings import Settings
from fusion_backend.serving.worker import Worker

_STOPS = (signal.SIGTERM, signal.SIGINT)
_EXIT_SECONDS = 5  # that a worker gets to exit, beyond its requests' deadline
_MOST_BACKOFF_SECONDS = 30  # before another try at a worker that could not start


@dataclass(eq=False)
class _Child:
    process: BaseProcess
    pipe: socket
    given: dict[str, Snapshot] = field(default_factory=dict)
    loading: Snapshot | None = None
    is_on_trial: bool = False  # whether it is the first to load that
    load_deadline: float = 0.0
    is_ready: bool = False
    sockets: list[int] | None = None  # those that it takes connections from
    failed_starts: int = 0  # of those that had its place just before it

    def tell(self, *order: Any, file: IO[bytes] | None = None) -> None:
        with contextlib.suppress(ConnectionError):  # its death is noticed where replies are read
            channel.send(self.pipe, *order, file=file)

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def read_reply(self) -> tuple[bool | None, str]:
        """Whether its load succeeded, and what it says of that. None if it has died."""
        try:
            succeeded, text = channel.receive(self.pipe)
        except ConnectionError:
            self.process.join()
            return None, f"ended with status {self.process.exitcode}"
        return succeeded, text


class Supervisor:
    def __init__(self, files: Files, ports: Ports, settings: Settings, loader: Loader) -> None:
        self._files, self._ports, self._settings, self._loader = files, ports, settings, loader
        self._children: dict[int, _Child] = {}
        self._scouts: dict[str, _Child] = {}  # by the name of the model that each loads
        self._vacancies: dict[int, tuple[float, int]] = {}  # when to fill each, and failed starts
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
                self._fill_vacancies()
                self._deal_sockets()  # before any load, during which a worker takes no order
                self._assign()
                self._read_replies()
        finally:
            self._stop()

    def _start(self) -> None:
        self._untried = {n: Snapshot.take(n, path) for n, path in self._files.at_start.items()}
        for name in self._settings.assume_independent_rows:
            if name not in self._untried:
                log.warning("no model is named %r yet. %s", name, suggest(name, self._untried))
        for name in (UNNAMED, *self._untried):
            self._add_table(name)
        self._vacancies = dict.fromkeys(range(len(self._ports.http)), (0.0, 0))

    def _fill_vacancies(self) -> None:
        for index, (due, failed_starts) in list(self._vacancies.items()):
            if due <= monotonic():
                del self._vacancies[index]
                self._children[index] = child = self._fork(index)
                child.failed_starts = failed_starts
                for name, table in self._tables.items():
                    child.tell("count", name, file=table)

    def _fork(self, index: int) -> _Child:
        ours, theirs = channel.pair()
        process = multiprocessing.get_context("fork").Process(
            target=self._become_worker, args=(index, ours, theirs)
        )
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # until the worker has its own handler
        process.start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
        theirs.close()
        return _Child(process, ours)

    def _become_worker(self, index: int, ours: socket, theirs: socket) -> None:
        """What it inherited would keep pipes from ending, and old models in memory."""
        snapshots = [*self._proven.values(), *self._untried.values()]
        for child in self._everyone():
            child.pipe.close()
            snapshots += filter(None, [child.loading, *child.given.values()])
        for file in (*self._tables.values(), *(snapshot.copy for snapshot in snapshots)):
            file.close()
        ours.close()
        ports = self._ports
        ports.close(keep_http=index < len(ports.http))  # a scout never listens
        take_share(index % len(ports.http), len(ports.http))
        Worker(index, theirs, ports.http, ports.address, self._settings, self._loader).run()

    def _everyone(self) -> list[_Child]:
        return [*self._children.values(), *self._scouts.values()]

    def _add_table(self, name: str) -> None:
        self._tables[name] = table = open(memory_file("counters"), "r+b")  # noqa: SIM115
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
            if scout := self._scouts.pop(name, None):
                log.info("model %r changed again before it had loaded", name)
                scout.kill()
            if path is not None:
                if name not in self._tables:
                    self._add_table(name)
                try:
                    self._scout(Snapshot.take(name, path))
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

    def _scout(self, snapshot: Snapshot) -> None:
        self._scouts[snapshot.name] = scout = self._fork(len(self._ports.http))
        self._order_load(scout, snapshot)

    def _order_load(self, child: _Child, snapshot: Snapshot) -> None:
        child.loading, child.load_deadline = snapshot, monotonic() + self._settings.load_timeout
        child.tell("load", snapshot.name, str(snapshot.path), file=snapshot.copy)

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
                self._deal_sockets()
            busy = {other.loading.name for other in children if other.loading}
            free = [s for name, s in self._untried.items() if name not in busy]
            if snapshot := next(iter(lacking or free), None):
                child.is_on_trial = not lacking
                child.given[snapshot.name] = snapshot
                if child.is_on_trial:
                    del self._untried[snapshot.name]
                self._order_load(child, snapshot)
        if not self._is_ready and not any(child.loading for child in children):
            self._announce()

    def _announce(self) -> None:
        self._is_ready = True
        for child in self._children.values():
            child.is_ready = True
            child.tell("ready")
        log.info("ready: %s", self._ports.address)

    def _deal_sockets(self) -> None:
        """Workers that are ready stand in for the others. At the start each has its own."""
        able = [i for i, child in self._children.items() if child.is_ready or not self._is_ready]
        orphans = [index for index in range(len(self._ports.http)) if index not in able]
        for turn, index in enumerate(able):
            child, sockets = self._children[index], [index, *orphans[turn :: len(able)]]
            if child.sockets != sockets:
                child.sockets = sockets
                child.tell("listen", sockets)

    def _read_replies(self) -> None:
        has_news = wait([child.pipe for child in self._everyone()], POLL_SECONDS)
        if self._is_stopping:
            return

        def news_of(child: _Child) -> tuple[bool | None, str] | None:
            if child.pipe in has_news:
                return child.read_reply()
            if child.loading and child.load_deadline < monotonic():
                return None, f"was stopped after {self._settings.load_timeout:g} s (--load-timeout)"
            return None

        for name, scout in list(self._scouts.items()):
            if scout.loading and (news := news_of(scout)):
                self._scouts.pop(name).kill()
                succeeded, text = news
                if succeeded:
                    self._untried[name] = scout.loading
                elif succeeded is None:
                    self._reject(name, f"the process that loaded {scout.loading.path} {text}")
                else:
                    self._reject(name, text)
        for index, child in list(self._children.items()):
            if news := news_of(child):
                succeeded, text = news
                if succeeded is None:
                    during = f" while it loaded {child.loading.path}" if child.loading else ""
                    self._replace(index, f"worker {child.process.pid} {text}{during}")
                elif succeeded or child.is_ready:
                    self._loaded(child, succeeded, text)
                else:
                    self._replace(index, text)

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
        else:
            self._reject(name, text)
            child.given.pop(name, None)
            if name in self._proven:
                child.given[name] = self._proven[name]

    def _replace(self, index: int, cause: str) -> None:
        """A worker that could not start is tried again later, unless no other is left to serve."""
        child = self._children.pop(index)
        child.kill()
        if not (child.is_ready or any(other.is_ready for other in self._children.values())):
            raise FusionError(cause)
        if child.loading and child.loading.name in self._tables:
            self._count_load(child.loading.name, succeeded=False)
        failed_starts = 0 if child.is_ready else child.failed_starts + 1
        seconds = min(2**failed_starts - 1, _MOST_BACKOFF_SECONDS)
        log.error("%s. Another takes its place%s", cause, f" in {seconds} s" if seconds else "")
        self._vacancies[index] = (monotonic() + seconds, failed_starts)

    def _stop(self) -> None:
        if self._is_ready:
            log.info("draining")
        self._ports.close()
        for scout in self._scouts.values():
            scout.kill()
        for child in self._children.values():
            child.pipe.close()
            child.process.terminate()
        end = monotonic() + self._settings.timeout + _EXIT_SECONDS
        for child in self._children.values():
            child.process.join(max(end - monotonic(), 0))
            child.process.kill()
