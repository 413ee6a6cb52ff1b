import copy
import pickle

import numpy as np
import pytest

from fusion_backend.graph import Dim, Graph
from fusion_backend.graph.build import apply, constant, derived, permute, placeholder, reshape

X = placeholder("x", "float32", (Dim("d0"), 4))


def test_a_graph_holds_what_its_outputs_need_in_the_order_of_making():
    first, dead, second = apply("exp", X), apply("sin", X), apply("cos", X)
    total = apply("add", second, first)
    graph = Graph([X], [total])
    assert graph.nodes == (first, second, total)
    assert graph.readers(X) == (first, second)
    assert graph.readers(dead) == ()


def test_a_graph_refuses_an_input_that_is_not_its_own():
    with pytest.raises(ValueError, match="reads 'x'"):
        Graph([], [apply("exp", X)])


def test_nothing_of_a_node_can_be_changed():
    node = apply("softmax", X, axis=1)
    with pytest.raises(AttributeError):
        node.op = "exp"
    with pytest.raises(TypeError):
        node.attrs["axis"] = 0
    with pytest.raises(ValueError, match="read-only"):
        constant(np.ones(3)).value[0] = 2


def test_inputs_are_read_by_name():
    weight = constant(np.ones((2, 4), np.float32))
    layer = apply("linear", X, weight, None, shape=(Dim("d0"), 2))
    assert layer.input("weight") is weight
    assert layer.optional_input("bias") is None
    with pytest.raises(KeyError, match="takes no input 'wieght'"):
        layer.optional_input("wieght")


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("rellu", [X], {}, "has no 'rellu'"),
        ("softmax", [X], {"dim": 1}, "takes the attributes"),
        ("layer_norm", [X, None, X], {"rank": 1, "eps": 0}, "no gap"),
        ("relu", [X, X], {}, "takes the inputs"),
        ("add", [X], {}, "takes the inputs"),
    ],
)
def test_apply_checks_the_op_table(op, inputs, attrs, message):
    with pytest.raises(ValueError, match=message):
        apply(op, *inputs, **attrs)


def test_views_that_cancel_make_no_node():
    assert permute(permute(X, [1, 0]), [1, 0]) is X
    assert reshape(reshape(X, [Dim("d0"), 2, 2]), X.shape) is X


def test_a_derived_constant_is_computed_when_it_is_read():
    doubled = derived(np.add, *[constant([1.0, 2.0], "float32")] * 2, shape=(2,))
    assert pickle.loads(pickle.dumps(doubled)).value.tolist() == [2, 4]
    with pytest.raises(ValueError, match="not of shape"):
        _ = derived(np.negative, doubled, shape=(3,)).value


def test_a_long_chain_pickles_and_can_be_built_on():
    node = X
    for _ in range(5000):
        node = apply("neg", node)
    graph = Graph([X], [node])
    loaded = pickle.loads(pickle.dumps(graph))
    longer = Graph(loaded.inputs, [apply("exp", loaded.outputs[0])])
    assert [node.op for node in longer.nodes] == ["neg"] * 5000 + ["exp"]
    assert copy.deepcopy(graph) is graph
