"""Graphs that are deep, wide or tangled. The large ones are built directly, with no export."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend import config
from fusion_backend.graph import Graph
from fusion_backend.graph.build import apply, constant, placeholder
from fusion_backend.graph.simplify import number_nodes
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.program import Program
from fusion_backend.subgraph.backends import run_backends
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise

COUNT = 1100  # more than Python's recursion limit
IDS = np.array([[0], [2]])
TABLES = np.random.default_rng(0).integers(9, size=(COUNT, 3, 2)).astype(np.float32)


def run(inputs, output, values, **options):
    settings = config.resolve(options)
    graph, *_ = run_backends(number_nodes(Graph(inputs, [output])), settings)
    return Program(graph, Context(settings), native=True).run(values, {}, as_torch=False)[0]


def bags(mode):
    ids = placeholder("ids", "int64", IDS.shape)
    return ids, [
        apply("embedding_bag", constant(table), ids, shape=(2, 2), mode=mode, skip=None)
        for table in TABLES
    ]


def joined(left, right):
    return apply("concat", left, right, shape=(2, left.shape[1] + right.shape[1]), axis=1)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("mode", "safe"), [("sum", False), ("sum", True), ("mean", False)])
def test_a_long_sum_of_lookups(mode, safe):
    ids, rows = bags(mode)
    total = functools.reduce(functools.partial(apply, "add"), rows)
    result = run([ids], total, [IDS], safe_accumulation=safe)
    np.testing.assert_array_equal(result, TABLES.sum(0)[IDS[:, 0]])


def test_lookups_that_are_appended_one_by_one_and_feed_a_layer():
    ids, rows = bags("sum")
    weight = constant(np.arange(2 * COUNT)[None] % 3, "float32")
    layer = apply("linear", functools.reduce(joined, rows), weight, shape=(2, 1))
    expected = np.hstack(list(TABLES))[IDS[:, 0]] @ weight.value.T
    np.testing.assert_array_equal(run([ids], layer, [IDS]), expected)


def test_a_concat_that_grows_by_what_is_computed_from_it():
    grown = x = placeholder("x", "float32", (2, 1))
    for _ in range(COUNT // 2):
        last = apply("slice", grown, shape=(2, 1), axis=1, start=-1, stop=None, step=1)
        grown = joined(grown, apply("add", last, constant(1, "float32")))
    result = run([x], grown, [IDS.astype(np.float32)])
    np.testing.assert_array_equal(result, IDS + np.arange(COUNT // 2 + 1))


class _Everything(fb.SubgraphSelector):
    def select(self, node):
        return True

    def select_output(self, node, consumer):
        return True


class _WholeGraph(fb.SubgraphProperty):
    name = "whole_graph"

    def create_selector(self):
        return _Everything()


def test_a_layers_input_is_computed_before_it_where_a_post_op_reads_it_too(monkeypatch):
    monkeypatch.setattr(
        "fusion_backend.subgraph.backends.find_backend", lambda name, _: (name, [_WholeGraph()])
    )
    model = randomise(Lambda(lambda x, fc: (y := x.tanh()) + fc(y), nn.Linear(8, 8)))
    check_fusion(model, torch.randn(3, 8), expect={"sg_whole_graph": 1})


def test_a_residual_layer_in_half_precision():
    model = randomise(Lambda(lambda x, fc: x + fc(x), nn.Linear(8, 8))).half()
    expect = {"sg_onednn_fully_connected": 1}
    check_fusion(model, torch.randn(3, 8).half(), expect=expect, tolerance=2e-3)


def test_a_layer_that_folds_to_a_lookup_feeds_another_that_folds():
    def forward(ids, first, second, project, fc):
        return fc(torch.cat([project(first(ids)).flatten(1), second(ids[:, 0])], 1))

    tables = nn.Embedding(9, 64), nn.Embedding(9, 64)
    model = randomise(Lambda(forward, *tables, nn.Linear(64, 8, bias=False), nn.Linear(88, 32)))
    check_fusion(model, torch.randint(9, (4, 3)), expect={"sg_onednn_fully_connected": 2})


def test_the_norm_of_one_element_neither_underflows_nor_overflows():
    check_fusion(lambda x: x / x.norm(2, 0), torch.tensor([[1e-30, -1e30, 3]]), expect={})


@pytest.mark.parametrize("safe", [False, True])
def test_a_subnormal_probability_has_a_logarithm(safe):
    x = torch.tensor([0.0, -88, -92, -200]).repeat(80, 20)
    for axis, rows in ((1, x), (0, x.T.contiguous())):
        model = Lambda(lambda x, axis=axis: x.softmax(axis).log())
        fast = fb.optimize(model, rows, safe_accumulation=safe)
        torch.testing.assert_close(fast(rows), model(rows), rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_convolution_of_no_channel_is_saved(tmp_path):
    model, x = nn.Conv1d(0, 8, 3, padding=1, bias=False), torch.randn(4, 0, 2)
    fb.optimize(model, x, dynamic_shapes={}).save(tmp_path / "model.fused")
    torch.testing.assert_close(fb.load(tmp_path / "model.fused")(x), model(x))


def test_an_empty_output_that_depends_on_shapes_alone_is_reduced_too():
    def forward(x):
        ones = torch.ones(x.shape[0], 8)
        return ones, x + ones.sum(0)

    check_fusion(forward, torch.randn(3, 8), expect={}, other_inputs=[torch.randn(0, 8)])
