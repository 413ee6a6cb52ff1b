"""The tensors that a call takes: their kinds, layouts, dtypes and shapes."""

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.eager import assert_same
from tests.helpers import Lambda, randomise

MODEL = randomise(
    Lambda(lambda x, ids, fc, table: fc(x) + table(ids), nn.Linear(4, 3), nn.Embedding(9, 3))
)
X, IDS = torch.randn(4, 4), torch.tensor([0, 8, 3, 3])


@pytest.fixture(scope="module", params=["ONEDNN", "NONE"])
def fast(request):
    return fb.optimize(MODEL, (X.numpy(), IDS.numpy()), backend=request.param)


class Tagged(torch.Tensor):
    pass


TORCH_LAYOUTS = {
    "transposed": lambda x: x.t(),
    "strided": lambda x: x.repeat(2, 3)[::2, 1:9:2],
    "expanded": lambda x: x[:1].expand(4, 4),
    "one row with an odd stride": lambda x: x.as_strided((1, 4), (7, 2), 1),
    "lazily negated": lambda x: torch.complex(x, x).conj().imag,
    "parameter": nn.Parameter,
    "needs gradients": lambda x: x.clone().requires_grad_() * 2,
    "subclass": lambda x: x.as_subclass(Tagged),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", TORCH_LAYOUTS)
def test_torch_in_gives_torch_out(fast, layout):
    x = TORCH_LAYOUTS[layout](X)
    for _ in range(2):  # the second call finds a plan
        result = fast(x, IDS[: len(x)])
        assert not result.requires_grad
        assert_same(result, MODEL(x, IDS[: len(x)]).as_subclass(torch.Tensor))


NUMPY_LAYOUTS = {
    "plain": lambda x: x,
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], (4, 4)),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), "f4", offset=1).reshape(4, 4),
    "field": lambda x: np.rec.fromarrays([x, x.astype("i1")])["f0"],
}


@pytest.mark.parametrize("layout", NUMPY_LAYOUTS)
def test_numpy_in_gives_numpy_out(fast, layout):
    x = NUMPY_LAYOUTS[layout](X.numpy())
    for _ in range(2):
        result = fast(x, IDS.numpy())
        assert type(result) is np.ndarray
        assert result.flags.writeable
        assert_same(torch.tensor(result), MODEL(torch.tensor(x.tolist()), IDS))


def test_mixed_kinds_give_torch_and_int32_serves_for_int64(fast):
    for ids in (IDS.int(), IDS.int().numpy()):
        assert_same(fast(X, ids), MODEL(X, IDS))


def test_numpy_scalar_serves_for_a_tensor_of_rank_zero():
    fast = fb.optimize(torch.mul, (X, torch.tensor(2.0)))
    np.testing.assert_array_equal(fast(X.numpy(), np.float32(3)), X * 3)


@pytest.mark.parametrize(
    ("x", "ids", "message"),
    [
        (X.double(), IDS, r"'inputs\.0' has dtype float64; expected float32"),
        (X.numpy().astype("U3"), IDS, r"'inputs\.0' has dtype str\d+; expected float32"),
        (X, IDS.float(), r"'inputs\.1' has dtype float32; expected int64"),
        (X[0], IDS, r"'inputs\.0' has rank 1, with shape \[4\]; expected rank 2"),
        (X[:, :3], IDS, r"'inputs\.0', dimension 1 has size 3; expected 4"),
        (X, IDS[:3], r"'inputs\.1', dimension 0 has size 3; expected 4, to match .*'inputs\.0'"),
        (X.to("meta"), IDS, r"'inputs\.0' is on meta"),
        (X.to_sparse(), IDS, r"'inputs\.0' is sparse"),
        (np.ma.masked_less(X.numpy(), 0), IDS, r"'inputs\.0' is a masked array"),
    ],
)
def test_wrong_tensor_is_named_with_what_was_expected(fast, x, ids, message):
    fast(X, IDS)
    with pytest.raises(fb.InputError, match=message):
        fast(x, ids)


@pytest.mark.parametrize("bad", [-2, 9])
def test_id_outside_its_table(fast, bad):
    with pytest.raises(IndexError, match="part_1") as caught:
        fast(X, torch.tensor([0, 1, bad, 2]))
    assert isinstance(caught.value, fb.InputError)
    assert_same(fast(X, IDS), MODEL(X, IDS))
