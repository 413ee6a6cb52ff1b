"""TorchRec's models, called with a KeyedJaggedTensor. They run where TorchRec is installed."""

import pytest
import torch

import fusion_backend as fb
from fusion_backend.calling.values import as_call, made_up
from fusion_backend.serving.model import adapt
from tests.helpers import Lambda, randomise
from tests.serving.in_process import Routes
from tests.serving.tools import first_output, request

torchrec = pytest.importorskip("torchrec")
pytestmark = pytest.mark.slow

ROWS = {"a": 1000, "b": 7, "c": 50}


def tables(**settings):
    configs = [
        torchrec.EmbeddingBagConfig(rows, 8, f"table_{key}", feature_names=[key])
        for key, rows in ROWS.items()
    ]
    return torchrec.EmbeddingBagCollection(configs, **settings)


def features(batch, longest=3, weighted=False, dtype=torch.int32):
    lengths = torch.randint(longest + 1, (len(ROWS), batch), dtype=dtype)
    counts = zip(ROWS.values(), lengths.sum(1).tolist(), strict=True)
    values = torch.cat([torch.randint(rows, (count,)) for rows, count in counts])
    weights = torch.rand(len(values)) if weighted else None
    return torchrec.KeyedJaggedTensor(list(ROWS), values, weights, lengths.flatten())


def call(batch, longest=3):
    return torch.randn(batch, 5), features(batch, longest)


def dlrm(cross=False):
    from torchrec.models.dlrm import DLRM, DLRM_DCN

    arguments = tables(), 5, [16, 8], [16, 1]
    return randomise(DLRM_DCN(*arguments, 2, 4) if cross else DLRM(*arguments))


@pytest.fixture(scope="module")
def optimized():
    model = dlrm()
    return model, fb.optimize(model, call(4))


@pytest.mark.parametrize(("cross", "example"), [(False, 1), (True, 4)])
def test_dlrm_at_any_batch_and_lengths(cross, example):
    model, (dense, sparse) = dlrm(cross), call(example, 9)
    sparse.to_dict()  # which fills its caches
    fast = fb.optimize(model, (dense, sparse))
    assert not fast.report().torch_ops
    assert fast.symbol.op_counts()["nonzero"] == 0
    for inputs in (call(1), call(300, 20), call(2, 0), (dense, sparse)):
        torch.testing.assert_close(fast(*inputs), model(*inputs))


def test_weights_and_a_feature_by_its_key():
    model = Lambda(
        lambda x, bags: (bags(x).values(), x["b"].values() + 1, x["c"].lengths()),
        randomise(tables(is_weighted=True)),
    )
    fast, x = fb.optimize(model, (features(4, weighted=True),)), features(9, weighted=True)
    assert not fast.report().torch_ops
    torch.testing.assert_close(fast(x), model(x))


def test_saved_model_takes_offsets_or_plain_arrays(optimized, tmp_path):
    model, fast = optimized
    fast.save(tmp_path / "dlrm.fused")
    loaded, (dense, x) = fb.load(tmp_path / "dlrm.fused"), call(6)
    by_offsets = torchrec.KeyedJaggedTensor(x.keys(), x.values(), offsets=x.offsets())
    for given in (by_offsets, {"values": x.values().numpy(), "lengths": x.lengths().numpy()}):
        torch.testing.assert_close(torch.as_tensor(loaded(dense, given)), model(dense, x))
    interface = loaded.symbol._interface
    args, _ = as_call(interface.arguments, made_up(interface.limits))
    assert loaded(*args).shape == (1, 1)


@pytest.mark.parametrize(
    ("keys", "values", "lengths", "message"),
    [
        ("abc", [999, 7, 3], [1, 1, 1], r"row 1: id 7 is outside table '.*table_b' \(7 rows\)"),
        ("abc", [1, 2, 3], [1, 1, 0], "lengths must not be negative, and must add up"),
        ("abc", [1, 2, 3], [2, -1, 2], "lengths must not be negative"),
        ("abc", [1, 2, 3], [1, 1, 1, 0], "4 lengths for 3 keys"),
        ("bac", [1, 2, 3], [1, 1, 1], r"has the keys \['b', 'a', 'c'\]"),
    ],
)
def test_bad_features(optimized, keys, values, lengths, message):
    lengths = torch.tensor(lengths, dtype=torch.int32)
    x = torchrec.KeyedJaggedTensor(list(keys), torch.tensor(values), lengths=lengths)
    with pytest.raises(fb.InputError, match=message):
        optimized[1](torch.randn(1, 5), x)


def test_lengths_for_more_keys_than_there_are(optimized):
    x = {
        "values": torch.zeros(4, dtype=torch.int64),
        "lengths": torch.ones(4, 1, dtype=torch.int32),
    }
    with pytest.raises(fb.InputError, match="dimension 0 has size 4; expected 3"):
        optimized[1](torch.randn(1, 5), x)


def test_served(optimized):
    (model, fast), (dense, x) = optimized, call(5)
    tensors = dense, x.lengths().view(3, 5), x.values()
    body = request(**{spec.name: t.numpy() for spec, t in zip(fast.inputs, tensors, strict=True)})
    answer = torch.tensor(first_output(Routes(adapt(fast))(body).json), dtype=torch.float32)
    torch.testing.assert_close(answer, model(dense, x))


def test_tables_in_int8():
    model, inputs = dlrm(), call(64)
    fast = fb.optimize(model, inputs, precision="int8", calib_data=[inputs])
    assert not fast.report().torch_ops
    assert 0 < (fast(*inputs) - model(*inputs)).abs().max() < 0.1
