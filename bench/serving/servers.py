"""How each server is started, and what its processes use."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil

HOST = "127.0.0.1"
_START_SECONDS = 180
_BATCH_WAIT = 0.005  # the most that MLServer waits for a batch to fill


@dataclass
class Server:
    process: psutil.Process
    port: int

    def fetch(self, path: str, body: str | None = None) -> tuple[int, bytes]:
        with contextlib.closing(HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request(
                "POST" if body else "GET", path, body, {"Content-Type": "application/json"}
            )
            reply = connection.getresponse()
            return reply.status, reply.read()

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self._family())

    def memory_mb(self) -> float:
        return sum(process.memory_full_info().pss for process in self._family()) / 2**20

    def cpus(self) -> set[int]:
        """Those that any of its threads may run on."""
        threads = (thread for process in self._family() for thread in process.threads())
        return {cpu for thread in threads for cpu in os.sched_getaffinity(thread.id)}

    def _family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


Starting = contextlib.AbstractContextManager[Server]


def ours(model: Path, cpus: Sequence[int], workers: int, *flags: object) -> Starting:
    port = _free_port()
    command = [sys.executable, "-m", "fusion_backend", "serve", model]
    return _running([*command, "--port", port, "--workers", workers, *flags], port, cpus)


def infinity(command: Sequence[str], model: str, cpus: Sequence[int]) -> Starting:
    """`command` is its environment's Python and any flags, which may name the model's folder."""
    port, (python, *flags) = _free_port(), command
    flags += [] if "--model-id" in flags else ["--model-id", model]
    flags += ["--served-model-name", "minilm", "--url-prefix", "/v1", "--log-level", "error"]
    flags += ["--device", "cpu", "--host", HOST, "--port", str(port)]
    program = ["env", f"OMP_NUM_THREADS={len(cpus)}", python, "-I"]
    program.append(str(Path(__file__).with_name("infinity_main.py")))
    return _running([*program, "v2", *flags], port, cpus, ready=["/health"])


def unbatched(model: Path, onnx: Path, cpus: Sequence[int]) -> Starting:
    port = _free_port()
    command = [sys.executable, "-m", "bench.serving.unbatched", model, onnx, port, len(cpus)]
    return _running(command, port, cpus)


def mlserver(command: Path, onnx: Path, cpus: Sequence[int], batch: int) -> Starting:
    """With all that costs it time switched off: its logs, its metrics and compression."""
    port, folder = _free_port(), onnx.with_name(f"mlserver-{batch}")
    server = {
        "host": HOST,
        "http_port": port,
        "grpc_port": _free_port(),
        "debug": False,
        "metrics_endpoint": None,
        "gzip_enabled": False,
        "parallel_workers": len(cpus) - 1,  # beside its one process for HTTP
    }
    model = {
        "name": "widedeep",
        "implementation": "mlserver_runtime.OnnxRuntime",
        "parameters": {"uri": str(onnx)},
        "max_batch_size": batch,
        "max_batch_time": _BATCH_WAIT,
    }
    folder.mkdir()
    (folder / "settings.json").write_text(json.dumps(server))
    (folder / "model-settings.json").write_text(json.dumps(model))
    shutil.copy(Path(__file__).with_name("mlserver_runtime.py"), folder)
    ready = ["/v2/health/ready", "/v2/models/widedeep/ready"]
    return _running([command.absolute(), "start", "."], port, cpus, folder, ready)


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as spare:
        return spare.getsockname()[1]


@contextlib.contextmanager
def _running(
    command: list[object],
    port: int,
    cpus: Sequence[int],
    folder: Path | None = None,
    ready: Sequence[str] = ("/v2/health/ready",),
) -> Iterator[Server]:
    pinned = ["taskset", "--cpu-list", ",".join(map(str, cpus)), *map(str, command)]
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(pinned, cwd=folder, env=quiet, stdout=log, stderr=log)
        try:
            server, end = (
                Server(psutil.Process(process.pid), port),
                time.monotonic() + _START_SECONDS,
            )
            while not _is_ready(server, ready):
                if process.poll() is not None or time.monotonic() > end:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(pinned)} did not start:\n{log.read()}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
            process.wait()


def _is_ready(server: Server, paths: Sequence[str]) -> bool:
    try:
        return all(server.fetch(path)[0] == 200 for path in paths)
    except OSError:
        return False
