"""Unchanged clients against one real server, in which torch cannot be imported."""

import json
import os
import shutil
import socket
import subprocess
import sys

import grpc
import numpy as np
import pytest
import transformers as hf
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import fusion_backend as fb
from examples import census
from fusion_backend.cli import main
from fusion_backend.serving.connection import MAX_HEAD
from tests.examples.test_census import ADULT
from tests.helpers import randomise
from tests.models.tools import text
from tests.serving.tools import Server, census_model, census_rows, eager, first_output, request

WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; from fusion_backend.cli import main; main()"
)
CLIENTS = ["binary", "json", "gzip", "grpc", "curl"]


def ask(server, client, model, output, **arrays):
    if client == "curl":
        if not shutil.which("curl"):
            pytest.skip("curl is not installed")
        url = f"http://{server.url}/v2/models/{model}/infer"
        body = json.dumps(request(**arrays) | {"outputs": [{"name": output}]}).encode()
        command = ["curl", "-sS", "--noproxy", "*", "-d", "@-", url]
        plain = os.environ | {"LD_PRELOAD": ""}  # curl hangs under AddressSanitizer
        return first_output(json.loads(subprocess.check_output(command, input=body, env=plain)))
    triton, url = (triton_grpc, server.grpc_url) if client == "grpc" else (triton_http, server.url)
    form = {"binary_data": False} if client == "json" else {}
    inputs = [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, **form)
        for name, x in arrays.items()
    ]
    extra = {
        "json": {"outputs": [triton_http.InferRequestedOutput(output, binary_data=False)]},
        "gzip": {"request_compression_algorithm": "gzip"},
    }
    with triton.InferenceServerClient(url) as connection:
        return connection.infer(model, inputs, **extra.get(client, {})).as_numpy(output)


@pytest.fixture(scope="module")
def encoder():
    """MiniLM's architecture, small."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    return randomise(hf.BertModel(hf.BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)))


@pytest.fixture(scope="module")
def server(tmp_path_factory, census_files, encoder):
    folder, home = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("home")
    (folder / "census.fused").write_bytes(census_files[0])
    fb.optimize(encoder, None, text(2, 9)).save(folder / "encoder.fused")
    (folder / "notes.txt").write_text("no model")
    home.chmod(0o555)
    python, env = (sys.executable, "-c", WITHOUT_TORCH), os.environ | {"HOME": str(home)}
    with Server(folder, "--grpc-port", 0, "--max-body-mb", 1, python=python, env=env) as running:
        yield running
    assert not list(home.iterdir())  # root could write there all the same


def check_encoder(server, client, name, model, tokens):
    arrays = {key: x.numpy() for key, x in tokens.items()}
    answer = ask(server, client, name, "last_hidden_state", **arrays)
    np.testing.assert_allclose(answer, model(**tokens).last_hidden_state.detach(), atol=1e-4)
    assert server.metric("model_info", model=name).labels["batching"] == "on"


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_gets_eagers_answers(server, encoder, client):
    rows = census_rows(5)
    answer = ask(server, client, "census", "output_0", x=rows)
    np.testing.assert_allclose(answer, eager(census_model(), rows), atol=1e-6)
    check_encoder(server, client, "encoder", encoder, text(3, 14))


@pytest.mark.skipif(
    not (os.environ.get("FUSION_TEST_PRETRAINED") and ADULT.exists()),
    reason="needs FUSION_TEST_PRETRAINED and the Adult data",
)
def test_the_trained_census_model_and_minilm(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    minilm, tokenizer = hf.AutoModel.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    tokens = dict(tokenizer(["Yes.", "A slow, dull mess."], padding=True, return_tensors="pt"))
    fb.optimize(minilm, None, tokens).save(tmp_path / "minilm.fused")
    model, rows, _ = census.train_on(ADULT)
    fb.optimize(model, rows[:8]).save(tmp_path / "census.fused")
    with Server(tmp_path, "--grpc-port", 0) as server:
        for client in CLIENTS:
            answer = ask(server, client, "census", "output_0", x=rows.numpy())
            np.testing.assert_allclose(answer, eager(model, rows.numpy()), atol=1e-5)
            check_encoder(server, client, "minilm", minilm, tokens)


@pytest.mark.parametrize("triton", [triton_http, triton_grpc])
def test_health_and_metadata(server, triton):
    is_grpc = triton is triton_grpc
    as_json = {"as_json": True} if is_grpc else {}
    with triton.InferenceServerClient(server.grpc_url if is_grpc else server.url) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert [client.is_model_ready(name) for name in ("census", "notes")] == [True, False]
        assert "binary_tensor_data" in client.get_server_metadata(**as_json)["extensions"]
        config = client.get_model_config("census", **as_json)
        config = config.get("config", config)
        (x,), (y,) = config["input"], config["output"]
        assert (x["name"], x["data_type"], list(map(int, x["dims"]))) == ("x", "TYPE_FP32", [9])
        assert (y["name"], config["max_batch_size"] > 0) == ("output_0", True)
        (x,) = client.get_model_metadata("census", **as_json)["inputs"]
        assert (x["name"], x["datatype"], list(map(int, x["shape"]))) == ("x", "FP32", [-1, 9])


@pytest.mark.parametrize(("client", "status"), [("binary", "400"), ("grpc", "INVALID_ARGUMENT")])
def test_a_client_reads_the_cause(server, client, status):
    with pytest.raises(InferenceServerException, match=f"{status}.*input 'x', row 0.*id -2"):
        ask(server, client, "census", "output_0", x=np.full((1, 9), -2, np.float32))


@pytest.mark.parametrize("triton", [triton_http, triton_grpc])
def test_a_sequence_is_refused(server, triton):
    inputs = [triton.InferInput("x", [1, 9], "FP32").set_data_from_numpy(census_rows(1))]
    url = server.grpc_url if triton is triton_grpc else server.url
    with triton.InferenceServerClient(url) as client:
        with pytest.raises(InferenceServerException, match="'sequence_id' asks for a sequence"):
            client.infer("census", inputs, sequence_id=7, sequence_start=True)
        client.infer("census", inputs, sequence_id=0)


def test_grpc_takes_typed_contents_and_refuses_what_is_no_message(server):
    rows, message = census_rows(2), service_pb2.ModelInferRequest(model_name="census", id="7")
    tensor = message.inputs.add(name="x", datatype="FP32", shape=rows.shape)
    tensor.contents.fp32_contents.extend(rows.ravel())
    with grpc.insecure_channel(server.grpc_url) as channel:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(message)
        with pytest.raises(grpc.RpcError, match="not valid protobuf"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff")
    answer = np.frombuffer(reply.raw_output_contents[0], np.float32)
    np.testing.assert_allclose(answer, eager(census_model(), rows), atol=1e-6)
    assert reply.id == "7"


def test_grpc_counts_a_compressed_message_as_unpacked(server):
    rows = np.zeros((1 << 15, 9), np.float32)
    inputs = [triton_grpc.InferInput("x", rows.shape, "FP32").set_data_from_numpy(rows)]
    with triton_grpc.InferenceServerClient(server.grpc_url) as client:
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            client.infer("census", inputs, compression_algorithm="gzip")
        many = {str(number): 1 for number in range(1025)}
        inputs[0].set_shape([1, 9]).set_data_from_numpy(rows[:1])
        with pytest.raises(InferenceServerException, match="limit of 1024 parameters"):
            client.infer("census", inputs, parameters=many)


def test_a_body_past_the_limit_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(b"POST /v2/models/census/infer HTTP/1.1\r\ncontent-length: 99999999999\r\n\r\n")
        assert raw.recv(99).startswith(b"HTTP/1.1 413")


def test_headers_past_the_limit_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(b"GET /v2 HTTP/1.1\r\nx: ".ljust(MAX_HEAD + 1, b"x"))
        assert b"headers are past the limit" in raw.recv(999)


def test_one_connection_through_an_upgrade_a_head_and_large_and_chunked_bodies(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    connection = server.connect()
    for count, headers, wrap in [(1, offer, bytes), (4000, {}, bytes), (2, offer, lambda x: [x])]:
        rows = census_rows(count)
        body = wrap(json.dumps(request(x=rows)).encode())
        connection.request("POST", "/v2/models/census/infer", body, headers)
        answer = first_output(json.load(connection.getresponse()))
        np.testing.assert_allclose(answer, eager(census_model(), rows), atol=1e-6)
        connection.request("HEAD", "/v2/health/ready")
        reply = connection.getresponse()
        assert (reply.status, reply.read()) == (200, b"")
    connection.close()


def test_the_metrics_say_what_is_served(server):
    labels = server.metric("model_info", model="census").labels
    assert (labels["backend"], labels["precision"]) == ("ONEDNN", "float32")
    assert labels["checksum"] != server.metric("model_info", model="encoder").labels["checksum"]


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_second_server_cannot_join_a_port(server, tmp_path, census_files, flag, capsys):
    (tmp_path / "m.fused").write_bytes(census_files[0])
    port = (server.url if flag == "--port" else server.grpc_url).split(":")[1]
    with pytest.raises(SystemExit, match="1"):
        main(["serve", str(tmp_path), "--port", "0", flag, port])
    assert f"cannot listen on 127.0.0.1:{port}" in capsys.readouterr().err
