import asyncio
import threading

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.serving.model import adapt
from tests.helpers import randomise
from tests.models import recommenders
from tests.serving.in_process import Routes, stub
from tests.serving.tools import census_model, census_rows, eager, first_output, request

CALLS = "batch_requests_count"


@pytest.fixture(scope="module")
def census():
    return adapt(fb.optimize(census_model(), torch.from_numpy(census_rows(3))))


def ones(*shape):
    return request(x=np.ones(shape, np.float32))


def test_requests_that_arrive_together_share_a_call(census):
    routes, parts = Routes(census), [census_rows(1 + seed % 3, seed) for seed in range(12)]
    for part, reply in zip(parts, routes.together([request(x=x) for x in parts]), strict=True):
        np.testing.assert_allclose(first_output(reply.json), eager(census_model(), part), atol=1e-6)
    assert (routes.metric(CALLS), routes.metric("rows_total")) == (1, 24)


def test_a_model_of_dict_inputs_batches():
    wrapped, inputs = recommenders.rechub("DeepFM")
    model = randomise(wrapped.model)
    fast, calls = fb.optimize(model, inputs(3, 1)), [inputs(1, 1)[0] for _ in range(5)]
    routes, names = Routes(adapt(fast)), [spec.name for spec in fast.inputs]
    bodies = [request(**{n: x[n.split(".")[-1]].numpy() for n in names}) for x in calls]
    for call, reply in zip(calls, routes.together(bodies), strict=True):
        np.testing.assert_allclose(first_output(reply.json), model(call).detach(), atol=1e-6)
    assert routes.metric(CALLS) == 1


def test_a_bad_id_fails_its_own_request_alone(census):
    parts = [census_rows(1, seed) for seed in range(5)]
    parts[3][0, 1] = 17
    replies = Routes(census).together([request(x=x) for x in parts])
    assert "input 'x', row 0, column 1: id 17" in replies.pop(3).json["error"]
    expected = eager(census_model(), np.vstack(parts[:3] + parts[4:]))
    np.testing.assert_allclose([first_output(x.json)[0] for x in replies], expected, atol=1e-6)


def test_a_nan_in_int8_is_answered_and_harms_no_neighbour():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh()), torch.randn(3, 32)
    fast = fb.optimize(model, x, precision="int8", calib_data=[x])
    expected = fast(x.numpy())  # which also makes the plan that the batch then finds
    x[1, 0] = torch.nan
    routes = Routes(adapt(fast))
    replies = routes.together([request(input=row[None]) for row in x.numpy()])
    first, odd, last = (np.asarray(reply.json["outputs"][0]["data"], "f") for reply in replies)
    assert np.isnan(odd).all()
    np.testing.assert_allclose([first, last], expected[::2], atol=1e-5)
    assert routes.metric(CALLS) == 1


def test_what_torch_refuses_is_the_clients_fault():
    routes = Routes(adapt(fb.optimize(lambda x: torch.linalg.cholesky(x), torch.eye(2))))
    reply = routes(request(x=-np.eye(2, dtype=np.float32)))
    assert (reply.status, "not positive-definite" in reply.json["error"]) == (400, True)


def test_a_batch_is_no_larger_than_the_model_takes():
    limit = [{0: torch.export.Dim("batch", max=4)}]
    routes = Routes(adapt(fb.optimize(lambda x: -x, torch.ones(3, 2), dynamic_shapes=limit)))
    assert {reply.status for reply in routes.together([ones(1, 2)] * 10)} == {200}
    assert routes.metric(CALLS) == 3


def test_two_wrong_requests_do_not_add_up_to_a_right_batch():
    routes = Routes(adapt(fb.optimize(lambda a, b: torch.cat([a, b], 1), (torch.ones(3, 2),) * 2)))
    one, two = np.ones((1, 2), np.float32), np.ones((2, 2), np.float32)
    replies = routes.together([request(a=one, b=two), request(a=two, b=one)])
    assert [reply.status for reply in replies] == [400, 400]


@pytest.mark.parametrize(("declared", "calls", "answer"), [(False, 2, [0, 0]), (True, 1, [-1, 1])])
def test_rows_that_affect_each_other_batch_only_if_declared(declared, calls, answer):
    routes = Routes(adapt(fb.optimize(lambda x: x - x.mean(0), torch.ones(3, 1)), declared))
    replies = routes.together([request(x=np.float32([[value]])) for value in (1, 3)])
    assert [first_output(reply.json).item() for reply in replies] == answer
    assert routes.metric(CALLS) == calls


def test_a_model_with_state_is_never_batched():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x.add_(self.calls.add_(1))

    routes = Routes(adapt(fb.optimize(Counting().eval(), torch.ones(3, 1)), True))
    assert [first_output(x.json).item() for x in routes.together([ones(1, 1)] * 2)] == [2, 3]


def test_a_batch_has_one_trailing_shape_and_at_most_max_batch_rows():
    seen = []
    routes = Routes(stub(lambda tensors: seen.append(tensors[0].shape) or tensors), max_batch=4)
    shapes = [(1, 2), (1, 3), (2, 2), (9, 2), (2, 2), (1, 3), (0, 2)]
    replies = routes.together([ones(*shape) for shape in shapes])
    assert [first_output(reply.json).shape for reply in replies] == shapes
    assert seen == [(3, 2), (2, 3), (9, 2), (2, 2), (0, 2)]


def test_an_output_with_no_row_for_each_row_is_not_dealt_out():
    routes = Routes(stub(lambda tensors: [tensors[0].sum(0, keepdims=True)]))
    replies = routes.together([ones(1, 1), ones(2, 1)])
    assert [first_output(reply.json).item() for reply in replies] == [1, 2]


def test_a_lone_request_waits_for_no_timer():
    async def scenario():
        routes, loop, timers = Routes(stub()), asyncio.get_running_loop(), []
        while not routes.service.find("m")._whole._quick:
            await routes.send(ones(1, 1))
        loop.call_at = lambda *arguments, **_: timers.append(arguments)
        return (await routes.send(ones(1, 1))).status, timers

    assert asyncio.run(scenario()) == (200, [])


def behind_a_long_call(scenario, **settings):
    """Runs `scenario(routes)` while one request is inside the model. Gives statuses and rows."""
    entered, release = threading.Event(), threading.Event()
    routes = Routes(stub(lambda x: entered.set() or (release.wait() and x)), **settings)

    async def main():
        first = asyncio.create_task(routes.send(ones(1, 1)))
        await asyncio.to_thread(entered.wait)
        try:
            waiting = await scenario(routes)
        finally:
            release.set()
        return [reply.status for reply in await asyncio.gather(first, *waiting)]

    return asyncio.run(main()), routes.metric("rows_total")


def test_a_full_queue_answers_429_at_once():
    async def scenario(routes):
        waiting = [asyncio.create_task(routes.send(ones(1, 1))) for _ in range(3)]
        assert (await waiting[2]).headers[b"retry-after"]
        return waiting

    assert behind_a_long_call(scenario, max_queue=2) == ([200, 200, 200, 429], 3)


def test_a_request_past_its_deadline_is_told_so_and_never_runs():
    async def scenario(routes):
        late = asyncio.create_task(routes.send(ones(1, 1) | {"parameters": {"timeout": 1000}}))
        await late
        return [late]

    assert behind_a_long_call(scenario) == ([200, 504], 1)


def test_a_replaced_model_answers_the_requests_that_it_has():
    async def scenario(routes):
        queued = asyncio.create_task(routes.send(ones(1, 1)))
        await asyncio.sleep(0)
        routes.service.install("m", stub())
        return [queued, asyncio.create_task(routes.send(ones(1, 1)))]

    assert behind_a_long_call(scenario) == ([200, 200, 200], 3)


def test_a_fault_of_the_model_is_a_500_and_the_queue_goes_on():
    routes = Routes(stub(lambda tensors: [tensors[0] * (1 // (tensors[0].shape[1] - 1))]))
    assert [reply.status for reply in routes.together([ones(1, 1), ones(1, 2)])] == [500, 200]
