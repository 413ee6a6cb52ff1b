"""What an imported model computes, and how it is called. See also `test_against_mxnet.py`."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import fusion_backend as fb
from fusion_backend.graph.rows import why_rows_interact
from tests.helpers import needs_onednn
from tests.importers.mxnet import files

SHAPES = {"data": (1, 3, 8, 8)}


def classify(weights, x):
    """Gamma is fixed by default, and a last window may hang over the edge."""
    w = {name: torch.from_numpy(array) for name, array in weights.items()}
    x = F.conv2d(x, w["conv_weight"], w["conv_bias"])
    x = F.batch_norm(x, w["bn_moving_mean"], w["bn_moving_var"], None, w["bn_beta"], eps=1e-3)
    x = F.max_pool2d(x.relu(), 2, ceil_mode=True).mean((2, 3))
    return F.linear(x, w["fc_weight"], w["fc_bias"])


def shapes_of(fast):
    return [str(list(x.shape)) for x in fast.inputs]


@needs_onednn
def test_a_classifier_fuses_and_keeps_its_batch_and_sides_free(tmp_path):
    path = (model := files.classifier()).save(tmp_path)
    symbol = fb.from_mxnet(path, input_shapes=SHAPES | {"softmax_label": (1,)})
    assert symbol.op_counts()["conv"] == 1
    symbol.get_backend_symbol("MKLDNN").bind(strict=True).save(tmp_path / "model.fused")
    fast = fb.load(tmp_path / "model.fused")
    assert shapes_of(fast) == ["[d0, 3, d1, d2]"]
    assert [x.name for x in fast.outputs] == ["softmax_output"]
    assert not {"conv", "batch_norm", "relu"} & fast.symbol.op_counts().keys()
    assert why_rows_interact(fast.symbol._graph) is None
    for x in (torch.randn(1, 3, 4, 4), torch.randn(5, 3, 13, 22)):
        torch.testing.assert_close(fast(data=x), classify(model.weights, x).softmax(1))
    with pytest.raises(
        fb.InputError, match="dimension 2 has size 3; expected another size, such as 4"
    ):
        fast(torch.randn(1, 3, 3, 8))


def test_any_node_can_be_an_output(tmp_path):
    path = (model := files.classifier()).save(tmp_path)
    fast = fb.from_mxnet(
        path, input_shapes=SHAPES, output_names=["fc_output", "pool_output"]
    ).bind()
    logits, pooled = fast(x := torch.randn(2, 3, 9, 8))
    torch.testing.assert_close(logits, classify(model.weights, x))
    assert pooled.shape == (2, 8, 4, 3)
    with pytest.raises(fb.CaptureError, match=r"no output 'fc_out'\. Did you mean fc_output"):
        fb.from_mxnet(path, input_shapes=SHAPES, output_names="fc_out")


def test_int8_excludes_nodes_by_their_mxnet_names(tmp_path):
    path, x = (model := files.classifier()).save(tmp_path), torch.randn(16, 3, 8, 8)
    symbol = fb.from_mxnet(path, input_shapes=SHAPES).get_backend_symbol("MKLDNN")

    def quantized(*excluded):
        options = {"quantize_mode": "full", "excluded_sym_names": excluded}
        return fb.quantization.quantize_symbol(symbol, [x], **options)

    assert quantized().op_counts()["quantize"] > quantized("conv").op_counts()["quantize"] > 0
    expected = classify(model.weights, x).softmax(1)
    torch.testing.assert_close(quantized().bind()(x), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize("backend", ["MKLDNN_WIDE_AND_DEEP_INPUT_FUSE", "MKLDNN", "NONE"])
def test_wide_and_deep_takes_a_csr_input_and_clips_its_ids(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", backend)
    path = (model := files.wide_and_deep()).save(tmp_path)
    fb.from_mxnet(path, input_shapes={"wide": (1, 20), "deep": (1, 5)}).bind().save(tmp_path / "m")
    fast, w = fb.load(tmp_path / "m"), model.weights
    assert [x.name for x in fast.inputs] == ["wide.ids", "wide.values", "wide.offsets", "deep"]
    assert shapes_of(fast)[2:] == ["[d0 + 1]", "[d0, 5]"]
    counts = fast.symbol.op_counts()
    assert (counts["sg_slice_split_embedding_concat"], counts["clamp"]) == (backend != "NONE", 0)

    deep = np.float32([[1.9, 6, 8, 0.5, 1], [-3, 7, 99, 2, 3], [5, 0, 4, 0, -1]])
    clipped = zip([1, 0, 4], [6, 6, 0], [8, 8, 4], strict=True)
    rows = [np.hstack([w[f"embed_{n}_weight"][i] for n, i in enumerate(ids)]) for ids in clipped]
    wide, ids, values = np.zeros((3, 20), "float32"), np.array([2, 19, 7]), np.float32([1, -2, 3])
    wide[[0, 0, 2], ids] = values
    expected = np.hstack([deep[:, 3:], rows]) @ w["fc_weight"].T + w["fc_bias"]
    result = fast((ids, values, np.array([0, 2, 2, 3])), deep)
    np.testing.assert_allclose(result, expected + wide @ w["wide_weight"], atol=1e-5)
    with pytest.raises(fb.InputError, match=r"'wide\.offsets', dimension 0 has size 3; expected 4"):
        fast((ids, values, np.array([0, 2, 3])), deep)


def test_a_csr_input_alone_gives_the_batch(tmp_path):
    path = (model := files.wide_and_deep()).save(tmp_path)
    fast = fb.from_mxnet(path, input_shapes={"wide": (1, 20)}, output_names="dot2_output").bind()
    result = fast((np.array([3]), np.float32([2]), np.array([0, 0, 1])))
    np.testing.assert_array_equal(result, [np.zeros(4), 2 * model.weights["wide_weight"][3]])
    with pytest.raises(fb.IdOutOfRangeError, match="outside table 'wide_weight'"):
        fast((np.array([20]), np.float32([2]), np.array([0, 0, 1])))


def one_op(folder, op, shapes, **attrs):
    model = files.Model()
    model.op(op, *map(model.input, shapes), name="it", **attrs)
    return fb.from_mxnet(model.save(folder), input_shapes=shapes).bind()


@pytest.mark.parametrize(
    ("shape", "reverse", "expected"),
    [
        ((0, -1), False, (5, 24)),
        ((-1, 0), False, (30, 4)),
        ((-1, 0), True, (20, 6)),
        ((-3, -2), False, (20, 6)),
        ((0, -4, -1, 2, 0), False, (5, 2, 2, 6)),
    ],
)
def test_reshapes_special_sizes(tmp_path, shape, reverse, expected):
    fast = one_op(tmp_path, "Reshape", {"x": (2, 4, 6)}, shape=shape, reverse=reverse)
    torch.testing.assert_close(fast(x := torch.randn(5, 4, 6)), x.reshape(expected))


def test_sizes_that_must_agree_share_a_name_and_others_are_fixed(tmp_path):
    joined = one_op(tmp_path, "Concat", {"in/a": (1, 2, 3), "class": (1, 5, 3)})
    assert shapes_of(joined) == ["[d0, d1, d2]", "[d0, d3, d2]"]
    assert [x.name for x in joined.inputs] == ["in/a", "class"]
    assert shapes_of(one_op(tmp_path, "broadcast_add", {"x": (4, 3), "y": (1, 3)})) == [
        *("[d0, d1]", "[1, d1]")
    ]
    fixed = one_op(tmp_path, "Reshape", {"x": (2, 6)}, shape=(2, -1))
    assert fixed(torch.ones(2, 4)).shape == (2, 4)
    with pytest.raises(fb.InputError, match="the symbol's node 'it' takes no other"):
        one_op(tmp_path, "Reshape", {"x": (2, 6)}, shape=(3, 4))(torch.ones(3, 6))


def test_a_full_pooling_whose_last_window_has_no_pixel_is_refused(tmp_path):
    window = {"kernel": (2, 2), "stride": (2, 2), "pad": (1, 1), "pooling_convention": "full"}
    with pytest.raises(fb.CaptureError, match="its last window lies outside"):
        one_op(tmp_path, "Pooling", {"x": (1, 1, 5, 4)}, **window)
    with pytest.raises(fb.InputError, match="size 5; expected another size, such as 4 or 6"):
        one_op(tmp_path, "Pooling", {"x": (1, 1, 4, 4)}, **window)(torch.ones(1, 1, 5, 4))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, r"no weight 'data'\. Give each input's shape in input_shapes"),
        ({"date": (1, 3, 8, 8)}, r"no input 'date'\. Did you mean data\?"),
        (
            {"data": (1, 8, 8, 3)},
            r"conv_weight .* \[8, 3, 3, 3\], where it needs \[8, 8, 3, 3\]",
        ),
        ({"data": (1, 3, 2, 2)}, r"'conv' \(Convolution\): its result would have the shape"),
        ({"data": (-1, 3, 8, 8)}, "input 'data' cannot have the shape"),
        ((1, 3, 8, 8), "input_shapes must map each input's name to a shape"),
    ],
)
def test_wrong_input_shapes(tmp_path, shapes, message):
    with pytest.raises(fb.CaptureError, match=message):
        fb.from_mxnet(files.classifier().save(tmp_path), input_shapes=shapes)


def test_all_operators_that_we_lack_are_in_one_error_whose_way_out_works(tmp_path):
    model = files.Model()
    x = model.op("relu", model.input(), name="last")
    for op in ("Custom", "Custom", "_random_uniform_like", "_contrib_quantize_v2"):
        x = model.op(op, x)
    with pytest.raises(fb.CaptureError) as raised:
        fb.from_mxnet(model.save(tmp_path), input_shapes={"data": (2,)})
    for part in (
        "'custom2', 'custom3': its code",
        "random numbers",
        "float32 model",
        "output_names",
    ):
        assert part in str(raised.value)
    symbol = fb.from_mxnet(
        model.save(tmp_path), input_shapes={"data": (2,)}, output_names="last_output"
    )
    assert symbol.op_counts() == {"relu": 1}


def test_a_published_model_that_mxnet_quantized_is_refused():
    path = files.published("gluoncv-ssd-mobilenet-int8", "*.json")
    with pytest.raises(fb.CaptureError, match=r"(?s)_sg_mkldnn_conv.*float32 model.*box_nms"):
        fb.from_mxnet(path, input_shapes={"data": (1, 3, 512, 512)})


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_weights_are_updated_by_their_mxnet_names(tmp_path, is_reloaded):
    path, x = (model := files.classifier()).save(tmp_path), torch.randn(2, 3, 8, 8)
    fast = fb.from_mxnet(path, input_shapes=SHAPES).bind()
    if is_reloaded:
        fast.save(tmp_path / "model.fused")
        fast = fb.load(tmp_path / "model.fused")
    fast(x)
    weights = {name: np.flip(array, 0).copy() for name, array in model.weights.items()}
    fast.update_weights(weights)
    torch.testing.assert_close(fast(x), classify(weights, x).softmax(1))


def test_a_fused_lstm_is_unpacked_and_its_steps_and_batch_stay_free(tmp_path):
    lstm, model = torch.nn.LSTM(3, 4, num_layers=2, bidirectional=True), files.Model()
    named = sorted(lstm.state_dict().items(), key=lambda item: "bias" in item[0])
    model.weights["packed"] = np.concatenate([weight.flatten().numpy() for _, weight in named])
    zeros = model.op("_zeros", shape=(4, 0, 4))
    sizes = {"state_size": 4, "num_layers": 2, "bidirectional": True, "state_outputs": True}
    model.op("RNN", model.input(), model.input("packed"), zeros, zeros, mode="lstm", **sizes)
    path = model.save(tmp_path, *([3, output, 0] for output in range(3)))
    fast = fb.from_mxnet(path, input_shapes={"data": (2, 1, 3)}).bind(strict=True)
    assert [x.name for x in fast.outputs][1:] == ["rnn3_state_output", "rnn3_statecell_output"]
    out, states = lstm(x := torch.randn(7, 5, 3))
    torch.testing.assert_close(fast(x), [out, *states])
