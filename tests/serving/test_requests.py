"""What a body may hold, and what is said of one that is wrong."""

import asyncio
import gzip
import json
import tracemalloc
import zlib

import ml_dtypes
import numpy as np
import pytest
import torch

import fusion_backend as fb
from fusion_backend.serving.model import adapt
from fusion_backend.serving.tensors import DATATYPES
from tests.serving.in_process import Routes, stub
from tests.serving.tools import census_model, census_rows, eager, first_output, request, sample

ROWS = census_rows(2)
GOOD = request(x=ROWS)
TEXT = json.dumps(GOOD, indent=1)
SIZED = {"data": None, "parameters": {"binary_data_size": ROWS.nbytes}}


def changed(**fields):
    return {"inputs": [GOOD["inputs"][0] | fields]}


def with_value(value):
    return changed(data=[value, *ROWS.ravel().tolist()[1:]])


def binary(document, data):
    text = json.dumps(document).encode()
    return text + data, {"inference_header_content_length": len(text)}


@pytest.fixture(scope="module")
def routes():
    return Routes(adapt(fb.optimize(census_model(), torch.from_numpy(ROWS))), max_body_mb=4)


SPELLINGS = {
    "flat": (GOOD, {}),
    "nested": (changed(data=ROWS.tolist()), {}),
    "integers for floats": (with_value(int(ROWS[0, 0])), {}),
    "floats for sizes": (changed(shape=[2.0, 9.0]), {}),
    "mark and CRLF": (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), {}),
    "UTF-16": (TEXT.encode("utf-16"), {}),
    "nulls": (changed(parameters=None) | {"id": None, "outputs": None, "parameters": None}, {}),
    "unknown parameters": (changed(parameters={"content_type": "np"}), {}),
    "gzip": (gzip.compress(TEXT.encode()), {"content_encoding": "gzip"}),
    "deflate": (zlib.compress(TEXT.encode()), {"content_encoding": "deflate"}),
    "binary": binary(changed(**SIZED), ROWS.tobytes()),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_eagers_answer(routes, name):
    body, headers = SPELLINGS[name]
    answer = first_output(routes(body, **headers).json)
    np.testing.assert_allclose(answer, eager(census_model(), ROWS), atol=1e-6)


def test_a_body_with_no_json_is_the_one_input(routes):
    reply = routes(ROWS.tobytes(), inference_header_content_length=0)
    answer = np.frombuffer(reply.body[-8:], np.float32)
    np.testing.assert_allclose(answer, eager(census_model(), ROWS), atol=1e-6)


FAULTS = [
    (TEXT[:-9].encode(), {}, 400, "not valid JSON"),
    (b"", {}, 400, "not valid JSON"),
    (b"\xff\x00\xfe", {}, 400, "not valid JSON"),
    ([1], {}, 400, 'list of "inputs"'),
    ({"inputs": [3]}, {}, 400, "must be an object"),
    ({"inputs": []}, {}, 400, "lacks input 'x'"),
    ({"inputs": GOOD["inputs"] * 2}, {}, 400, "'x' is given twice"),
    (changed(name="X"), {}, 400, "no input 'X'. Did you mean x?"),
    (changed(name="\ud800"), {}, 400, "no input"),
    (changed(datatype="FP64"), {}, 400, "'x' has datatype 'FP64'; expected FP32"),
    (changed(shape=[18]), {}, 400, "'x' has shape [18]"),
    (changed(shape=[-1, 9]), {}, 400, "'x' has shape [-1, 9]"),
    (changed(shape=[2.5, 9]), {}, 400, "'x' has shape [2.5, 9]"),
    (changed(shape=[9, 2]), {}, 400, "'x', dimension 1 has size 2"),
    (changed(shape=[3, 9]), {}, 400, "'x' has 18 values, but its shape [3, 9] takes 27"),
    (changed(shape=[10**9, 9]), {}, 400, "past the limit"),
    (changed(shape=[0, 2**62], data=[]), {}, 400, "past the limit"),
    (changed(data=ROWS.T.tolist()), {}, 400, "'x' has data that is not nested as its shape"),
    (changed(data="0"), {}, 400, "'x' needs its data as a list"),
    *((with_value(x), {}, 400, "input 'x' holds") for x in (None, "1", True, {}, 1e39)),
    *((with_value(x), {}, 400, "input 'x', row 0, column 0: id") for x in (9, -2, "NaN")),
    (GOOD | {"outputs": [{"name": "y"}]}, {}, 400, "no output 'y'"),
    (GOOD | {"id": 7}, {}, 400, '"id" must be a string'),
    (GOOD | {"parameters": {"timeout": "1s"}}, {}, 400, "must be microseconds"),
    (changed(parameters={"shared_memory_region": "a"}), {}, 400, "not served"),
    (*binary(changed(**SIZED), ROWS.tobytes()[1:]), 400, "'x' has binary_data_size 72, but 71"),
    (*binary(changed(**SIZED), ROWS.tobytes() + b"1"), 400, "1 bytes that no input claims"),
    (*binary(changed(**SIZED, shape=[1, 9]), ROWS.tobytes()), 400, "'x' has 72 bytes"),
    (GOOD, {"inference_header_content_length": 10**6}, 400, "up to the body's length"),
    (GOOD, {"content_encoding": "gzip"}, 400, "cannot be unpacked"),
    (GOOD, {"content_encoding": "br"}, 415, "gzip or deflate"),
    (GOOD, {"content_length": 10**12}, 413, "limit of 4 MB"),
    (b"[" * 100_000, {}, 400, "nested past the limit"),
    (b"[" + b"[]," * 2**20 + b"[]]", {}, 413, "arrays and objects"),
]


@pytest.mark.parametrize(("body", "headers", "status", "cause"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named_and_the_server_goes_on(routes, body, headers, status, cause):
    reply = routes(body, **headers)
    assert reply.status == status
    assert cause in reply.json["error"]
    assert routes(GOOD).status == 200


def test_a_compressed_body_is_refused_before_it_is_unpacked(routes):
    packer = zlib.compressobj(1)
    bomb = b"".join(packer.compress(bytes(1 << 20)) for _ in range(64)) + packer.flush()
    tracemalloc.start()
    reply = routes(bomb, content_encoding="deflate")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reply.status == 413
    assert peak < 16 << 20


def test_a_body_of_no_stated_length_ends_at_the_limit(routes):
    async def endless():
        while True:
            yield b" " * 65536

    assert routes(endless()).status == 413


def test_bodies_that_stall_are_bounded_in_memory_and_in_time():
    async def stalling():
        yield bytes(1 << 20)
        await asyncio.Event().wait()

    routes = Routes(stub(), max_body_mb=1, timeout=0.05)
    replies = routes.together([stalling() for _ in range(18)])
    assert [reply.status for reply in replies] == [408] * 16 + [429] * 2
    assert routes.service.budget.used == 0


def test_a_small_request_that_needs_a_huge_tensor_is_refused():
    model = adapt(fb.optimize(lambda x: (x[:, None] * x).sin().sum(1), torch.ones(3)))
    reply = Routes(model, max_body_mb=1)(request(x=np.ones(5000, np.float32)))
    assert reply.status == 413
    assert "'x' [5000] needs 190 MB" in reply.json["error"]


@pytest.mark.parametrize("dtype", DATATYPES)
def test_each_datatype_comes_back_as_it_went(dtype):
    numbers = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    if dtype == "bool":
        values = [True, False]
    elif "int" in dtype:
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        values = [-1.5, float(ml_dtypes.finfo(numbers).max)]
    array, routes = np.array([values], numbers), Routes(stub(dtype=dtype))
    head = {"name": "x", "datatype": DATATYPES[dtype][0], "shape": [1, 2]}

    as_bytes = {"inputs": [head | {"data": values}], "parameters": {"binary_data_output": True}}
    assert routes(as_bytes).body.endswith(b"}" + array.tobytes())
    sized = {"inputs": [head | {"parameters": {"binary_data_size": array.nbytes}}]}
    body, headers = binary(sized, array.tobytes())
    assert (np.array(routes(body, **headers).json["outputs"][0]["data"], numbers) == array).all()


@pytest.mark.parametrize(("value", "status"), [(3.0, 200), (3.5, 400), (2**63, 400), (1e17, 400)])
def test_an_integer_is_never_rounded_or_wrapped(value, status):
    given = {"name": "x", "datatype": "INT64", "shape": [1, 1], "data": [value]}
    assert Routes(stub(dtype="int64"))({"inputs": [given]}).status == status


@pytest.mark.parametrize(
    ("dtype", "largest", "past"), [("float16", 65519, 65520), ("bfloat16", 3.396e38, 3.397e38)]
)
def test_a_number_is_never_rounded_to_infinity(dtype, largest, past):
    def send(value):
        given = {"name": "x", "datatype": DATATYPES[dtype][0], "shape": [1, 2]}
        return Routes(stub(dtype=dtype))({"inputs": [given | {"data": ["Infinity", value]}]}).json

    assert np.isfinite(send(-largest)["outputs"][0]["data"][1])
    assert f"holds {-past}, which is outside the range" in send(-past)["error"]


def test_numbers_that_json_lacks_are_spelled_out():
    reply = Routes(stub())(request(x=np.float32([[np.nan, np.inf, -np.inf, 2]])))
    assert reply.json["outputs"][0]["data"] == ["NaN", "Infinity", "-Infinity", 2]


def test_a_model_with_no_input_is_refused_as_it_loads():
    with pytest.raises(fb.FusionError, match="takes no tensor"):
        adapt(fb.optimize(lambda: torch.ones(2), ()))


def test_outputs_are_chosen_by_name_and_the_id_comes_back():
    model = adapt(fb.optimize(lambda x: {"up": x + 1, "down": x - 1}, torch.ones(2)))
    asked = request(x=np.float32([5])) | {"outputs": [{"name": "down"}], "id": 'a"\n'}
    assert Routes(model)(asked).json == {
        "model_name": "m",
        "model_version": "1",
        "id": 'a"\n',
        "outputs": [{"name": "down", "datatype": "FP32", "shape": [1], "data": [4]}],
    }


@pytest.mark.parametrize(
    ("body", "path", "status"),
    [
        (GOOD, "/v2/models/m/versions/1/infer", 200),
        (GOOD, "/v2/models/m/versions/2/infer", 404),
        (GOOD, "/v2/models/other/infer", 404),
        (None, "/v2/models/other/ready", 404),
        (None, "/v2/models/m/infer", 405),
        (None, "/generate", 404),
    ],
)
def test_routes(routes, body, path, status):
    reply = routes(body, path)
    assert (reply.status, "error" in reply.json) == (status, status != 200)


def test_only_health_needs_no_token():
    routes = Routes(stub(), token="secret")
    for body, path in [(GOOD, "/v2/models/m/infer"), (None, "/v2/models/m"), (None, "/metrics")]:
        assert routes(body, path).status == 401
        assert routes(body, path, authorization="Bearer secrets").status == 401
        assert routes(body, path, authorization="bearer secret").status == 200
    assert routes(None, "/v2/health/ready").status == 200


@pytest.mark.parametrize(("flag", "value"), [("is_ready", False), ("is_draining", True)])
def test_a_server_that_starts_or_drains_lives_but_is_not_ready(flag, value):
    routes = Routes(stub())
    setattr(routes.service, flag, value)
    assert [routes(None, f"/v2/health/{probe}").status for probe in ("live", "ready")] == [200, 503]


def test_a_name_stays_text_in_the_metrics():
    name, routes = 'a"} 1\nfake{b="\\', Routes(stub())
    routes.service.install(name, stub())
    assert routes(GOOD, f"/v2/models/{name}/infer").status == 200
    page = routes(None, "/metrics").body.decode()
    assert sample(page, "fusion_requests_total", model=name, code="200").value == 1
    assert "\nfake" not in page


def test_every_refusal_is_counted_and_the_buckets_reach_the_timeout():
    routes, bearer = Routes(stub(), token="secret", timeout=100), {"authorization": "Bearer secret"}
    routes(GOOD)
    routes(None, **bearer)
    routes(GOOD, "/v2/models/other/infer", **bearer)
    routes(None, "/metrics")
    for model, code in [("m", "401"), ("m", "405"), ("", "404"), ("", "401")]:
        assert routes.metric("requests_total", model=model, code=code) == 1
    assert routes.metric("request_seconds_bucket", le="120.0") == 2


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_a_model_takes_and_gives_wide_unsigned_integers(bits):
    x = np.array([0, 7, 2**bits - 1], f"uint{bits}")
    model = adapt(fb.optimize(lambda x: (x.clone(), x.double()), torch.from_numpy(x)))
    same, as_floats = Routes(model)(request(x=x)).json["outputs"]
    assert (same["datatype"], same["data"]) == (f"UINT{bits}", x.tolist())
    assert as_floats["data"] == x.astype(float).tolist()
