"""Run in MXNet's own environment: save each case's files, and MXNet's answers to some calls.

    python -m tests.importers.mxnet.reference FOLDER CASE

CASE is "operators", a model of `MODELS`, or the path of a symbol, with its weights and shapes.
"""

# ruff: noqa: RUF005 (sums of lists keep several cases on a line)
import json
import pickle
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import sym as S

from bench.mxnet import models

x, y = S.var("x"), S.var("y")
IMAGE, MATRIX, CUBE = [(2, 4, 9, 8), (3, 4, 12, 15)], [(2, 6), (5, 6)], [(2, 4, 6), (3, 4, 6)]


def pooling(**attrs):
    return S.Pooling(x, **{"kernel": (3, 3), "stride": (2, 2), **attrs})


def each(make, *choices):
    return S.Group([make(choice) for choice in choices])


def recurrent(mode, directions):
    """Two layers on steps of x, from states that y gives."""
    first = S.slice(S.concat(y, y, dim=0), (0, None, 0), (2 * directions, None, 5))
    states = {"state": first, "state_cell": first * 2} if mode == "lstm" else {"state": first}
    sizes = {"state_size": 5, "num_layers": 2, "bidirectional": directions == 2}
    return S.RNN(x, **states, **sizes, mode=mode, state_outputs=True)


def gluon_lstm():
    """Gluon packs the weights in the graph, and starts from zeros whose batch it leaves out."""
    layer = mx.gluon.rnn.LSTM(5, 2, layout="NTC", bidirectional=True, input_size=6)
    return layer(x)


# A symbol of x and perhaps y, and the shapes that both have in each call.
OPERATORS = {
    "activations": (
        each(lambda a: S.Activation(x * 9, a), *"relu sigmoid tanh softrelu softsign".split()),
        MATRIX,
    ),
    "leaky": (
        each(lambda a: S.LeakyReLU(x, act_type=a)[0], *"leaky prelu rrelu elu selu gelu".split()),
        IMAGE,
    ),
    "unary": (
        S.Group(
            [f(x) for f in (S.relu, S.sigmoid, S.tanh, S.abs, S.square, S.exp, S.erf, S.negative)]
            + [f(x * x + 1) for f in (S.sqrt, S.rsqrt, S.reciprocal, S.log, S.floor, S.ceil)]
            + [S.clip(x, -0.5, 0.2), S.hard_sigmoid(x * 4), S.zeros_like(x) + S.ones_like(x)]
        ),
        MATRIX,
    ),
    "arithmetic": (
        S.Group(
            [x + y, x - y, x * y, x / y, S.abs(x) ** y, S.maximum(x, y), S.minimum(x, y), x > y]
            + [x + 2, 2 - x, x - 2, x * 3, x / 3, 3 / x, x**2, S.pow(2, x), S.maximum(x, 0.1)]
            + [x <= 0.1, x != y, S.add_n(x, y, x), S.where(x > 0, x, y), S.identity(x)]
            + [S.broadcast_sub(x, S.mean(y, axis=0, keepdims=True)), S.where(S.sum(x > 1, 1), x, y)]
            + [S.cast(S.cast(x * 3, "int32"), "float32"), S.Dropout(x, 0.5), S.BlockGrad(x)]
        ),
        MATRIX,
    ),
    "reshape": (
        S.Group(
            [
                S.reshape(x, shape)
                for shape in [(0, -1), (-1, 0), (-2,), (0, -3), (-3, -2), (0, -4, 2, -1, 0), (-1,)]
            ]
            + [S.reshape(x, (-1, 0), reverse=True), S.Reshape(x, target_shape=(0, 12))]
            + [S.Reshape(x, target_shape=(7, 0, 2), keep_highest=True), S.flatten(x)]
            + [S.squeeze(S.expand_dims(x, -2), 2), S.reshape_like(S.flatten(x), y)]
        ),
        CUBE,
    ),
    "movement": (
        S.Group(
            [S.transpose(x), S.transpose(x, (1, 0, 2)), S.swapaxes(x, 1, 2), S.stack(x, y, axis=-1)]
            + [S.concat(x, y), S.concat(x, y, dim=0), S.slice(x, (None, 1, -5), (None, -1, 9))]
            + [S.slice(x, (0, 0, 1), (None, 3, None), (1, 2, 3)), S.slice_axis(x, -1, -2, None)]
            + [*S.split(x, 2), *S.split(x, 4, squeeze_axis=True), *S.split(x, 3, axis=-1)]
            + [S.slice_like(S.concat(x, x), y, axes=(1,)), S.broadcast_like(S.max(x, 1, True), y)]
        ),
        CUBE,
    ),
    "images": (
        S.Group(
            [
                S.Crop(S.UpSampling(x, scale=2, sample_type="nearest"), y, center_crop=True),
                S.Crop(x, offset=(1, 2), h_w=(4, 5)),
                S.pad(x, "constant", (0, 0, 0, 0, 1, 2, 3, 0), 0.5),
                S.contrib.AdaptiveAvgPooling2D(x, output_size=3),
            ]
        ),
        IMAGE,
    ),
    "reductions": (
        S.Group(
            [S.sum(x), S.mean(x, (0, 2)), S.max(x, -1, keepdims=True), S.min(x, 1, exclude=True)]
            + [S.softmax(x, axis=1, temperature=2.0), S.log_softmax(x), S.SoftmaxActivation(x)]
            + [S.SoftmaxActivation(x, mode="channel")]
        ),
        CUBE,
    ),
    "heads": (
        S.Group(
            [S.SoftmaxOutput(x), S.SoftmaxOutput(x, multi_output=True), S.MakeLoss(x)]
            + [S.SoftmaxOutput(x, preserve_shape=True), S.LogisticRegressionOutput(x)]
            + [S.LinearRegressionOutput(x), S.MAERegressionOutput(x), S.SVMOutput(S.flatten(x))]
        ),
        CUBE,
    ),
    "norms": (
        S.Group(
            [S.BatchNorm(x), S.BatchNorm(x, fix_gamma=False, eps=0.1), S.InstanceNorm(x)]
            + [S.LayerNorm(x, axis=1), S.LRN(x * 9, nsize=3, alpha=0.1), S.BatchNorm_v1(x)]
            + [S.L2Normalization(x, mode=mode) for mode in ("instance", "channel", "spatial")]
        ),
        IMAGE,
    ),
    "last axis": (S.Group([S.BatchNorm(x, axis=-1, fix_gamma=False), S.LayerNorm(x)]), CUBE),
    "products": (
        S.Group(
            [
                S.FullyConnected(x, num_hidden=5),
                S.FullyConnected(x, num_hidden=5, flatten=False, no_bias=True),
                S.batch_dot(x, y, transpose_b=True),
                S.dot(S.flatten(x), S.flatten(y), transpose_a=True),
                S.Convolution(x, kernel=(3,), num_filter=2),
            ]
        ),
        CUBE,
    ),
    "convolutions": (
        S.Group(
            [
                S.Convolution(x, kernel=(3, 2), num_filter=6, num_group=2, dilate=(2, 1)),
                S.Convolution(x, kernel=(3, 3), num_filter=3, stride=(2, 1), pad=(1, 2)),
                S.Deconvolution(x, kernel=(4, 4), num_filter=4, stride=(2, 2), pad=(1, 1)),
                S.Deconvolution(
                    x,
                    kernel=(3, 3),
                    num_filter=6,
                    num_group=2,
                    stride=(2, 2),
                    adj=(1, 0),
                    no_bias=0,
                ),
            ]
        ),
        IMAGE,
    ),
    "pooling": (
        S.Group(
            [
                pooling(pool_type=kind, pooling_convention=convention, pad=pad)
                for kind in ("max", "avg")
                for convention in ("valid", "full")
                for pad in ((0, 0), (1, 1))
            ]
            + [pooling(pool_type="avg", pad=(1, 1), count_include_pad=False)]
            + [pooling(pool_type="sum", pad=(1, 1)), S.Pooling(x, kernel=(2, 2))]
            + [pooling(pool_type=kind, global_pool=True) for kind in ("max", "avg", "sum")]
        ),
        IMAGE,
    ),
    **{
        f"{mode} {directions}": (recurrent(mode, directions), CUBE)
        for mode in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for directions in (1, 2)
    },
    "gluon lstm": (gluon_lstm(), [(2, 4, 6), (3, 7, 6)]),
    "clipped ids": (
        S.Group(
            [S.Embedding(x * 5, input_dim=4, output_dim=3)]
            + [
                S.Embedding(column, input_dim=2 + index, output_dim=3)
                for squeeze in (False, True)
                for index, column in enumerate(S.split(y * 5, 6, squeeze_axis=squeeze))
            ]
        ),
        MATRIX,
    ),
}

MODELS = {
    "wide-deep": (models.wide_and_deep, models.wide_and_deep_inputs),
    "resnet18_v2": (lambda: models.zoo("resnet18_v2"), models.images(224)),
    "resnet50_v1": (lambda: models.zoo("resnet50_v1"), models.images(224)),
    "mobilenet1.0": (lambda: models.zoo("mobilenet1.0"), models.images(224)),
    "mobilenetv2_1.0": (lambda: models.zoo("mobilenetv2_1.0"), models.images(224)),
    "densenet121": (lambda: models.zoo("densenet121"), models.images(224)),
    "inceptionv3": (lambda: models.zoo("inceptionv3"), models.images(299)),
}


def normal(shape):
    return np.random.randn(*shape).astype("float32")


def record(folder, symbol, calls, files=None):
    """`files` are a symbol and its weights. Those that are None are saved here."""
    folder.mkdir(exist_ok=True)
    symbol_file, params_file = files or (None, None)
    if params_file is None:
        models.save(folder / "model", symbol, calls[0])
    files = symbol_file or folder / "model-symbol.json", params_file or folder / "model-0000.params"
    answers = []
    for inputs in calls:
        outputs = models.bind(symbol, files[1], models.to_mxnet(inputs)).forward(is_train=False)
        answers.append([output.asnumpy() for output in outputs])
    shapes = {name: array.shape for name, array in models.to_mxnet(calls[0]).items()}
    case = files[0], shapes, symbol.list_outputs(), calls, answers
    (folder / "case.pickle").write_bytes(pickle.dumps(case))


def main(folder, case, params_file="", shapes="[]"):
    np.random.seed(0)
    if case == "operators":
        for name, (symbol, shapes) in OPERATORS.items():
            names = [name for name in "xy" if name in symbol.list_arguments()]
            record(folder / name, symbol, [{x: normal(shape) for x in names} for shape in shapes])
    elif case in MODELS:
        build, make_inputs = MODELS[case]
        record(folder / case, build(), [make_inputs(1), make_inputs(3)])
    else:
        symbol = mx.sym.load(case)
        for variable in symbol.get_internals():  # a saved shape of the data would bind it
            if variable.name == "data":
                variable._set_attr(__shape__="()")
        spread = 1 if params_file else 3000  # the model with no weights reads ids
        calls = [{"data": spread * normal(shape)} for shape in json.loads(shapes)]
        record(folder / "model", symbol, calls, (Path(case), params_file or None))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
