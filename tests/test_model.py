"""FusedModel: what it tells of itself, copies of it, and calls from many threads."""

import copy
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.eager import assert_like_eager, assert_same, rows
from tests.helpers import Lambda, needs_onednn, randomise


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
        self.labels, self.lock = ["skip", "click"], threading.Lock()

    def forward(self, features):
        return {"scores": self.head(self.hidden(features).relu()).softmax(1)}


MODEL = randomise(Ranker())


@pytest.fixture(scope="module")
def symbol():
    return fb.capture(MODEL, torch.randn(1, 4))


def test_inputs_and_outputs(symbol):
    fast = symbol.bind()
    specs = [(x.name, x.dtype, str(x.shape)) for x in (*fast.inputs, *fast.outputs)]
    assert specs == [("features", "float32", "(d0, 4)"), ("scores", "float32", "(d0, 2)")]
    assert "features: float32[d0, 4]" in repr(fast)


def test_warmup_makes_the_plan_that_the_report_shows(symbol):
    fast = symbol.bind()
    assert fast.warmup(features=torch.randn(5, 4)) is None
    report = json.loads(json.dumps(fast.report().to_dict()))
    assert {step["node"] for step in report["kernels"]} == {x.name for x in fast.symbol.nodes}
    with pytest.raises(fb.InputError, match="'features'"):
        fast.warmup(torch.randn(5, 3))


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
def test_profile_times_each_step_under_its_module(symbol, backend):
    profile = symbol.bind(backend=backend).profile(features=torch.randn(5, 4))
    assert {"hidden", "head"} <= {step.module_path for step in profile.steps}
    assert all(step.kernel and step.seconds > 0 for step in profile.steps)
    assert all(step.node in str(profile) for step in profile.steps)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
def test_copy_is_the_same_model(symbol, duplicate, backend):
    fast = symbol.bind(backend=backend)
    fast(torch.randn(2, 4))
    twin = duplicate(fast)
    assert (str(twin.symbol), twin.as_module().labels) == (str(fast.symbol), MODEL.labels)
    assert twin.report().torch_ops == fast.report().torch_ops
    assert_like_eager(twin, MODEL, torch.randn(3, 4))


def test_native_model_is_unpickled_and_run_without_torch(symbol):
    fast, x = symbol.bind(), torch.randn(2, 4)
    if fast.report().torch_ops:
        pytest.skip("oneDNN is missing, so layers run in torch")
    script = """if True:
        import pickle, sys
        fast, x = pickle.load(sys.stdin.buffer)
        pickle.dump(fast(x)["scores"], sys.stdout.buffer)
        assert "torch" not in sys.modules
    """
    sent = pickle.dumps((fast, x.numpy()))
    received = subprocess.check_output([sys.executable, "-c", script], input=sent)
    assert_same(torch.tensor(pickle.loads(received)), MODEL(x)["scores"])


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
def test_threads_from_the_first_call_on(symbol, backend):
    fast, inputs = symbol.bind(backend=backend), rows(*range(1, 9)) * 10
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), [MODEL(x) for x in inputs])


def test_stand_in_inside_another_module(symbol):
    outer = nn.Sequential(nn.Tanh(), symbol.bind().as_module()).eval()
    assert not outer.state_dict()
    assert_like_eager(outer, nn.Sequential(nn.Tanh(), MODEL), torch.randn(3, 4))
    with pytest.raises(fb.CaptureError, match="1 is fused already"):
        fb.capture(outer, torch.randn(3, 4))


def test_a_model_that_calls_a_fused_one_is_told_so(symbol):
    fast = symbol.bind()
    for model in (fast, lambda x: fast(x + 1)):
        with pytest.raises(fb.CaptureError, match="fused already"):
            fb.capture(model, torch.randn(3, 4))


class Total(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("total", torch.ones(3).to(dtype))

    def forward(self, x):
        return self.total.copy_((self.total.float() + x).to(self.total.dtype)).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_state_in_a_dtype_that_numpy_lacks(dtype, monkeypatch):
    x = torch.tensor([1.0, 2, -3])
    symbol = fb.capture(Total(dtype).eval(), x)
    for backend, verify in [("ONEDNN", "0"), ("ONEDNN", "1"), ("NONE", "0")]:
        monkeypatch.setenv("FUSION_VERIFY", verify)
        model, fast = Total(dtype), symbol.bind(backend=backend)
        for given in (x, x, x.numpy(), x.numpy()):
            assert fast(given).tolist() == model(x).tolist()


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
@pytest.mark.parametrize("step", [torch.ones(3), np.ones(3, np.float32)])
def test_an_array_of_bfloat16_that_the_model_changes(backend, step):
    def model(x, step):
        return x.copy_((x.float() + step).bfloat16()).float() * 2

    fast = fb.optimize(model, (torch.ones(3).bfloat16(), torch.ones(3)), backend=backend)
    x = np.array([1, 2, -3], ml_dtypes.bfloat16)
    assert fast(x, step).tolist() == [4, 6, -4]
    assert x.tolist() == [2, 3, -2]


@needs_onednn
def test_the_report_gives_each_librarys_share_of_the_time():
    model = Lambda(lambda x, conv: torch.special.i0(conv(x)).softmax(1), nn.Conv2d(3, 4, 5))
    fast = fb.optimize(model, x := torch.randn(2, 3, 9, 9))
    assert not fast.report().time_shares
    fast(x)
    shares = fast.report().time_shares
    assert shares.keys() == {"oneDNN", "torch", "ours"}
    assert min(shares.values()) > 0
    assert sum(shares.values()) == pytest.approx(1)
    assert "Time: " in str(fast.report())
