import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, reason_for
from tests.patterns.tools import FC, assert_one_node, check, each, rows

RESIDUAL, EMBEDDING = "sg_residual_layer_norm", "sg_embedding_layer_norm"
RMS, LAYER, L2 = "sg_rms_norm", "sg_layer_norm", "sg_l2_normalize"
WEIGHT, BIAS = torch.linspace(0.5, 2, 6), torch.linspace(-1, 1, 6).sin()


def mean(x):
    return x.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(6, 0.1), nn.LayerNorm([6, 6]), nn.RMSNorm(6)], ids=str
)
@pytest.mark.parametrize("shape", [[6, 6], [1, 6], [6, 1]], ids=str)
def test_residual(norm, shape):
    inputs = rows([6, 6], shape)
    assert_one_node(check(lambda x, y, n: n(y + x), norm, inputs=inputs, expect={RESIDUAL: 1}))


def test_residual_keeps_its_factor():
    def model(x, fc, norm):
        return norm(torch.add(x, fc(x), alpha=0.5))

    parts = nn.Linear(6, 6), nn.LayerNorm(6)
    check(model, *parts, inputs=rows([6]), expect={RESIDUAL: 1, FC: 1, "mul": 0})


def test_residual_that_goes_on_is_declined():
    def model(x, y, norm):
        return norm(x + y), x + y

    fast = check(model, nn.LayerNorm(6), inputs=rows([6], [6]), expect={RESIDUAL: 0})
    assert "is an output" in reason_for(fast, "layer_norm")


def tokens(batch, length):
    return torch.randint(20, (batch, length)), torch.randint(2, (batch, length))


EMBEDDINGS = {
    "words alone": lambda words, kinds, places: words,
    "three tables": lambda words, kinds, places: words + kinds + places,
    "grouped otherwise": lambda words, kinds, places: places + (kinds + words),
    "one table twice": lambda words, kinds, places: words + words + places,
    "beside a scaled one": lambda words, kinds, places: words * 3 + kinds + 1,
    "beside one that is read twice": lambda words, kinds, places: words + kinds + kinds.flip(1),
}


@pytest.mark.parametrize("total", **each(EMBEDDINGS))
def test_embedding_sum(total):
    def model(ids, kinds, words, segments, places, norm):
        return norm(total(words(ids), segments(kinds), places(torch.arange(ids.shape[1]))))

    parts = nn.Embedding(20, 6), nn.Embedding(2, 6), nn.Embedding(9, 6), nn.LayerNorm(6)
    check(model, *parts, inputs=tokens, sizes=[(2, 5), (1, 1), (7, 9)], expect={EMBEDDING: 1})


@pytest.mark.parametrize("bad", [-2, 2])
def test_embedding_sum_checks_each_table(bad):
    parts = nn.Embedding(20, 6), nn.Embedding(2, 6), nn.LayerNorm(6)
    model = Lambda(lambda i, j, first, second, norm: norm(first(i) + second(j)), *parts)
    ids, kinds = tokens(2, 5)
    fast = check_fusion(model, (ids, kinds), expect={EMBEDDING: 1})
    with pytest.raises(IndexError):
        fast(ids, torch.full_like(kinds, bad))


def by_variance(x, w, b):
    return (x - mean(x)) / (x.var(-1, unbiased=False, keepdim=True) + 0.1).sqrt() * w + b


def rms(x):
    return (mean(x**2) + 0.1).sqrt()


WRITTEN_OUT = {
    "rms by rsqrt": (RMS, lambda x, w, b: w * (x * torch.rsqrt(mean(x.pow(2)) + 0.1))),
    "rms by a quotient": (RMS, lambda x, w, b: x / (0.1 + mean(x * x)).sqrt() * (1 + w)),
    "rms with no weight": (RMS, lambda x, w, b: (mean(x**2) + 0.1) ** -0.5 * x),
    "rms with the weight first": (RMS, lambda x, w, b: w * x / rms(x)),
    "layer norm": (LAYER, lambda x, w, b: w * ((c := x - mean(x)) / rms(c)) + b),
    "layer norm with the weight first": (
        LAYER,
        lambda x, w, b: b + w * (c := x - mean(x)) / rms(c),
    ),
    "layer norm with no bias": (LAYER, lambda x, w, b: (c := x - mean(x)) / rms(c) * w),
    "layer norm by var": (LAYER, by_variance),
    "normalize": (L2, lambda x, w, b: F.normalize(x, dim=-1)),
    "normalize on an inner axis": (L2, lambda x, w, b: F.normalize(x, dim=1, eps=2.0)),
    "over its norm": (L2, lambda x, w, b: x / x.norm(dim=-1, keepdim=True)),
}


@pytest.mark.parametrize(("op", "model"), **each(WRITTEN_OUT))
def test_written_out(op, model):
    assert_one_node(check(model, WEIGHT, BIAS, inputs=rows([6, 6]), expect={op: 1}))


# All sizes are equal here, so that shapes tell nothing.
LOOKALIKES = {
    "over another axis": (0, lambda x, w: x / ((x**2).mean(1, keepdim=True) + 0.1).sqrt()),
    "with the axis dropped": (0, lambda x, w: x / ((x**2).mean(-1) + 0.1).sqrt()),
    "of another tensor": (0, lambda x, w: x / rms(x.mT)),
    "of a product": (0, lambda x, w: x / (mean(x * x.mT).abs() + 0.1).sqrt()),
    "eps outside the root": (0, lambda x, w: x / (mean(x**2).sqrt() + 0.1)),
    "upside down": (0, lambda x, w: rms(x) / x.exp()),
    "unbiased": (0, lambda x, w: (x - mean(x)) / (x.var(-1, keepdim=True) + 0.1).sqrt()),
    "a weight on another axis": (1, lambda x, w: x / rms(x) * w[:, None]),
    "two weights": (1, lambda x, w: x / rms(x) * w * w),
    "centred on another axis": (1, lambda x, w: (c := x - x.mean(1, keepdim=True)) / rms(c)),
    "mean - x": (1, lambda x, w: (c := mean(x) - x) / rms(c)),
}


@pytest.mark.parametrize(("count", "function"), **each(LOOKALIKES))
def test_lookalike(count, function):
    check_fusion(Lambda(function, WEIGHT), torch.randn(6, 6, 6), expect={LAYER: 0, RMS: count})


def enlarged(x):
    return x * (mean(x**2).expand(2, 6, 6) + 0.1).rsqrt()


DECLINED = {
    "its root is returned": (lambda x: (x / rms(x), rms(x)), "div", "is an output"),
    "it is enlarged": (enlarged, "mul", "broadcast to a larger shape"),
    "order 1": (lambda x: F.normalize(x, p=1), "div", "not of order 2"),
    "lengths of the wrong axis": (lambda x: x / x.norm(dim=1), "div", "along other axes"),
}


@pytest.mark.parametrize(("model", "op", "reason"), **each(DECLINED))
def test_declined(model, op, reason):
    assert reason in reason_for(check_fusion(model, torch.randn(6, 6), expect={RMS: 0, L2: 0}), op)


def test_zero_vector_normalises_to_zero():
    check_fusion(lambda x: F.normalize(x), torch.eye(3, 2), expect={L2: 1})


def test_a_lookup_that_is_added_to_itself_is_found_once():
    def model(ids, table):
        x = table(ids)
        for _ in range(12):
            x = x + x
        return F.layer_norm(x, [6])

    fast = check_fusion(Lambda(model, nn.Embedding(9, 6)), torch.arange(4), expect={EMBEDDING: 1})
    assert [node.attrs["lookups"] for node in fast.symbol.nodes] == [1]


def dice(x, alpha, axis=1, power=2):
    centred = x - x.mean(axis).unsqueeze(axis)
    gate = (centred / (centred**power + 1e-3).sum(axis).unsqueeze(axis).sqrt()).sigmoid()
    return gate * x + (1 - gate) * alpha * x


def check_dice(count, **options):
    def model(x, layer, alpha):
        return dice(layer(x), alpha, **options)

    parts, expect = (nn.Linear(5, 36), torch.randn(1)), {"sg_layer_norm": count, "sum": 1 - count}
    return check(model, *parts, inputs=rows([5]), sizes=[(3,), (36,)], expect=expect)


def test_dice_is_a_norm_and_one_pass():
    assert len(check_dice(1).report().kernels) == 3


@pytest.mark.parametrize("options", [{"axis": 0}, {"power": 4}], ids=str)
def test_what_only_looks_like_dice_is_left(options):
    check_dice(0, **options)
