import os
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

import fusion_backend as fb
from fusion_backend import artifact
from tests.artifact.files import forge, header_text, nodes, signed, split
from tests.artifact.ranker import columns


@pytest.fixture
def bad(tmp_path):
    return tmp_path / "bad.fused"


def refusal(path):
    with pytest.raises(fb.ArtifactError, match=f"cannot load {path}: ") as caught:
        fb.load(path)
    return str(caught.value)


def test_file_cut_anywhere_is_truncated(saved, bad):
    raw = saved.read_bytes()
    for length in [*range(12), *range(12, len(raw), 97), len(raw) - 1]:
        bad.write_bytes(raw[:length])
        assert "truncated" in refusal(bad)


def test_any_changed_bit_is_found(saved, bad):
    raw = saved.read_bytes()
    for place in [*range(160), *range(160, len(raw), 53), len(raw) - 1]:
        bad.write_bytes(raw[:place] + bytes([raw[place] ^ 1 << place % 8]) + raw[place + 1 :])
        reason = refusal(bad)
    assert "checksum does not match" in reason
    with pytest.raises(fb.ArtifactError, match="checksum"):
        artifact.seal(bad)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda raw: raw + b"\n", "1 bytes follow its end"),
        (lambda raw: raw.replace(b'"version":"1"', b'"version":"9"'), "version 9 is newer than 2"),
        (lambda raw: b"PK\3\4" + raw, "zip file"),
        (lambda raw: b"version https://git-lfs", "not a saved model"),
        (lambda raw: (1 << 60).to_bytes(8, "little") + raw[8:], "not a saved model"),
        (lambda raw: signed(b'{"a":' + b"[" * 100_000, b""), "header is damaged"),
        (lambda raw: safetensors.numpy.save({"w": np.ones(2)}), "safetensors file, but not"),
    ],
)
def test_other_files_are_told_apart(saved, bad, make, cause):
    bad.write_bytes(make(saved.read_bytes()))
    assert cause in refusal(bad)


def test_what_is_no_file(bad):
    assert "No such file" in refusal(bad)
    assert "not a regular file" in refusal(bad.parent)
    os.mkfifo(bad)
    assert "not a regular file" in refusal(bad)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"shape": [700, 8]}, "which is not float32[700, 8]"),
        ({"shape": [-7, -8]}, "damaged entry"),
        ({"data_offsets": [1 << 40, (1 << 40) + 224]}, "does not start where"),
        ({"dtype": "I32"}, "holds no float32"),
        ({"shape": [8, 7]}, "gives the shape"),
    ],
)
def test_tensor_that_is_not_what_the_header_says(saved, bad, entry, cause):
    header, data = split(saved.read_bytes())
    header["users.weight"] |= entry
    bad.write_bytes(signed(header_text(header), data))
    assert cause in refusal(bad)


def setting(op, /, **fields):
    return lambda document: nodes(document["graph"], op)[-1].update(fields)


def size(text):
    return setting("softmax", shape=["d0", text])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (setting("softmax", op="exec"), "no such op"),
        (setting("softmax", inputs=[99]), "nor an earlier value"),
        (setting("softmax", inputs=[-1]), "nor an earlier value"),
        (setting("softmax", inputs=[]), "cannot take 0 inputs"),
        (setting("softmax", attrs={"axis": 2}), "has no axes [2]"),
        (setting("softmax", attrs={"axis": "1"}), "its axis cannot be '1'"),
        (setting("softmax", attrs={"axis": {"size": "d0 - 1"}}), "cannot depend on a free size"),
        (setting("softmax", attrs={}), "takes the attributes ['axis']"),
        (setting("softmax", dtype="int8"), "cannot make int8 of float32"),
        (setting("relu", op="not"), "cannot make float32 of float32"),
        (setting("relu", op="leaky_relu", attrs={"slope": 10**400}), "its slope cannot be"),
        (
            setting("select", op="full", inputs=[], attrs={"value": 1e30}),
            "its value does not fit int64",
        ),
        (setting("softmax", dtype="load"), "'load' is not a dtype"),
        (setting("linear", inputs=[0, "users.weight"]), "cannot take the shapes"),
        (setting("select", attrs={"axis": 1, "index": 99}), "has no 99 on axis 1"),
        (setting("embedding", inputs=["users.weight"] * 2), "cannot make float32"),
        (size(17), "not [2, 17]"),
        (size("d7"), "nothing gives the size d7"),
        (size("d0 / 2"), "no tensor has the shape"),
        (size("9**9**9"), "too large"),
        (size("round(1, -10**9)"), "too many digits"),
        (size("1 << 10**12"), "not arithmetic"),
        (size("__import__('os').getpid()"), "not arithmetic"),
        (size("().__class__"), "not arithmetic"),
        (size("-" * 10_000 + "1"), "not arithmetic"),
        (lambda x: x["graph"]["outputs"].pop(), "which its graph lacks"),
        (lambda x: x["interface"]["ranges"].clear(), "ranges"),
        (lambda x: x["interface"]["updates"].append([5, 0]), "updates an input"),
        (lambda x: x["interface"].update(result={"os.system": []}), "not a kind of result"),
        (lambda x: x["constants"]["head.bias"].update(tensor="gone"), "lacks the tensor 'gone'"),
        (lambda x: x.pop("graph"), "'graph' is None"),
    ],
)
def test_inconsistent_graph_with_a_right_checksum(saved, bad, change, cause):
    assert cause in refusal(forge(saved, bad, change))


@pytest.mark.parametrize(
    ("attrs", "cause"),
    [
        ({"scale": 0.5, "zero_point": 256}, "its zero point does not fit uint8: 256"),
        ({"scale": 0.0, "zero_point": 0}, "its scale cannot be 0.0"),
        ({"scale": 1e-40, "zero_point": 0}, "its scale cannot be 1e-40"),
        ({"scale": 1e40, "zero_point": 0}, "its scale cannot be 1e+40"),
    ],
)
def test_impossible_scale_or_zero_point(saved, bad, attrs, cause):
    change = setting("softmax", op="quantize", dtype="uint8", attrs=attrs)
    assert cause in refusal(forge(saved, bad, change))


@pytest.mark.parametrize("verify", ["0", "1"])
def test_graph_that_is_wrong_at_other_sizes_alone_is_refused_at_those(
    saved, bad, verify, monkeypatch
):
    monkeypatch.setenv("FUSION_VERIFY", verify)
    loaded = fb.load(forge(saved, bad, size("16 if d0 < 5 else 4000")))
    assert loaded(columns(4)).hidden.shape == (4, 16)
    with pytest.raises(
        fb.InputError, match=r"saved graph cannot run on the shapes of .*softmax_0.*not \[5, 4000\]"
    ):
        loaded(columns(5))


@pytest.mark.parametrize(
    "use",
    [
        lambda sym, x: fb.compare(sym, sym, x),
        lambda sym, x: fb.quantization.quantize_symbol(sym, [(x,)]),
    ],
    ids=["compare", "calibration"],
)
def test_whatever_runs_such_a_graph_refuses_it(saved, bad, use):
    sym = fb.load(forge(saved, bad, size("16 if d0 < 5 else 4000"))).symbol
    use(sym, columns(4))
    with pytest.raises(fb.InputError, match="the saved graph cannot run on the shapes"):
        use(sym, columns(5))


def calling(op, *args):
    attrs = {"args": [{"input": 0}, *args], "kwargs": {"dict": []}, "reason": "a test"}
    return setting("softmax", op=op, attrs=attrs)


def test_pure_operator_of_aten_runs(saved, bad):
    loaded = fb.load(forge(saved, bad, calling("aten.zeros_like.default")))
    assert not loaded(columns(2)).hidden.any()


@pytest.mark.parametrize(
    "op",
    [
        *("torch.load", "torch.hub.load", "operator.methodcaller", "math.factorial", "os.getpid"),
        *("aten.from_file.default", "aten.save.default", "aten._print.default"),
        *("aten.manual_seed.default", "aten.add_.Tensor", "aten.add.out", "aten.add.__class__"),
        *("aten._reshape_alias.default", "aten.embedding_dense_backward.default"),
        *("aten.sparse_coo_tensor.indices", "aten.nothing.default", "prims.abs.default"),
        *("aten.empty_like.default", "higher_order.auto_functionalized_v2"),
    ],
)
def test_no_other_operator_is_loaded_at_any_depth(saved, bad, op):
    routine = {"routine": [[[op, [], {"dict": []}]], None]}
    for change in (
        calling(op),
        calling("higher_order.cond", {"operator": op}),
        calling("higher_order.cond", routine),
    ):
        assert f"only pure ATen operators, and {op!r}" in refusal(forge(saved, bad, change))


def test_no_other_name_of_torch_is_an_argument(saved, bad):
    change = calling("aten.abs.default", {"torch": "load"})
    assert "not a kind of value" in refusal(forge(saved, bad, change))


def test_custom_operator_is_refused_when_saving(bad):
    @torch.library.custom_op("artifact_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    with pytest.raises(fb.ArtifactError, match=r"cannot save .*'twice_0'.*not an operator of ATen"):
        fb.optimize(lambda x: twice(x), torch.ones(2)).save(bad)


def test_where_torch_is_absent_the_error_says_that_it_is_needed(saved, bad, monkeypatch):
    forge(saved, bad, calling("aten.abs.default"))
    ours = (
        "fusion_backend.importers.torch",
        "fusion_backend.fallback.",
        "fusion_backend.artifact.operators",
    )
    for name in [name for name in sys.modules if name.startswith(ours)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(artifact, "operators", raising=False)
    monkeypatch.delattr(fb.fallback, "arrays")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "'aten.abs.default' runs in torch, which is absent" in refusal(bad)
    with pytest.raises(fb.ArtifactError, match="would run in torch"):
        fb.load(saved, backend="NONE")
