"""What shares a call, what is cut into pieces, whose turn it is, and what is refused early."""

import asyncio
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.serving import lanes
from fusion_backend.serving.costs import Cost
from fusion_backend.serving.model import adapt
from tests.helpers import randomise
from tests.serving.in_process import Routes, stub
from tests.serving.test_batching import CALLS, behind_a_long_call, ones
from tests.serving.tools import census_model, census_rows, eager, first_output, request


@pytest.fixture(scope="module")
def census():
    """With a budget of about ten rows."""
    model = adapt(fb.optimize(census_model(), torch.from_numpy(census_rows(3))))
    return replace(model, call_work=model.check([census_rows(10)]).work)


def test_a_large_request_is_cut_and_its_answer_is_whole(census):
    routes, rows = Routes(census), census_rows(37)
    answer = first_output(routes(request(x=rows)).json)
    np.testing.assert_allclose(answer, eager(census_model(), rows), atol=1e-6)
    assert (routes.metric(CALLS), routes.metric("rows_total")) == (5, 37)


def test_a_fault_in_a_later_piece_says_where_the_piece_starts(census):
    rows = census_rows(37)
    rows[19, 1] = 17
    error = Routes(census)(request(x=rows)).json["error"]
    assert error.startswith("counting rows from row 16: input 'x', row 3, column 1: id 17")


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: x - x.mean(0), None),
        (lambda x: -x, [{0: torch.export.Dim("batch", min=4)}]),
        (lambda x: -x, [{0: 2 * torch.export.Dim("half")}]),
    ],
)
def test_a_request_stays_whole_if_a_part_would_not_do(function, shapes):
    model = adapt(fb.optimize(function, torch.ones(6, 2), dynamic_shapes=shapes))
    routes, x = Routes(replace(model, call_work=1)), np.float32(np.arange(20).reshape(10, 2))
    np.testing.assert_allclose(first_output(routes(request(x=x)).json), eager(function, x))
    assert routes.metric(CALLS) == 1


def test_a_request_is_run_whole_after_all_if_its_pieces_lack_rows():
    summing = replace(stub(lambda tensors: [tensors[0].sum(0, keepdims=True)]), call_work=8)
    assert first_output(Routes(summing)(ones(9, 1)).json).item() == 9


def test_small_requests_and_other_models_go_between_the_pieces():
    seen = []

    def noting(name):
        return replace(stub(lambda x: seen.append((name, len(x[0]))) or x), call_work=16)

    routes = Routes(noting("m"))
    routes.service.install("other", noting("other"))

    async def send_all():
        large = [routes.send(ones(16, 1)) for _ in range(2)]
        small = routes.send(ones(1, 1)), routes.send(ones(1, 1), "/v2/models/other/infer")
        await asyncio.gather(*large, *small)

    asyncio.run(send_all())
    assert len(seen) == 10
    assert {("m", 1), ("other", 1)} <= set(seen[:4])


class Bags(nn.Module):
    def __init__(self, closed, extra=lambda ids: 0):
        super().__init__()
        self.tags = nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=closed)
        self.layer, self.extra = nn.Linear(4, 2), extra

    def forward(self, ids, offsets, weights, dense=0):
        return self.layer(self.tags(ids, offsets, weights) + dense) + self.extra(ids)


def bags(lengths, closed, has_dense):
    rng, count = np.random.default_rng(lengths), sum(lengths)
    arrays = {
        "ids": rng.integers(9, size=count),
        "offsets": np.cumsum([0, *lengths])[: len(lengths) + closed],
        "weights": rng.random(count, np.float32),
    }
    return arrays | ({"dense": rng.random((len(lengths), 4), np.float32)} if has_dense else {})


def serve_bags(model, *form):
    example = tuple(map(torch.from_numpy, bags([2, 0, 5], *form).values()))
    return adapt(fb.optimize(randomise(model), example))


def check_bags(routes, model, parts):
    for part, reply in zip(parts, routes.together([request(**x) for x in parts]), strict=True):
        np.testing.assert_allclose(first_output(reply.json), eager(model, *part.values()), 0, 1e-5)


@pytest.mark.parametrize("has_dense", [False, True])
@pytest.mark.parametrize("closed", [False, True])
def test_ragged_bags_are_joined_and_cut(closed, has_dense):
    served = serve_bags(model := Bags(closed), closed, has_dense)
    parts = [bags(lengths, closed, has_dense) for lengths in ([3], [0, 2], [1, 0], [4, 1, 2])]
    check_bags(routes := Routes(served), model, parts)
    assert routes.metric(CALLS) == 1
    check_bags(routes := Routes(replace(served, call_work=1)), model, parts)
    assert routes.metric(CALLS) == 8


def test_a_request_with_wrong_offsets_reaches_no_other():
    routes = Routes(serve_bags(model := Bags(False), False, False))
    good = bags([2, 3], False, False)
    for offsets in ([1, 2], [0, 7], [0, -1]):
        bad = request(**good | {"offsets": np.array(offsets)})
        first, refused, last = routes.together([request(**good), bad, request(**good)])
        assert refused.status == 400
        for reply in (first, last):
            expected = eager(model, *good.values())
            np.testing.assert_allclose(first_output(reply.json), expected, atol=1e-5)


@pytest.mark.parametrize("extra", [lambda ids: ids.sum(), lambda ids: ids.shape[0]])
def test_bags_whose_ids_are_read_in_another_way_share_no_call(extra):
    routes = Routes(serve_bags(model := Bags(False, extra), False, False))
    check_bags(routes, model, [bags(lengths, False, False) for lengths in ([3], [1, 2])])
    assert routes.metric(CALLS) == 2


def slow(seconds, **settings):
    """Routes that know their model's pace, which is `seconds` for each row of one number."""
    model = stub(lambda x: time.sleep(seconds * len(x[0])) or x)
    return Routes(replace(model, call_work=4), **settings)


def test_what_cannot_finish_in_time_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(lanes, "_QUICK", -1)
    routes = slow(0.01, timeout=1.0)
    routes.together([ones(1, 1)] * 3)

    async def flood():
        tasks = [asyncio.create_task(routes.send(ones(1, 1))) for _ in range(300)]
        await asyncio.sleep(0)
        refused = [task.result() for task in tasks if task.done()]
        return refused, await asyncio.gather(*tasks)

    refused, replies = asyncio.run(flood())
    assert 230 <= len(refused) < 300
    assert {(x.status, x.headers[b"retry-after"]) for x in refused} == {(429, b"1")}
    assert replies[0].status == 200
    assert routes.metric("requests_total", model="m", code="429") == len(refused)


def test_a_request_that_would_expire_in_its_call_gives_way(monkeypatch):
    monkeypatch.setattr(lanes, "_QUICK", -1)
    routes = slow(0.2)
    routes.together([ones(1, 1)] * 3)
    hurried = ones(1, 1) | {"parameters": {"timeout": 150_000}}
    assert [reply.status for reply in routes.together([hurried, ones(1, 1)])] == [429, 200]


def test_a_request_that_is_too_long_for_its_deadline_ends_after_a_few_pieces():
    routes = slow(0.01, timeout=5.0)
    assert routes(ones(2000, 1)).status == 429
    assert routes.metric("rows_total") == 3


def test_the_work_of_a_client_that_left_is_dropped():
    async def scenario(routes):
        gone = asyncio.create_task(routes.send(ones(1, 1), has_left=lambda: True))
        await gone
        assert routes.metric("requests_total", model="m", code="499") == 1
        return [gone]

    assert behind_a_long_call(scenario) == ([200, 499], 1)


def test_the_newest_go_first_while_clients_give_up():
    seen = []
    routes = Routes(stub(lambda x: seen.append(x[0].shape[1]) or x))

    async def send_all():
        gone = routes.send(ones(1, 9), has_left=lambda: True)
        await asyncio.gather(gone, *(routes.send(ones(1, width)) for width in (1, 2, 3)))

    asyncio.run(send_all())
    assert seen == [3, 2, 1]


def test_a_piece_that_the_model_refuses_or_that_is_too_large_stops_no_lane():
    def check(tensors):
        rows, width = tensors[0].shape
        if rows == 3:
            raise fb.InputError("any number of rows but 3")
        return Cost(rows, peak_bytes=(width > 1) << 40)

    routes = Routes(replace(stub(), check=check, call_work=4))
    replies = routes.together([ones(7, 1), ones(8, 2), ones(8, 1)])
    assert [reply.status for reply in replies] == [200, 413, 200]
    assert first_output(replies[0].json).shape == (7, 1)
