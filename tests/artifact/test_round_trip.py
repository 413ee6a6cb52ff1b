import collections
import copy
import dataclasses
import enum
import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

import fusion_backend as fb
from fusion_backend import artifact
from fusion_backend.plugin import FusedOp, Graph, SubgraphProperty, SubgraphSelector, apply
from fusion_backend.report import Trial
from fusion_backend.subgraph import registry
from tests.artifact.ranker import columns
from tests.helpers import Lambda, needs_onednn

FC = "sg_onednn_fully_connected"


@pytest.fixture
def reload(tmp_path):
    def save_and_load(fast, **options):
        fast.save(tmp_path / "model.fused")
        return fb.load(tmp_path / "model.fused", **options)

    return save_and_load


def in_precision(captured, precision):
    fused = captured.get_backend_symbol()
    if precision == "float32":
        return fused.bind()
    if precision == "int8":
        batches, all_of_it = [(columns(9),)], {"quantize_mode": "full", "quantize_embeddings": True}
        quantized = fb.quantization.quantize_symbol(fused, batches, **all_of_it)
        return quantized.bind(backend="ONEDNN_QUANTIZE")
    return fb.amp.convert_symbol(fused, precision, cast_params_offline=True).bind()


PRECISIONS = ["float32", "bfloat16", "float16", "int8"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_loaded_model_is_the_one_that_was_saved(captured, precision, reload):
    fast = in_precision(captured, precision)
    loaded = reload(fast)
    for batch in (0, 1, 9):
        ours, theirs = loaded(columns(batch)), fast(columns(batch))
        assert torch.equal(ours.score, theirs.score)
        assert torch.equal(ours.hidden, theirs.hidden)
    assert (loaded.inputs, loaded.outputs) == (fast.inputs, fast.outputs)
    assert str(loaded.symbol) == str(fast.symbol)
    assert loaded.report() == fast.report()
    assert artifact.summary(loaded.symbol).precision == precision
    rolled_back = reload(fast, backend="NONE")(columns(9)).score
    torch.testing.assert_close(rolled_back, theirs.score, atol=2e-2, rtol=0)


def test_saving_again_gives_the_same_bytes(saved, tmp_path):
    fb.load(saved).save(tmp_path / "again.fused")
    assert (tmp_path / "again.fused").read_bytes() == saved.read_bytes()


def test_safetensors_reads_the_weights_under_their_own_names(captured, ranker, saved, tmp_path):
    tensors = safetensors.numpy.load_file(saved)
    for name, weight in ranker.named_parameters():
        assert np.array_equal(tensors[name], weight.detach())
    in_precision(captured, "bfloat16").save(tmp_path / "low.fused")
    words = safetensors.numpy.load_file(tmp_path / "low.fused")["head.weight"]
    assert torch.equal(torch.tensor(words).view(torch.bfloat16), ranker.head.weight.bfloat16())


# With the scores of the release that saved it.
@pytest.mark.parametrize(
    ("name", "precision", "scores"),
    [
        ("version-1", "float32", [0.32587, 0.416052, 0.336976]),
        ("version-1-bfloat16", "bfloat16", [0.326172, 0.416016, 0.337891]),
        ("version-1-int8", "int8", [0.324774, 0.415024, 0.337521]),
    ],
)
def test_file_of_format_version_1_still_loads(name, precision, scores):
    loaded = fb.load(Path(__file__).with_name(f"{name}.fused"))
    assert loaded.symbol.op_counts()[FC] == 2
    assert artifact.summary(loaded.symbol).precision == precision
    assert loaded(columns(3)).score.flatten().tolist() == pytest.approx(scores, abs=1e-5)


def test_a_file_has_the_lowest_version_that_can_express_it(saved, tmp_path):
    fb.optimize(lambda x: x.sort(1), torch.randn(3, 4)).save(tmp_path / "sort.fused")
    for path, version in ((saved, "1"), (tmp_path / "sort.fused", "2")):
        with safetensors.safe_open(path, "numpy") as file:
            assert file.metadata()["version"] == version


ELSEWHERE = """
import sys, numpy as np, fusion_backend as fb
inputs = dict(np.load("inputs.npz"))
np.savez("scores.npz", **{name: fb.load(name)(inputs).score for name in sys.argv[1:]})
assert not {"torch", "rich"} & sys.modules.keys()
"""


@needs_onednn
def test_new_process_answers_without_torch_under_another_isa_cap(captured, tmp_path):
    models = {precision: in_precision(captured, precision) for precision in PRECISIONS}
    for name, fast in models.items():
        fast.save(tmp_path / name)
    np.savez(tmp_path / "inputs.npz", **columns(9))
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "SSE41"}
    command = [sys.executable, "-c", ELSEWHERE, *models]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    for name, score in np.load(tmp_path / "scores.npz").items():
        tolerance = 1e-5 if name == "float32" else 1e-2  # a sum may round to the other side
        np.testing.assert_allclose(score, models[name](columns(9)).score, atol=tolerance)


@pytest.mark.parametrize("by_variable", [False, True])
@pytest.mark.parametrize(
    ("option", "variable", "value", "lookups"),
    [
        ("backend", "FUSION_SUBGRAPH_BACKEND", "none", 0),
        ("disable_patterns", "FUSION_DISABLE_PATTERNS", "fully_connected", 1),
    ],
)
def test_rolling_back(ranker, saved, monkeypatch, by_variable, option, variable, value, lookups):
    if by_variable:
        monkeypatch.setenv(variable, value)
    loaded = fb.load(saved, **({} if by_variable else {option: value}))
    counts = loaded.symbol.op_counts()
    assert (counts[FC], counts["linear"], counts["batch_norm"]) == (0, 2, 1)
    assert counts["sg_slice_split_embedding_concat"] == lookups
    assert bool(loaded.report().torch_ops) == (option == "backend")
    assert artifact.summary(loaded.symbol).backend == ("NONE" if option == "backend" else "ONEDNN")
    torch.testing.assert_close(loaded(columns(4)).score, ranker(columns(4)).score)


def test_backend_runs_only_if_the_file_has_not_had_it(captured, reload, monkeypatch):
    partly = captured.bind(disable_patterns=["fully_connected"])
    assert reload(partly, backend="ONEDNN").symbol.op_counts()[FC] == 0
    unfused = captured.bind(backend="NONE")
    assert reload(unfused).report().torch_ops
    monkeypatch.setenv("FUSION_SUBGRAPH_BACKEND", "NONE")
    assert reload(unfused, backend="ONEDNN").symbol.op_counts()[FC] == 2


def test_wrong_options_are_not_blamed_on_the_file(saved):
    with pytest.raises(fb.UnknownBackendError):
        fb.load(saved, backend="ONEDN")
    with pytest.raises(TypeError, match="unknown option 'thread'"):
        fb.load(saved, thread=1)


def test_decisions_are_kept(captured, reload):
    symbol = captured.get_backend_symbol(safe_accumulation=True)
    trials = (Trial(("linear_0",), 0.5, 0.9, float("inf"), True),)
    declined = (fb.report.Declined("relu_0", "conv", "a <b>reason</b> \udc80"),)
    fast = dataclasses.replace(symbol, _trade_off=trials, _declined=declined).bind()
    report = reload(fast).report()
    assert (report.safe_accumulation, report.trade_off) == (True, list(trials))
    assert report.declined == list(declined)
    assert not reload(fast, safe_accumulation=False).report().safe_accumulation


def test_calls_are_checked_as_before(saved):
    loaded, call = fb.load(saved), columns(2)
    assert isinstance(loaded({k: x.numpy() for k, x in call.items()}).score, np.ndarray)
    assert torch.equal(loaded(temperature=2.0, columns=call).score, loaded(call).score)
    with pytest.raises(fb.InputError, match="frozen"):
        loaded(call, 3.0)
    with pytest.raises(fb.IdOutOfRangeError, match="table 'items'"):
        loaded(call | {"ids": torch.tensor([[0, 0], [6, 5]])})
    module = loaded.as_module()
    assert module.width == 16
    assert str(inspect.signature(module.forward)) == "(columns, temperature=2.0)"


Pair = collections.namedtuple("Pair", "left right")


class Mode(enum.Enum):
    FAST, SLOW = 1, 2


def structured(x, mode, dtype=torch.float32, hook=print):
    cache = SimpleNamespace(keys=x + 2, dtype=dtype)
    return BaseModelOutput(x + 1, attentions=(x,)), Pair(-x, [x.shape[0], "text"]), {0: cache}


def test_a_default_that_holds_objects_may_be_spelled_out(reload):
    x = torch.randn(3)
    loaded = reload(fb.optimize(lambda x, modes=(Mode.FAST,): x * modes[0].value, x))
    assert torch.equal(loaded(x, (Mode.FAST,)), x)
    with pytest.raises(fb.InputError, match="modes"):
        loaded(x, (Mode.SLOW,))


def test_classes_become_records(reload):
    x = torch.randn(3, 2)
    loaded = reload(fb.optimize(structured, (x, Mode.FAST, torch.float32)))
    for model in (loaded, pickle.loads(pickle.dumps(loaded)), copy.deepcopy(loaded)):
        output, pair, caches = pickle.loads(pickle.dumps(model(x, Mode.FAST)))
        assert output.last_hidden_state is output["last_hidden_state"] is output[0]
        assert torch.equal(output[0], x + 1)
        assert (list(output), output.hidden_states) == (["last_hidden_state", "attentions"], None)
        assert output[1:] == output.to_tuple()[1:] == (output.attentions,)
        left, right = pair
        assert left is pair.left is pair["left"] is pair[0]
        assert right == [3, "text"]
        assert torch.equal(caches[0].keys, x + 2)
    loaded(x, Mode.FAST, torch.float32)
    for call in [(x, Mode.SLOW), (x, Mode.FAST, torch.int8), (x, Mode.FAST, torch.float32, len)]:
        with pytest.raises(fb.InputError, match="frozen"):
            loaded(*call)


def test_argument_that_no_file_can_hold_is_refused_by_name(tmp_path):
    fast = fb.optimize(lambda x, act: act(x), (torch.randn(2), torch.relu))
    with pytest.raises(fb.ArtifactError, match="argument 'act'"):
        fast.save(tmp_path / "model.fused")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_state_and_torch_ops_are_kept(reload):
    def step(x, total, phases):
        total += 1
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return chosen.cummax(-1).values + total, x[x > 0].exp(), (x * phases).imag

    model = Lambda(step, torch.zeros(1), torch.tensor([1 + 2j]))
    fast = fb.optimize(model, x := torch.randn(5))
    fast(x), model(x)
    loaded = reload(fast)
    assert {"aten.cummax.default", "higher_order.cond"} <= {x.op for x in loaded.report().torch_ops}
    for x in torch.randn(2, 7):
        torch.testing.assert_close(loaded(x), model(x))


class Softmaxes(SubgraphSelector):
    def select(self, node):
        return node.op == "softmax"


class Marked(SubgraphProperty):
    """It changes the answer, which shows what ran."""

    name = "marked"

    def __init__(self, with_kernel):
        self.with_kernel = with_kernel

    def create_selector(self):
        return Softmaxes()

    def create_node(self, subgraph):
        if self.with_kernel:
            return FusedOp("sg_marked", {"by": nn.ReLU}, kernel=np.negative)
        return FusedOp("sg_marked", body=Graph(subgraph.inputs, [apply("neg", *subgraph.inputs)]))


@pytest.mark.parametrize("with_kernel", [False, True])
def test_plugins_node_runs_its_subgraph_where_the_plugin_is_absent(
    captured, ranker, reload, with_kernel, caplog
):
    fb.register_backend("MARKED", [Marked(with_kernel)])
    fast = captured.bind(backend="MARKED")
    assert reload(fast)(columns(3)).hidden.min() < 0

    del registry._backends["MARKED"]
    loaded = reload(fast)
    assert loaded.symbol.op_counts()["sg_marked"] == 1
    torch.testing.assert_close(loaded(columns(3)).hidden, ranker(columns(3)).hidden)
    assert "not installed" in loaded.report().declined[-1].reason
    assert "'marked'" in caplog.text


@dataclasses.dataclass(frozen=True)
class Feature:
    name: str


class Task(enum.StrEnum):
    CLICK, BUY = "click", "buy"


def test_no_attribute_keeps_a_file_from_being_saved_or_loaded(reload):
    model, loop = Lambda(torch.neg), {}
    loop["again"] = loop
    model.config = SimpleNamespace(width=3, sparse={Feature("age")}, loop=loop)
    model.widths = {Feature("age"): 4, Task.BUY: 2}
    module = reload(fb.optimize(model, torch.ones(2))).as_module()
    assert (module.config.width, module.widths[Task.BUY]) == (3, 2)


def test_members_of_an_enum_still_find_their_entries(reload):
    x = torch.randn(3)
    loaded = reload(fb.optimize(lambda row: {Task.BUY: -row[Task.CLICK]}, {Task.CLICK: x}))
    assert torch.equal(loaded({Task.CLICK: x})[Task.BUY], -x)


def test_a_key_that_holds_a_member_finds_its_entry(reload):
    x, key = torch.randn(3), (Task.BUY, 1)
    loaded = reload(fb.optimize(lambda row: {key: -row[key]}, {key: x}))
    assert torch.equal(loaded({key: x})[key], -x)


def test_a_key_of_the_result_is_not_lost_in_silence(reload, caplog):
    side = enum.Enum("Side", "LEFT RIGHT")
    reload(fb.optimize(lambda x: {side.LEFT: -x, Task.BUY: x + 1}, torch.ones(2)))
    (warning,) = (text for text in caplog.messages if "cannot hold the key" in text)
    assert "Side.LEFT" in warning


def test_constant_of_the_result_is_not_lost_in_silence(reload, caplog):
    labels, facts = np.arange(2), collections.OrderedDict(_id=7)
    loaded = reload(fb.optimize(lambda x: (-x, facts, x.dtype, labels), torch.ones(2)))
    assert loaded(torch.ones(2))[1] == facts
    (warning,) = (text for text in caplog.messages if "the result holds" in text)
    assert "numpy.ndarray" in warning


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: {Feature("a"): x + 1, Feature("b"): -x}, "keys of its result"),
        (lambda x: x.to(torch.complex32).real, "'cast_0' is complex32"),
    ],
)
def test_what_would_not_load_is_not_saved(tmp_path, model, cause):
    with pytest.raises(fb.ArtifactError, match=f"cannot save .*{cause}"):
        fb.optimize(model, torch.ones(2)).save(tmp_path / "model.fused")


def test_capped_attention_is_saved_in_version_2(tmp_path):
    def model(x):
        return ((x @ x.mT).tanh() * 5).softmax(-1) @ x

    x, path = torch.randn(2, 3, 4), tmp_path / "capped.fused"
    fb.optimize(model, x).save(path)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "2"
    torch.testing.assert_close(fb.load(path)(x), model(x))
