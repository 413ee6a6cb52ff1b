"""What a client or a file can cost a server: in memory, in descriptors, and in workers."""

import json
import socket
import sys
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc as triton

import fusion_backend as fb
from fusion_backend.serving.model import adapt
from tests.serving.in_process import Routes
from tests.serving.tools import Client, Server, first_output, request, wait_until

MB = 1 << 20
BOUND = 3 * 16 * MB  # at --max-body-mb 1, beyond what the worker has when it is idle

# A server in which a model's load crashes or hangs while a file that says so lies beside it.
SABOTAGED = """
import os, time
from fusion_backend.serving import model
def load(snapshot, real=model.load, **arguments):
    if snapshot.path.with_suffix(".crash").exists():
        os._exit(9)
    if snapshot.path.with_suffix(".hang").exists():
        snapshot.path.with_suffix(".hung").touch()
        time.sleep(3600)
    return real(snapshot, **arguments)
model.load = load
from fusion_backend.cli import main; main()
"""
FEW_FILES = """
import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from fusion_backend.cli import main; main()
"""


def wide(x):
    """Eight tensors, each 256 times as large as the input, are alive at once."""
    parts = [(x * torch.arange(256.0) + shift).softmax(1) for shift in range(8)]
    return torch.cat(parts, 1).amax(1)


def centred(x):
    return wide(x - x.mean(0))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, example = tmp_path_factory.mktemp("bounds"), torch.ones(3, 1)
    functions = {
        "wide": wide,
        "centred": centred,
        "spread": lambda x: x * torch.ones(1024),
        "one": lambda x: x + 1,
        "two": lambda x: x + 2,
    }
    for name, function in functions.items():
        fb.optimize(function, example).save(folder / f"{name}.fused")
    return folder


@pytest.fixture(scope="module")
def server(files):
    with Server(files, "--max-body-mb", 1, "--timeout", 3, "--grpc-port", 0) as running:
        yield running


def column(rows):
    return np.linspace(0, 1, rows, dtype=np.float32)[:, None].round(2)


def memory(process, field):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))


@pytest.fixture
def stays_in_bounds(server):
    (worker,) = server.workers
    before = memory(worker, "VmHWM")
    yield
    assert memory(worker, "VmHWM") - before < BOUND


def test_a_call_is_bounded_by_all_its_tensors_together(server, stays_in_bounds):
    x = column(20_000)  # 20 MB in each of the eight
    np.testing.assert_allclose(server.infer("wide", x=x), wide(torch.from_numpy(x)), atol=1e-5)
    status, text = server.fetch("/v2/models/centred/infer", request(x=column(2000)))
    assert (status, "past the limit of 16 MB" in text) == (413, True)


def test_clients_that_never_read_are_bounded_and_cut_off(server, stays_in_bounds):
    body = json.dumps(request(x=column(500) / 7)).encode()  # for an answer of 5 MB
    head = b"POST /v2/models/spread/infer HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body)

    def answered():
        codes = ("200", "429")
        return sum(server.metric("requests_total", model="spread", code=x).value for x in codes)

    with ExitStack() as stack:
        for count in range(1, 51):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", server.port))
            client.sendall(head + body)
            wait_until(lambda count=count: answered() == count)
        assert server.metric("requests_total", model="spread", code="429").value > 25
        assert server.infer("one", x=column(1)) == 1
        wait_until(lambda: server.fetch("/v2/models/spread/infer", json.loads(body))[0] == 200)


def test_grpc_gives_back_the_memory_of_answers_that_were_read(server, stays_in_bounds):
    inputs = [triton.InferInput("x", [500, 1], "FP32").set_data_from_numpy(column(500))]
    with triton.InferenceServerClient(server.grpc_url) as client:
        for _ in range(12):
            assert client.infer("spread", inputs).as_numpy("output_0").shape == (500, 1024)


def test_requests_that_are_sent_ahead_are_bounded(server, stays_in_bounds):
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n" * 1000)
        assert 128 <= client.makefile("rb").read().count(b"200 OK") < 1000


def test_a_client_that_hangs_up_is_counted_as_gone(server):
    body = json.dumps(request(x=column(50_000).astype(np.int8).astype(np.float32))).encode()
    head = b"POST /v2/models/wide/infer HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body)
    before = server.metric("rows_total", model="wide").value
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(head + body)
    wait_until(lambda: server.metric("requests_total", model="wide", code="499").value)
    assert server.metric("rows_total", model="wide").value - before < 50_000


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.repeat_interleave(x).sum(),
        lambda x: torch.ones(len(x), 2).repeat_interleave(x, 0).sum(),
        lambda x: torch.bincount(x).argmax(),
        lambda x: torch.arange(x.max().item()).sum(),
    ],
)
def test_a_size_that_depends_on_data_is_bounded(function):
    small = np.array([2, 3, 3])
    routes = Routes(adapt(fb.optimize(function, torch.from_numpy(small)), max_memory=16 * MB))
    assert first_output(routes(request(x=small)).json) == function(torch.from_numpy(small))
    reply = routes(request(x=np.array([2, 3, 2**40])))
    assert (reply.status, "with these values" in reply.json["error"]) == (413, True)


def test_what_follows_from_a_size_that_depends_on_data_is_bounded():
    def pairs(x):
        return (x[x > 0][:, None] * x).sin().sum()

    routes = Routes(adapt(fb.optimize(pairs, torch.ones(3)), max_memory=16 * MB))
    statuses = [routes(request(x=np.full(4000, x, np.float32))).status for x in (-1, 1)]
    assert statuses == [200, 413]


@pytest.fixture
def path(files, tmp_path):
    (tmp_path / "m.fused").write_bytes((files / "one.fused").read_bytes())
    return tmp_path / "m.fused"


def swap(server, path, files):
    path.write_bytes((files / "two.fused").read_bytes())
    wait_until(lambda: server.infer("m", x=column(1)) == 2)


@pytest.mark.parametrize("port", ["url", pytest.param("grpc_url", marks=pytest.mark.slow)])
def test_idle_connections_make_room_and_leave_descriptors_for_a_swap(path, files, port):
    python = (sys.executable, "-c", FEW_FILES)
    with Server(path, "--grpc-port", 0, python=python) as server, ExitStack() as stack:
        (worker,) = server.workers
        before = memory(worker, "VmHWM")
        for _ in range(300):
            stack.enter_context(socket.create_connection(getattr(server, port).split(":")))
        swap(server, path, files)
        assert server.workers == [worker]
        assert memory(worker, "VmHWM") - before < BOUND


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("crash", "ended with status 9"), ("hang", "was stopped after 5 s")]
)
def test_a_load_that_crashes_or_hangs_costs_no_worker(path, files, fault, cause):
    with Server(path, "--load-timeout", 5, python=(sys.executable, "-c", SABOTAGED)) as server:
        workers = server.workers
        path.with_suffix(f".{fault}").touch()
        path.touch()
        assert cause in server.wait_for("stays as it was")
        path.with_suffix(f".{fault}").unlink()
        swap(server, path, files)
        assert server.workers == workers


@pytest.mark.slow
def test_a_load_that_hangs_holds_up_no_later_file(path, files):
    with Server(path, python=(sys.executable, "-c", SABOTAGED)) as server:
        path.with_suffix(".hang").touch()
        path.touch()
        wait_until(path.with_suffix(".hung").exists)
        path.with_suffix(".hang").unlink()
        swap(server, path, files)
        assert len(server.workers) == 1


@pytest.mark.slow
def test_a_worker_that_cannot_start_again_takes_no_other_with_it(path):
    with Server(path, "--workers", 2, python=(sys.executable, "-c", SABOTAGED)) as server:
        doomed, healthy = server.workers
        path.with_suffix(".crash").touch()
        doomed.kill()
        server.wait_for("Another takes its place in 1 s")
        assert all(server.infer("m", x=column(1)) == 1 for _ in range(20))  # on either socket
        path.with_suffix(".crash").unlink()
        wait_until(lambda: len(server.workers) == 2)
        assert healthy.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_server_whose_first_load_hangs_says_that_it_lives_and_then_why_it_ends(path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        client = Client(spare.getsockname()[1])
    path.with_suffix(".hang").touch()
    flags = ("--port", client.port, "--load-timeout", 5)
    server = Server(path, *flags, python=(sys.executable, "-c", SABOTAGED))
    wait_until(path.with_suffix(".hung").exists)
    assert [client.fetch(f"/v2/health/{probe}")[0] for probe in ("live", "ready")] == [200, 503]
    assert server.wait_for_exit() == 1
    assert "was stopped after 5 s (--load-timeout) while it loaded" in server.log[-1]
