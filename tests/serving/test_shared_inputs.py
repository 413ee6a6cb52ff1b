from dataclasses import replace

import numpy as np
import pytest
import torch

import fusion_backend as fb
from fusion_backend.serving.model import adapt
from tests.cli import recipes
from tests.serving.in_process import Routes
from tests.serving.tools import first_output, request

CALLS = "batch_requests_count"
MODEL, EXAMPLE = recipes.ranker()


@pytest.fixture(scope="module")
def served():
    return adapt(fb.optimize(MODEL, EXAMPLE, shared_inputs=["ids"]))


def assert_answered(routes, sizes):
    """Each request has so many rows of ids, and of numbers."""
    calls = [(torch.randint(10, (ids, 2)), torch.randn(rows, 3)) for ids, rows in sizes]
    replies = routes.together([request(ids=ids.numpy(), numbers=x.numpy()) for ids, x in calls])
    for (ids, x), reply in zip(calls, replies, strict=True):
        expected = MODEL(ids.expand(len(x), -1), x)["score"].detach()
        np.testing.assert_allclose(first_output(reply.json), expected, atol=1e-5)


def test_requests_that_share_a_row_run_alone_and_others_together(served):
    routes = Routes(served)
    assert_answered(routes, [(1, 5), (2, 2), (1, 3), (1, 1), (3, 3)])
    assert (routes.metric(CALLS), routes.metric("rows_total")) == (3, 14)


@pytest.mark.parametrize("ids", [1, 50])
def test_each_piece_of_a_large_request_gets_the_shared_row(served, ids):
    routes = Routes(replace(served, call_work=2000))
    assert_answered(routes, [(ids, 50)])
    assert routes.metric(CALLS) > 2


def test_neither_one_row_nor_all_is_refused(served):
    reply = Routes(served)(request(ids=np.ones((2, 2), int), numbers=np.ones((5, 3), np.float32)))
    assert reply.status == 400
    assert "shared input 'ids' has 2 rows" in reply.json["error"]
