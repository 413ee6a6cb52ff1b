"""The sample config, by `serve run`, on a local cluster of its own."""

import json
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.http as triton

from fusion_backend.calling.text import EMBED, RERANK
from tests.serving.tools import (
    Client,
    census_model,
    census_rows,
    eager,
    first_output,
    request,
    sample,
    wait_until,
)
from tests.text.tools import TEXTS, toy
from tests.text.tools import expected as by_eager

pytestmark = pytest.mark.slow
pytest.importorskip("ray", reason="needs the ray extra")

CONFIG = Path(__file__).parents[2] / "examples/ray_serve.yaml"
CONNECTIONS = 32
ROWS = census_rows(64)

# `serve run` joins the cluster that its process has. This one has no dashboard and a small store.
SERVE_RUN = """
import sys, ray
from ray.serve.scripts import cli
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20,
         _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], namespace="serve")
cli(["run", "config.yaml"])
"""


@contextmanager
def cluster(folder):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        client = Client(spare.getsockname()[1])
    (folder / "config.yaml").write_text(CONFIG.read_text().replace("8000", str(client.port)))
    # Without this file in its home, Ray asks the clouds' metadata services where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    env = os.environ | {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # else the replicas starve beside other tests
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to loopback
    }
    with tempfile.TemporaryDirectory() as short:  # a socket's path has 107 characters at most
        head = psutil.Popen([sys.executable, "-c", SERVE_RUN, short], cwd=folder, env=env)

        def is_ready():
            assert head.poll() is None
            with suppress(OSError):
                return client.fetch("/v2/health/ready")[0] == 200

        try:
            wait_until(is_ready, 240)
            yield client, head
        finally:
            family = [head, *head.children(recursive=True)]
            head.send_signal(signal.SIGINT)
            for process in psutil.wait_procs(family, 30)[1]:
                process.kill()


def replicas(head):
    found = []
    for process in head.children(recursive=True):
        with suppress(psutil.Error):
            if "ServeReplica" in "".join(process.cmdline()):
                found.append(process)
    return found


@pytest.mark.timeout(600)
def test_replicas_batch_swap_and_outlive_a_kill(tmp_path, census_files):
    (tmp_path / "models").mkdir()
    (path := tmp_path / "models/m.fused").write_bytes(census_files[0])
    expected = np.stack([eager(census_model(seed), ROWS) for seed in (0, 1)])
    seen, failures = [], []

    def ask(connection, number):
        row = number % len(ROWS)
        status, text = client.fetch("/v2/models/m/infer", request(x=ROWS[[row]]), connection)
        if status == 200:
            errors = abs(expected[:, row] - first_output(json.loads(text)))
            assert errors.min() < 1e-6
            seen.append(errors.argmin())
        else:
            failures.append(status)

    def has_two_that_answer():
        start = len(seen)
        wait_until(lambda: len(seen) > start + 200)
        # Each replica shows its own counts, and a new one starts from none.
        counts = [client.metric("requests_total", code="200").value for _ in range(10)]
        return len(replicas(head)) == 2 and 0 < min(counts) < max(counts) - 100

    with cluster(tmp_path) as (client, head):
        with triton.InferenceServerClient(client.url) as connection:
            inputs = [triton.InferInput("x", ROWS.shape, "FP32").set_data_from_numpy(ROWS)]
            answer = connection.infer("m", inputs).as_numpy("output_0")
        np.testing.assert_allclose(answer, expected[0], atol=1e-6)
        assert "lacks input 'x'" in client.fetch("/v2/models/m/infer", {"inputs": []})[1]

        with client.under_load(ask, CONNECTIONS, pause=0):
            wait_until(lambda: len(seen) > 600 and len(replicas(head)) == 2)
            path.write_bytes(census_files[1])
            wait_until(lambda: set(seen[-200:]) == {1})
            assert not failures

            def has_a_batch_past_rays_default():
                for pause in (psutil.Process.suspend, psutil.Process.resume):  # so requests pile up
                    for replica in replicas(head):
                        pause(replica)
                    time.sleep(0.3)
                page, name = client.fetch("/metrics")[1], "fusion_batch_requests_bucket"
                return sample(page, name, le="8.0").value < sample(page, name, le="+Inf").value

            wait_until(has_a_batch_past_rays_default)
            victim = replicas(head)[0]
            victim.kill()
            wait_until(lambda: victim not in replicas(head) and len(replicas(head)) == 2)
            wait_until(has_two_that_answer)

    print(f"{len(seen)} right answers, and {len(failures)} requests lost with the replica")
    assert len(failures) <= CONNECTIONS  # Ray does not send again what a dead replica held
    assert set(failures) <= {500, 503}


@pytest.mark.timeout(600)
def test_replicas_answer_the_routes_for_texts(tmp_path):
    (tmp_path / "models").mkdir()
    for task in (EMBED, RERANK):
        toy(task).save(tmp_path / f"models/{task}.fused")
    many = TEXTS * 100  # for an answer that goes out in parts
    with cluster(tmp_path) as (client, _):
        answer = json.loads(client.fetch("/v1/embeddings", {"input": many})[1])
        ranks = json.loads(client.fetch("/rerank", {"query": "a", "texts": ["b"]})[1])
        status, refusal = client.fetch("/embed", {"inputs": []})
    vectors = [each["embedding"] for each in answer["data"]]
    np.testing.assert_allclose(vectors, by_eager(EMBED, many), atol=1e-5)
    assert ranks[0]["score"] == pytest.approx(by_eager(RERANK, [("a", "b")])[0], abs=1e-5)
    assert (status, json.loads(refusal)["error_type"]) == (400, "Validation")
