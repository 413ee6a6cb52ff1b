"""A real server, while its files change and its processes come and go."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc as triton_grpc
from torch import nn
from tritonclient.utils import InferenceServerException

import fusion_backend as fb
from fusion_backend.cli import main
from fusion_backend.serving import files, settings
from tests.helpers import Lambda
from tests.serving.tools import (
    Server,
    census_model,
    census_rows,
    eager,
    first_output,
    request,
    wait_until,
)

ROWS = census_rows(64)


@pytest.fixture(scope="module")
def answers():
    return np.stack([eager(census_model(seed), ROWS) for seed in (0, 1)])


@pytest.fixture
def path(tmp_path, census_files):
    (tmp_path / "m.fused").write_bytes(census_files[0])
    return tmp_path / "m.fused"


def version(server, answers, connection=None, number=0, name="m"):
    """Which of the two models answered. It must be one of them, and for this row."""
    row = number % len(ROWS)
    errors = abs(answers[:, row] - server.infer(name, connection, x=ROWS[row : row + 1]))
    assert errors.min() < 1e-6
    return errors.argmin()


def test_files_change_and_a_worker_dies(path, census_files, answers):
    seen = []

    def settles_on(expected):
        start = len(seen)
        wait_until(lambda: len(seen) > start + 30 and set(seen[-30:]) == {expected})

    with Server(path.parent, "--workers", 2) as server:
        with server.under_load(lambda *call: seen.append(version(server, answers, *call)), 8, 0.02):
            settles_on(0)
            path.write_bytes(census_files[1])  # in place, as `cp` does
            settles_on(1)
            path.write_bytes(census_files[0][:-100])
            assert str(path) in server.wait_for("stays as it was")
            (path.parent / "new.fused").write_bytes(census_files[0])
            server.wait_for("model 'new'")
            settles_on(1)
        assert server.metric("requests_total", model="m", code="200").value == len(seen)
        assert server.metric("model_loads_total", model="m", result="failed").value == 1

        # Their successors get the last good model, though the file is broken.
        for worker in server.workers:
            worker.kill()
        server.wait_for("Another takes its place", times=2)
        assert {version(server, answers) for _ in range(20)} == {1}
        assert version(server, answers, name="new") == 0
        assert server.metric("requests_total", model="m", code="200").value == len(seen) + 20
        # The first successor to be ready has answered for both, and the other may still be loading.
        supervisor = psutil.Process(server.process.pid)
        wait_until(
            lambda: [len(sealed_copies(x)) for x in (supervisor, *server.workers)] == [2] * 3
        )


@pytest.mark.slow
def test_each_precision_is_served_and_a_model_goes_with_its_file(path):
    rows, expected = torch.from_numpy(ROWS), {}
    for precision, data in (("bfloat16", None), ("int8", [rows])):
        fast = fb.optimize(census_model(), rows, precision=precision, calib_data=data)
        fast.save(path.with_stem(precision))
        expected[precision] = fast(ROWS)
    with Server(path.parent) as server:
        path.unlink()
        for name, answer in expected.items():
            np.testing.assert_allclose(server.infer(name, x=ROWS), answer, atol=1e-6)
            labels = server.metric("model_info", model=name).labels
            assert (labels["precision"], labels["batching"]) == (name, "on")
        wait_until(lambda: server.fetch("/v2/models/m")[0] == 404)
        wait_until(lambda: len(sealed_copies(server.workers[0])) == 2)


def sealed_copies(process):
    """The inodes of the models' files that a process holds open or mapped."""
    folder = f"/proc/{process.pid}"
    with open(f"{folder}/maps") as maps:
        held = {(int(line.split()[4]), line) for line in maps}
    for link in Path(folder, "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it has been closed meanwhile
            held.add((link.stat().st_ino, os.readlink(link)))
    return {inode for inode, name in held if "memfd:" in name and "counters" not in name}


def test_sigterm_lets_a_request_finish(path, answers):
    body = json.dumps(request(x=ROWS[:1])).encode()
    with Server(path) as server:
        slow, probe = server.connect(), server.connect()
        slow.request("POST", "/v2/models/m/infer", body[:9], {"Content-Length": len(body)})
        assert server.fetch("/v2/health/ready", connection=probe)[0] == 200
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: probe.sock.recv(1) == b"")  # it has closed the idle connections
        slow.send(body[9:])
        reply = slow.getresponse()
        assert reply.headers["connection"] == "close"
        np.testing.assert_allclose(first_output(json.load(reply)), answers[0, :1], atol=1e-6)
        assert server.wait_for_exit() == 0


@pytest.mark.slow
def test_workers_end_with_their_supervisor(path):
    with Server(path) as server:
        (worker,) = server.workers
        server.process.kill()
        server.wait_for_exit()
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_the_variable_rolls_a_served_file_back_to_torch(path, answers):
    with Server(path, env=os.environ | {"FUSION_SUBGRAPH_BACKEND": "NONE"}) as server:
        np.testing.assert_allclose(server.infer("m", x=ROWS), answers[0], atol=1e-6)
        assert server.metric("model_info").labels["backend"] == "NONE"
        assert any("libtorch_cpu" in area.path for area in server.workers[0].memory_maps())


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_and_a_token_guard_both_ports(path, answers):
    cert, key, token = (path.with_name(name) for name in ("cert.pem", "key.pem", "token"))
    token.write_text("secret\r\n")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make.split(), *names, "-keyout", key, "-out", cert], check=True)
    flags = ["--tls-cert", cert, "--tls-key", key, "--token-file", token, "--grpc-port", 0]
    bearer = {"authorization": "Bearer secret"}
    with Server(path, *flags) as server:
        trust, statuses = ssl.create_default_context(cafile=cert), []
        for headers in ({}, bearer):
            https = http.client.HTTPSConnection(server.url, context=trust)
            https.request("POST", "/v2/models/m/infer", json.dumps(request(x=ROWS)), headers)
            statuses.append(https.getresponse().status)
            https.close()
        assert statuses == [401, 200]

        inputs = [triton_grpc.InferInput("x", ROWS.shape, "FP32").set_data_from_numpy(ROWS)]
        secure = {"ssl": True, "root_certificates": cert}
        with triton_grpc.InferenceServerClient(server.grpc_url, **secure) as client:
            answer = client.infer("m", inputs, headers=bearer).as_numpy("output_0")
            np.testing.assert_allclose(answer, answers[0], atol=1e-6)
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                client.infer("m", inputs)


@pytest.mark.slow
def test_a_model_that_cannot_load_at_the_start_ends_the_server(path):
    server = Server(path, "--backend", "ONEDN")
    assert server.wait_for_exit() == 1
    assert "Did you mean ONEDNN?" in server.log[-1]
    assert "Traceback" not in "".join(server.log)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.fused", "is not a file or a folder"),
        ("empty", "has no .fused file"),
        ("m.fused --timeout 0", "expected seconds"),
        ("m.fused --token-file m.fused", "must hold a token"),
        ("m.fused --tls-cert m.fused", "go together"),
        ("m.fused --tls-cert m.fused --tls-key m.fused", "must be a certificate and its key"),
    ],
)
def test_an_operators_mistake_is_named(path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(path.parent)
    os.mkdir("empty")
    with pytest.raises(SystemExit, match=r"1|2"):
        main(["serve", "--port", "0", *arguments.split()])
    assert cause in capsys.readouterr().err


def test_a_file_counts_once_it_is_still_and_is_gone_only_after_a_while(path, monkeypatch):
    folder = files.Files(path.parent)
    path.with_name(".half-written.fused").touch()
    for size in (1, 2):
        path.write_bytes(bytes(size))
        assert not list(folder.changes())
    assert [list(folder.changes()) for _ in range(2)] == [[("m", path)], []]
    path.unlink()
    assert not list(folder.changes())
    monkeypatch.setattr(files, "_GONE_SECONDS", -1)
    assert [list(folder.changes()) for _ in range(2)] == [[("m", None)], []]


@pytest.mark.parametrize(
    ("workers", "threads", "share"), [(1, None, 8), (3, None, 2), (2, 1, 1), (2, 8, 4), (9, 2, 1)]
)
def test_workers_and_threads_fit_the_cores(monkeypatch, workers, threads, share):
    monkeypatch.setattr(settings, "thread_count", lambda requested=None: 8)
    assert settings.share_cores(workers, threads) == share


@pytest.mark.slow
def test_four_workers_share_a_gigabyte_of_tables(tmp_path):
    rows, width = 1 << 20, 256
    model = Lambda(lambda ids, table: table(ids).sum(1), nn.Embedding(rows, width))
    ids = np.arange(0, rows, 2).reshape(-1, 1024)  # rows on every page
    expected = np.vstack([eager(model, part) for part in np.split(ids, 16)])
    fb.optimize(model, torch.from_numpy(ids[:2, :5])).save(tmp_path / "m.fused")
    del model
    with Server(tmp_path, "--workers", 4, "--grpc-port", 0) as server:
        tables = rows * width * 4
        while min(x.memory_info().rss for x in server.workers) < tables:  # until each has read all
            connection = server.connect()
            answer = [
                server.infer("m", connection, **{"inputs.0": part}) for part in np.split(ids, 64)
            ]
            np.testing.assert_allclose(np.vstack(answer), expected, atol=1e-3)
            connection.close()
        family = [psutil.Process(server.process.pid), *server.workers]
        ratio = sum(process.memory_full_info().pss for process in family) / tables
    print(f"PSS of all processes: {ratio:.3f} times the tables")
    assert 1 <= ratio <= 1.3
