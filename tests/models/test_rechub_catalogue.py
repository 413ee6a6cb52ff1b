"""Each ranking and matching model of torch-rechub: eager's answers, no torch op, and batching."""

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models import matching, ranking

import fusion_backend as fb
from fusion_backend.serving.model import adapt
from tests.helpers import Lambda, randomise
from tests.models import recommenders
from tests.models.recommenders import ROWS, WIDTH
from tests.models.tools import check_model
from tests.serving.in_process import Routes
from tests.serving.test_batching import CALLS
from tests.serving.tools import first_output, request

pytestmark = pytest.mark.slow

LENGTH = 6
LAYERS = {"dims": [16, WIDTH]}
USER = [SparseFeature("user", ROWS, WIDTH)]
ITEM = [SparseFeature("item", ROWS, WIDTH, padding_idx=0)]
OTHER = [SparseFeature("other", ROWS, WIDTH, shared_with="item")]


def items(name, pooling="concat", shared_with="item"):
    return [SequenceFeature(name, ROWS, WIDTH, pooling, shared_with, padding_idx=0)]


HISTORY, NEGATIVES = items("seq"), items("neg")
TOWERS = USER, HISTORY, ITEM, NEGATIVES
FIELDS = [SparseFeature(name, 3 * ROWS, WIDTH) for name in ("user", "item", "other")]
SESSION = items("seq", shared_with=None)


def dien():
    return ranking.DIEN(USER, HISTORY, NEGATIVES, ITEM, LAYERS)


MODELS = {
    "BST": lambda: ranking.BST(USER, HISTORY, ITEM, LAYERS, nhead=2),
    "DeepFFM": lambda: ranking.DeepFFM(USER, FIELDS, WIDTH, LAYERS),
    "FatDeepFFM": lambda: ranking.FatDeepFFM(USER, FIELDS, WIDTH, 1, LAYERS),
    # Its second result is a loss over the whole batch.
    "DIEN": lambda: Lambda(lambda x, model: model(x)[0], dien()),
    "FaceBookDSSM": lambda: matching.FaceBookDSSM(USER, ITEM, OTHER, LAYERS, LAYERS),
    "YoutubeDNN": lambda: matching.YoutubeDNN(USER + items("seq", "mean"), ITEM, NEGATIVES, LAYERS),
    "YoutubeSBC": lambda: as_user_tower(matching.YoutubeSBC(USER, ITEM, [], LAYERS, LAYERS, 4)),
    "GRU4Rec": lambda: matching.GRU4Rec(*TOWERS, LAYERS),
    "NARM": lambda: matching.NARM(SESSION[0], 12, 0.1, 0.1),
    "STAMP": lambda: matching.STAMP(SESSION[0], 0.1, 0.1),
    "SASRec": lambda: as_user_tower(matching.SASRec(SESSION, LENGTH)),
    "SINE": lambda: matching.SINE(["seq"], ["item"], ["neg"], ROWS, WIDTH, 12, 10, 2, LENGTH),
    "ComirecSA": lambda: matching.ComirecSA(*TOWERS),
    "ComirecDR": lambda: matching.ComirecDR(*TOWERS, LENGTH),
}
# Those that test_recommenders.py builds.
OTHERS = "WideDeep DeepFM DCN DCNv2 AutoInt FiBiNet AFM EDCN DIN DSSM".split()


def as_user_tower(model):
    model.mode = "user"
    return model


def columns(batch, shortest=1):
    """Histories are padded at their ends, and the last has no padding."""
    lengths = torch.randint(shortest, LENGTH + 1, (batch, 1))
    lengths[-1] = LENGTH
    is_live = torch.arange(LENGTH) < lengths
    lists = {name: torch.randint(1, ROWS, (batch, LENGTH)) * is_live for name in ("seq", "neg")}
    return (lists | {name: torch.randint(1, ROWS, (batch,)) for name in ("user", "item", "other")},)


def test_no_model_is_left_out():
    assert {*MODELS, *OTHERS, "MIND"} == {*ranking.__all__, *matching.__all__}


def assert_batched(fast, model, calls):
    """The server answers requests that come together in one call, as eager answers each."""
    routes, names = Routes(adapt(fast)), [spec.name for spec in fast.inputs]
    bodies = [request(**{n: x[n.split(".")[-1]].numpy() for n in names}) for (x,) in calls]
    for call, reply in zip(calls, routes.together(bodies), strict=True):
        expected = pytree.tree_leaves(model(*call))[0].detach()
        np.testing.assert_allclose(first_output(reply.json), expected, rtol=1e-4, atol=1e-5)
    assert routes.metric(CALLS) == 1


@pytest.mark.parametrize("name", MODELS)
def test_native_and_batched(name):
    fewest = 2 if name == "SASRec" else 1  # which itself fails on a batch of 1
    model, shortest = MODELS[name](), 0 if name == "DIEN" else 1
    fast = check_model(model, columns, {}, [(4,), (fewest,), (17, shortest)])
    assert_batched(fast, model, [columns(rows, shortest) for rows in (fewest, 3, 2)])


@pytest.mark.parametrize("name", OTHERS)
def test_batched(name):
    wrapped, inputs = recommenders.rechub(name)
    model = randomise(wrapped.model)
    assert_batched(fb.optimize(model, inputs(4, 5)), model, [inputs(rows, 5) for rows in (2, 3)])


def test_dien_where_nobody_has_a_history():
    model = randomise(MODELS["DIEN"]())
    (cold,) = columns(3)
    cold["seq"].zero_()
    torch.testing.assert_close(fb.optimize(model, columns(4))(cold), model(cold))


def test_dien_with_its_loss_is_refused():
    with pytest.raises(fb.CaptureError, match=r"h.size\(0\) == 0.*for a loss alone"):
        fb.capture(randomise(dien()), columns(4))


def test_mind_draws_its_routing_weights_in_torch():
    model, (x,) = randomise(matching.MIND(*TOWERS, LENGTH, dynamic_interest=True)), columns(4)
    fast = fb.optimize(model, (x,))
    assert [entry.op for entry in fast.report().torch_ops] == ["aten.randn.default"]
    answers = []
    for function in (fast, model):
        torch.manual_seed(0)
        answers.append(function(x))
    torch.testing.assert_close(*answers)
