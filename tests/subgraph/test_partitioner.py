import random
import sys

import pytest
import torch

import fusion_backend as fb
from fusion_backend.fallback.interpreter import run_graph
from fusion_backend.graph import Graph
from fusion_backend.graph.build import apply, placeholder
from fusion_backend.graph.simplify import number_nodes
from fusion_backend.plugin import require
from fusion_backend.subgraph.partitioner import partition
from fusion_backend.testing import check_fusion


class Connected(fb.SubgraphProperty):
    """Fuses the nodes that `takes`, wherever they touch, and then those that `keeps`."""

    name = "group"

    def __init__(self, takes, keeps=lambda node: True):
        self.takes, self.keeps = takes, keeps

    def create_selector(self):
        pattern = self

        class Selector(fb.SubgraphSelector):
            def select(self, node):
                return pattern.takes(node, node)

            def select_input(self, node, other):
                return pattern.takes(node, other)

            select_output = select_input

            def filter(self, nodes):
                return [node for node in nodes if pattern.keeps(node)]

        return Selector()


def backend_for(*ops, **keywords):
    fb.register_backend("TEST", [Connected(lambda _, node: node.op in ops, **keywords)])
    return "TEST"


def groups(fast):
    return [entry.replaced for entry in fast.report().fused]


@pytest.mark.parametrize("length", [1, 40])
def test_a_path_outside_the_match_makes_no_cycle(length):
    def model(x):
        outside = y = x.exp()
        for _ in range(length):
            outside = outside.cos()
        return y.sin() + outside

    backend = backend_for("exp", "sin", "add")
    fast = check_fusion(model, torch.randn(3), expect={"sg_group": 2}, backend=backend)
    assert groups(fast) == [("exp_0", "sin_0"), ("add_0",)]


def test_a_filter_that_opens_a_path_outside_makes_no_cycle():
    backend = backend_for("exp", "cos", "sin", keeps=lambda node: node.op != "cos")
    fast = check_fusion(
        lambda x: x.exp().cos().sin(), torch.randn(3), expect={"cos": 1}, backend=backend
    )
    assert groups(fast) == [("exp_0",), ("sin_0",)]


def test_a_filter_that_keeps_nothing_is_a_reason():
    backend = backend_for("exp", keeps=lambda node: False)
    fast = check_fusion(torch.exp, torch.randn(3), expect={"exp": 1}, backend=backend)
    assert [x.reason for x in fast.report().declined] == ["the selector's filter kept no node"]


def test_two_groups_of_one_pass_make_no_cycle():
    def model(x):
        a, b = x.exp(), x.sin()
        return a + b, a * b

    family = {"exp": 0, "add": 0, "sin": 1, "mul": 1}
    fb.register_backend("TEST", [Connected(lambda a, b: family[a.op] == family[b.op])])
    fast = check_fusion(model, torch.randn(3), expect={"sg_group": 3}, backend="TEST")
    assert groups(fast) == [("sin_0",), ("exp_0", "add_0"), ("mul_0",)]


def test_a_cycle_that_leaves_a_node_out_is_its_reason():
    class FromExp(Connected):
        def create_selector(self):
            selector = super().create_selector()
            selector.select = lambda node: node.op == "exp"
            return selector

    fb.register_backend("TEST", [FromExp(lambda _, node: node.op == "add")])
    fast = check_fusion(
        lambda x: (y := x.exp()) + y.cos(), torch.randn(3), expect={"add": 1}, backend="TEST"
    )
    (declined,) = fast.report().declined
    assert (declined.node, declined.reason) == ("add_0", "fusing it with exp_0 would make a cycle")


def test_duplicate_edges_merge_and_every_value_read_outside_is_kept():
    def model(x):
        y = x + x
        z = y.exp()
        return z, y.cos(), z, x, z, torch.ones(2), y

    fast = check_fusion(
        model, torch.randn(3), expect={"sg_group": 1}, backend=backend_for("add", "exp")
    )
    fused = fast.symbol.nodes[0]
    assert [node.name for node in fused.inputs] == ["x"]
    assert [node.op for node in fused.subgraph.outputs] == ["add", "exp"]


def test_a_node_with_several_results_is_not_parted_from_them():
    fast = check_fusion(
        lambda x: x.cummax(-1).values.exp(),
        torch.randn(5),
        expect={"sg_group": 0},
        torch_ops=["aten.cummax.default"],
        backend=backend_for("aten.cummax.default"),
    )
    assert "from its results" in fast.report().declined[0].reason


def test_a_later_pattern_can_take_fused_nodes_in():
    first = Connected(lambda _, node: node.op in ("exp", "sin"))
    second = Connected(lambda _, node: node.op in ("sg_group", "getitem", "cos"))
    fb.register_backend("TEST", [first, second])

    def model(x):
        y = x.exp()
        return y.sin().cos(), y

    fast = check_fusion(model, torch.randn(3), expect={"sg_group": 1, "cos": 0}, backend="TEST")
    assert fast.symbol.nodes[0].name == "sg_group_0"
    assert fast.symbol.get_backend_symbol("NONE").op_counts() == {"exp": 1, "sin": 1, "cos": 1}


def test_a_reason_given_for_a_neighbour_reaches_the_report():
    def takes(node, other):
        require(other.op != "sin", "sines are not wanted")
        return other.op == "exp"

    fb.register_backend("TEST", [Connected(takes)])
    report = fb.capture(lambda x: x.exp().sin(), torch.randn(3)).get_backend_symbol("TEST").report()
    assert report.to_dict()["declined"] == [
        {"node": "sin_0", "pattern": "group", "reason": "sines are not wanted"}
    ]
    assert "sin_0 (group): sines are not wanted" in str(report)


def random_graph(generator, size):
    x = placeholder("x", "float32", (2,))
    values = [x]
    for _ in range(size):
        near = values[-generator.choice([3, 8, len(values)]) :]
        op = generator.choice(["sin", "cos", "add", "mul", "sub"])
        values.append(apply(op, *generator.choices(near, k=1 if op in ("sin", "cos") else 2)))
    return number_nodes(Graph([x], [values[-1], *generator.choices(values, k=5)]))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(4))
def test_random_selectors_on_random_graphs_keep_the_values(seed):
    fused_any = 0
    for trial in range(100):
        generator = random.Random(1000 * seed + trial)
        graph = random_graph(generator, 60)
        colours = {node.name: generator.randrange(3) for node in graph.nodes}
        dropped = {node.name for node in graph.nodes if generator.random() < 0.1}
        pattern = Connected(
            lambda a, b, colours=colours: colours[a.name] == colours[b.name],
            lambda node, dropped=dropped: node.name not in dropped,
        )
        fused, _ = partition(graph, pattern)
        x = [torch.tensor([0.3, -0.7])]
        torch.testing.assert_close(
            run_graph(fused, x, {}), run_graph(graph, x, {}), rtol=0, atol=0, equal_nan=True
        )
        assert str(partition(graph, pattern)[0]) == str(fused)
        fused_any += sum(len(node.subgraph.nodes) > 1 for node in fused.nodes if node.subgraph)
    assert fused_any > 300


def lines_run(function):
    """A measure of work that, unlike time, does not vary."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("shape", ["chain", "ladder", "fan"])
def test_the_work_is_near_linear_in_the_size_of_the_graph(shape):
    def work(size):
        x = node = placeholder("x", "float32", (2,))
        firsts = []
        for _ in range(size):
            node = apply("exp", x if shape == "fan" else node)
            firsts.append(node)
            node = apply("cos", apply("sin", node)) if shape == "chain" else node
        # In the ladder each match has one node early in the graph and one late.
        seconds = firsts[-1:] if shape == "chain" else [apply("sin", first) for first in firsts]
        graph = number_nodes(
            Graph([x], [apply("concat", *seconds, shape=[2 * len(seconds)], axis=0)])
        )
        pattern = Connected(lambda a, b: a.op == "exp" and (a is b or b.op == "sin"))
        assert partition(graph, pattern)[0].op_counts()["sg_group"] == size
        return lines_run(lambda: partition(graph, pattern))

    assert work(400) < 12 * work(40)
