"""`update_weights` and `update_rows`: what follows, what is refused, and who else sees it."""

import copy
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend as fb
from fusion_backend import api, artifact
from fusion_backend.updating.gate import Gate
from tests.artifact.files import forge
from tests.artifact.ranker import Ranker, columns
from tests.differential.recorder import in_place_of_export
from tests.graph.test_weights import IDS, Derives
from tests.helpers import LIBRARY, Lambda, needs_onednn, randomise

SAMPLES = Path(__file__).parents[1] / "artifact"


def capture(model, *example):
    with in_place_of_export():
        return fb.capture(model, example, dynamic_shapes={})


def derives(seed=1):
    return randomise(Derives(), seed)


def assert_answers(fast, model, *inputs, near=1e-5):
    with torch.no_grad():
        torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=near, atol=near)


def set_rows(fast, model, name, ids):
    table = model.state_dict()[name]
    table[ids] = torch.randn(len(ids), *table.shape[1:], dtype=table.dtype)
    fast.update_rows(name, ids, table[ids])


def reloaded(fast, tmp_path):
    fast.save(tmp_path / "model.fused")
    return fb.load(tmp_path / "model.fused")


def test_a_whole_state_dict_with_unused_and_tied_weights(tmp_path):
    def make(seed):
        table, head = nn.Embedding(9, 4), nn.Linear(4, 9)
        head.weight = table.weight
        parts = table, head, nn.BatchNorm1d(9), nn.Linear(2, 2)
        return randomise(Lambda(lambda x, a, b, c, _: c(b(a(x))), *parts), seed)

    ids, new = IDS[:, 0], make(2)
    fast = reloaded(fb.optimize(make(1), ids), tmp_path)
    fast.update_weights(new.state_dict())
    assert_answers(fast, new, ids)
    set_rows(fast, new, "part_1.weight", [2, 5])
    assert_answers(fast, new, ids)
    with pytest.raises(fb.InputError, match=r"'part_1.weight' is tied to 'part_0.weight'"):
        fast.update_weights({f"part_{n}.weight": torch.randn(9, 4) for n in (0, 1)})


def test_the_model_keeps_its_own_copy():
    fast, new = capture(derives(), IDS).bind(), derives(2)
    given = {name: x.numpy().copy() for name, x in new.state_dict().items()}
    fast.update_weights(given)
    for array in given.values():
        array[...] = 0
    assert_answers(fast, new, IDS)


NO_TORCH = """
import sys, numpy as np, fusion_backend as fb
fast = fb.load("model.fused")
fast.update_weights("new.safetensors")
fast.update_rows("tables.1.weight", [3], np.ones((1, 32), "float32"))
fast.save("model.fused")
assert "torch" not in sys.modules
"""


@needs_onednn
def test_a_loaded_model_takes_a_checkpoint_with_no_torch_and_saves_it(tmp_path):
    new = derives(2)
    capture(derives(), IDS).bind().save(tmp_path / "model.fused")
    safetensors.torch.save_file(new.state_dict(), tmp_path / "new.safetensors")
    subprocess.run([sys.executable, "-c", NO_TORCH], cwd=tmp_path, check=True)
    new.tables[1].weight.data[3] = 1
    assert_answers(fb.load(tmp_path / "model.fused"), new, IDS)


def test_a_checkpoint_in_bfloat16(tmp_path):
    old, new = (randomise(nn.Embedding(9, 4), seed).bfloat16() for seed in (1, 2))
    safetensors.torch.save_file(new.state_dict(), path := tmp_path / "new.safetensors")
    (fast := capture(old, IDS).bind()).update_weights(path)
    set_rows(fast, new, "weight", [0, 8])
    assert_answers(fast, new, IDS, near=0)


def tables(function, **options):
    table = nn.Embedding(9, 32, **options)
    return randomise(Lambda(function, table, nn.Linear(32, 16))), "part_0.weight"


IN_PLACE = {
    "folded": lambda: tables(lambda x, table, layer: layer(table(x))),
    "bag": lambda: tables(lambda x, table, _: F.embedding_bag(x, table.weight)),
    "scored": lambda: tables(lambda x, table, _: x.repeat(1, 16).float() @ table.weight.T),
    "indexed": lambda: tables(lambda x, table, _: table.weight[x]),
    "clipped": lambda: tables(lambda x, table, _: table(x), max_norm=1.5),
    "normalized": lambda: tables(lambda x, table, _: F.embedding(x, F.normalize(table.weight))),
    "projected": lambda: tables(lambda x, table, layer: F.embedding(x, layer(table.weight))),
}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("kind", IN_PLACE)
def test_rows_are_written_in_place(kind, is_loaded, tmp_path):
    model, name = IN_PLACE[kind]()
    fast = (fb.capture(model, IDS) if kind == "clipped" else capture(model, IDS)).bind()
    fast = reloaded(fast, tmp_path) if is_loaded else fast
    if is_loaded and kind == "projected":  # the file has neither of its two matrices
        with pytest.raises(fb.InputError, match=r"keeps only what it made of 'part_1.weight'"):
            fast.update_rows(name, [0], torch.ones(1, 32))
        return
    fast(IDS)
    program = fast._program
    set_rows(fast, model, name, [7, 0, 3])
    assert fast._program is program
    assert_answers(fast, model, IDS)
    assert_answers(reloaded(fast, tmp_path), model, IDS)


@pytest.mark.parametrize(
    "mix",
    [lambda w: w - w.mean(0), lambda w: w.flip(0), lambda w: w * torch.arange(9.0)[:, None]],
    ids=["centred", "flipped", "scaled by position"],
)
def test_rows_of_a_table_that_capture_mixed_need_the_whole_table(mix):
    model, name = tables(lambda x, table, _: F.embedding(x, mix(table.weight)))
    with pytest.raises(fb.InputError, match=f"keeps only what it made of '{name}'"):
        capture(model, IDS).bind().update_rows(name, range(9), torch.ones(9, 32))
    model, name = tables(lambda x, table, _: table(x) + F.embedding(x, mix(table.weight)))
    set_rows(fast := capture(model, IDS).bind(), model, name, [4, 1])
    assert_answers(fast, model, IDS)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("backend", [None, "NONE"])
def test_rows_in_a_low_precision(precision, backend):
    def low(model):
        symbol = capture(model, IDS).get_backend_symbol()
        if precision == "int8":
            settings = {"calib_mode": "none", "quantize_embeddings": True}
            return fb.quantization.quantize_symbol(symbol, **settings).bind(backend=backend)
        symbol = fb.amp.convert_symbol(symbol, precision, target_dtype_ops=["embedding"])
        return symbol.get_backend_symbol("ONEDNN_AMP").bind(backend=backend)

    fast = low(model := derives())
    fast(IDS)
    program = fast._program
    set_rows(fast, model, "tables.0.weight", [1, 2, 3])
    assert backend or fast._program is program
    assert_answers(fast, low(model), IDS, near=1e-6)


@pytest.mark.parametrize("k", [10, 5000], ids=["top 10", "all scores"])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_new_items_are_retrieved(k, is_normalized):
    def retrieve(query, items):
        return (query @ (F.normalize(items) if is_normalized else items).T).topk(k)

    model, queries = Lambda(retrieve, torch.randn(5000, 40)), torch.randn(3, 40)
    fast = capture(model, queries).bind()
    fast(queries)
    program, ids = fast._program, [4999, 0, 77]
    model.part_0[ids] = 2 * queries
    fast.update_rows("part_0", ids, 2 * queries)
    assert fast._program is program or LIBRARY is None
    assert fast(queries)[1][:, 0].tolist() == ids
    torch.testing.assert_close(fast(queries)[0], model(queries)[0], rtol=1e-5, atol=1e-4)


def test_a_number_that_a_rewrite_took_in_follows_its_row():
    model = Lambda(
        lambda x, w, scale: (x @ w.T * scale).topk(3)[0], torch.randn(5000, 8), torch.ones(1)
    )
    fast = capture(model, x := torch.randn(2, 8)).bind()
    fast.update_rows("part_1", [0], model.part_1.fill_(-2))
    assert_answers(fast, model, x)


def test_the_last_row_for_an_id_counts():
    fast = capture(nn.Embedding(9, 1).eval(), torch.tensor([4, 2])).bind()
    fast.update_rows("weight", np.array([4, 2, 4], "uint8"), torch.tensor([[1.0], [2], [3]]))
    fast.update_rows("weight", [], torch.empty(0, 1))
    assert fast(torch.tensor([4, 2])).tolist() == [[3], [2]]


def test_tables_that_share_a_tensor_in_the_file_part(tmp_path):
    parts = [nn.Embedding.from_pretrained(torch.ones(9, 8)) for _ in range(2)]
    model = Lambda(lambda x, a, b: torch.cat([a(x), b(x)], -1), *parts)
    settings = {"calib_mode": "none", "quantize_embeddings": True}
    symbol = fb.quantization.quantize_symbol(capture(model, IDS), **settings)
    set_rows(fast := reloaded(symbol.bind(), tmp_path), model, "part_0.weight", [1, 2])
    assert_answers(fast, model, IDS, near=0.02)


@pytest.mark.parametrize(
    "share",
    [
        lambda fast: fast.symbol.bind,
        lambda fast: fast.symbol.get_backend_symbol("NONE").bind,
        lambda fast: [fast.symbol.bind()].pop,
        lambda fast: [copy.deepcopy(fast)].pop,
    ],
    ids=["symbol", "derived symbol", "model", "copy"],
)
def test_those_that_share_its_weights_do_not_change(share):
    fast = capture(model := derives(), IDS).bind()
    other = share(fast)
    set_rows(fast, model, "tables.0.weight", [0, 1, 2])
    program = fast._program
    set_rows(fast, model, "tables.0.weight", [3, 4])
    assert fast._program is program  # the table is its own now
    set_rows(fast, model, "tables.1.weight", [5])
    assert_answers(fast, model, IDS)
    assert_answers(fast.symbol.bind(), model, IDS)
    assert_answers(other(), derives(), IDS)


def test_models_that_were_pickled_together_do_not_change_each_other():
    model, name = IN_PLACE["bag"]()
    symbol = capture(model, IDS)
    fast, other = pickle.loads(pickle.dumps((symbol.bind(), symbol)))
    fast.update_rows(name, range(9), torch.zeros(9, 32))
    assert not fast(IDS).any()
    assert_answers(other.bind(), model, IDS)


def test_a_mapped_file_is_written_in_place_for_one_model_alone(tmp_path):
    capture(model := derives(), IDS).bind().save(path := tmp_path / "model.fused")
    with open(artifact.seal(path), "rb") as sealed:
        fast, other = (api.load_file(path, {}, sealed.fileno()) for _ in range(2))
    program = fast._program
    set_rows(fast, model, "tables.0.weight", [0, 1, 2])
    assert fast._program is program
    assert_answers(fast, model, IDS)
    assert_answers(other, derives(), IDS)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_call_sees_all_rows_of_an_update_or_none(is_native):
    count, seen = 50_000, set()
    ids, table = torch.arange(count), nn.Embedding.from_pretrained(torch.zeros(count, 16))
    fast = capture(table, ids).bind(threads=1, backend=None if is_native else "NONE")
    is_over = threading.Event()

    def keep_calling():
        while not is_over.is_set():
            rows = fast(ids).numpy()
            seen.add((rows.min(), rows.max()))

    (thread := threading.Thread(target=keep_calling)).start()
    for step in range(1, 60):
        fast.update_rows("weight", ids, np.full((count, 16), step, "float32"))
    is_over.set()
    thread.join()
    assert len(seen) > 2
    assert all(low == high for low, high in seen)


def test_an_interrupted_write_is_finished():
    done, gate = [], Gate()

    def change():
        done.append(gate.version)
        if len(done) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gate.write(change)
    assert (done, gate.version) == ([1, 1], 2)


def test_calibrated_int8_keeps_its_ranges(tmp_path):
    old, new = derives(1), derives(1)
    fast = fb.quantization.quantize_symbol(capture(old, IDS), [IDS]).bind()
    fast, before = reloaded(fast, tmp_path), fast(IDS)
    new.first.weight.data.neg_()
    new.query.bias.data += 0.25
    fast.update_weights({"first.weight": new.first.weight, "query.bias": new.query.bias})
    expected = new(IDS).detach()
    assert (fast(IDS) - expected).norm() < 0.1 * (before - expected).norm()
    with pytest.raises(fb.InputError, match=r"keeps only what it made of 'first.weight'"):
        fast.update_weights({"norm.weight": torch.ones(16)})
    with pytest.raises(fb.InputError, match=r"'key.weight' holds NaN or inf"):
        fast.update_weights({"key.weight": torch.full((16, 16), torch.nan)})


def test_a_weight_that_would_overflow_float16_is_refused():
    fast = fb.amp.convert_symbol(capture(derives(), IDS), "float16").bind()
    with pytest.raises(fb.InputError, match=r"'key.weight' holds 100000, too large for float16"):
        fast.update_weights({"key.weight": torch.full((16, 16), 1e5)})


@pytest.fixture(scope="module")
def unchanging():
    return capture(derives(), IDS).bind()


ROW, TABLE = torch.ones(1, 32), "tables.0.weight"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"frist.weight": ROW}, "no weight 'frist.weight'. The nearest are: first.weight, "),
        ({"gain": torch.ones(4)}, r"'gain' must have the shape \[4, 4\], not \[4\]"),
        ({"gain": np.ones((4, 4))}, "'gain' must be float32, not float64"),
        ({"gain": None}, "'gain' must be a tensor or an array, not NoneType"),
        ({"gain": torch.ones(4, 4, device="meta")}, "'gain' is on meta"),
        ((TABLE, [9], ROW), r"ids\[0\]: id 9 is outside table 'tables.0.weight' \(9 rows\)"),
        ((TABLE, torch.tensor([0, -1]), ROW.repeat(2, 1)), r"ids\[1\]: id -1 is outside"),
        ((TABLE, [0.5], ROW), r"must be integers along one axis, not float64\[1\]"),
        ((TABLE, [[0], [1, 2]], ROW), "must be integers along one axis"),
        ((TABLE, torch.tensor([True]), ROW), "must be integers along one axis, not bool"),
        ((TABLE, [0, 1], ROW), r"rows for 'tables.0.weight' must have the shape \[2, 32\]"),
        ((TABLE, [0], ROW.half()), "must be float32, not float16"),
        (("tables.0", [0], ROW), "nearest are: tables.0.weight"),
        (("norm.num_batches_tracked", [0], ROW), "has no rows"),
    ],
)
def test_a_bad_update_is_named_and_changes_nothing(unchanging, bad, message):
    with pytest.raises(fb.InputError, match=message):  # noqa: PT012
        if isinstance(bad, dict):
            unchanging.update_weights({TABLE: torch.ones(9, 32), **bad})
        unchanging.update_rows(*bad)
    assert_answers(unchanging, derives(), IDS)


def test_what_is_not_a_file_of_weights(unchanging, tmp_path):
    torch.save(derives().state_dict(), tmp_path / "pickled")
    safetensors.torch.save_file(derives(2).state_dict(), cut := tmp_path / "cut")
    cut.write_bytes(cut.read_bytes()[:-1])
    unchanging.save(tmp_path / "saved")
    causes = {"pickled": "torch.save", "cut": "truncated", "saved": "a saved model", "": "regular"}
    for name, cause in causes.items():
        with pytest.raises(fb.ArtifactError, match=cause):
            unchanging.update_weights(tmp_path / name)
    with pytest.raises(fb.InputError, match="a mapping by name, or the path"):
        unchanging.update_weights(derives())


def attend(x, scale):
    return (x @ x.mT * scale).softmax(-1) @ x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, scale: x * scale.item() + scale, "reads its value into Python at .*test_upd"),
        (attend, "the pattern 'attention' built its value into"),
    ],
)
def test_a_frozen_weight_takes_its_own_value_alone(function, reason, tmp_path):
    model, x = Lambda(function, torch.tensor(0.5)), torch.randn(2, 3, 4)
    fast = reloaded(fb.optimize(model, x, dynamic_shapes={}), tmp_path)
    fast.update_weights(model.state_dict())
    with pytest.raises(fb.InputError, match=f"'part_0' cannot change: .*{reason}"):
        fast.update_weights({"part_0": torch.tensor(2.0)})
    assert_answers(fast, model, x)


def test_a_learned_number_after_a_layer_is_not_frozen():
    parts = nn.Linear(4, 4), torch.tensor(0.5)
    model, x = Lambda(lambda x, layer, gain: layer(x).sigmoid() * gain, *parts), torch.ones(2, 4)
    (fast := capture(model, x).bind()).update_weights({"part_1": model.part_1.fill_(3)})
    assert_answers(fast, model, x)


def test_a_bias_that_was_zero_is_not_lost():
    model = Lambda(lambda x, a, b, bias: a(x) + b(x) + bias, *derives().tables, torch.zeros(()))
    fast = capture(model, IDS).bind()
    fast.update_weights({"part_2": model.part_2.fill_(3)})
    assert_answers(fast, model, IDS)


def test_a_recipe_that_a_file_cannot_hold_is_named(tmp_path):
    class Doubled(fb.plugin.Rooted):
        name = "doubled"

        def match(self, root, graph):
            fb.plugin.require(root.op == "mul", "it is no product")
            x, weight = root.inputs
            half = fb.plugin.derived(lambda w: w / 2, weight, shape=weight.shape)
            twice = fb.plugin.apply("add", x, x)
            return fb.plugin.Match([x], fb.plugin.apply("mul", twice, half))

    fb.register_backend("DOUBLED", [Doubled()])
    x = torch.ones(3)
    fast = capture(Lambda(torch.mul, torch.ones(3)), x).bind(backend="DOUBLED")
    fast.update_weights({"part_0": 2 * x})
    assert fast(x).tolist() == [2, 2, 2]
    with pytest.raises(fb.InputError, match=r"'part_0'.*the file could not hold how"):
        reloaded(fast, tmp_path).update_weights({"part_0": x})


def last_recipe(document, kind):
    return [x for x in document["recipes"] if kind in (x.get("function") or {})][-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: last_recipe(x, "name").update(sources=[999]), "neither a constant nor an earl"),
        (lambda x: last_recipe(x, "name").update(constant="absent"), "is not a constant"),
        (lambda x: x["weights"]["gain"].update(tied_to="absent"), "tied to one that it lacks"),
        (lambda x: last_recipe(x, "name")["function"].update(name="exec"), "no installed plugin"),
        (lambda x: last_recipe(x, "name")["function"].update(args=[1, 2, 3]), "cannot update"),
        (lambda x: last_recipe(x, "graph")["function"]["graph"].update(outputs=[]), "one output"),
        (lambda x: last_recipe(x, "graph").update(sources=["key.bias", 0]), "cannot update"),
    ],
)
def test_a_forged_recipe_is_refused(unchanging, change, cause, tmp_path):
    unchanging.save(path := tmp_path / "model.fused")
    with pytest.raises(fb.FusionError, match=cause):
        fb.load(forge(path, path, change)).update_weights(derives(2).state_dict())


def test_under_verification(monkeypatch):
    monkeypatch.setenv("FUSION_VERIFY", "1")
    fast = capture(model := derives(), IDS).bind()
    set_rows(fast, model, TABLE, [1, 2])
    assert_answers(fast, model, IDS)


@pytest.mark.parametrize("name", ["version-1", "version-1-bfloat16", "version-1-int8"])
def test_a_file_with_no_recipes_refuses_to_change_a_constant(name, tmp_path):
    loaded = fb.load(SAMPLES / f"{name}.fused")
    before = loaded(columns(5)).score
    for fast in (loaded, reloaded(loaded, tmp_path)):
        with pytest.raises(fb.InputError, match=r"'users.weight' cannot change: .* no recipes"):
            fast.update_rows("users.weight", [0], torch.ones(1, 8))
        with pytest.raises(fb.InputError, match=r"'layer.weight' cannot change: .* no recipes"):
            fast.update_weights({"layer.weight": Ranker().layer.weight})
        assert torch.equal(fast(columns(5)).score, before)


def test_a_file_with_no_recipes_takes_new_state(tmp_path):
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            return x + self.total.add_(1)

    def forget(document):
        del document["weights"], document["recipes"]

    fb.optimize(Counts(), torch.zeros(3, 2)).save(path := tmp_path / "model.fused")
    fast = fb.load(forge(path, path, forget))
    fast.update_weights({"total": torch.tensor([4.0, 6.0])})
    assert fast(torch.zeros(1, 2)).tolist() == [[5, 7]]
