"""Python that takes another path while it is traced, or reads a tensor's values."""

import copy
import logging
import numbers

import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.eager import assert_like_eager, optimized, rows
from tests.helpers import Lambda


def defined_in(file, source, name="f"):
    exec(compile(source, file, "exec"), scope := {"torch": torch})
    return scope[name]


def allowed_lengths(function, example, lengths=range(1, 41)):
    """Those at which a call is answered. Each answer must be eager's."""
    fast, allowed = fb.optimize(function, torch.randn(2, example)), []
    for length in lengths:
        try:
            assert_like_eager(fast, function, torch.randn(3, length))
        except fb.InputError:
            continue
        allowed.append(length)
    return allowed


@pytest.mark.parametrize(
    "file", ["envs/torch/lib/layers.py", "/srv/torch/_refs/__init__.py", "/opt/torch/_ops.py"]
)
@pytest.mark.parametrize("name", ["f", "make_contiguous"])
def test_branch_in_a_folder_named_torch_limits_the_calls(file, name):
    source = f"def {name}(x):\n    return x[:, 1:].mean(1) if x.shape[1] % 4 != 0 else x.mean(1)"
    allowed = allowed_lengths(defined_in(file, source, name), 30, range(5, 13))
    assert allowed == [5, 6, 7, 9, 10, 11]


def test_branch_on_a_question_that_torch_has_asked_before():
    def special_at_eight(x):
        y = x[..., None].expand(-1, -1, 8).contiguous().view(len(x), 8, -1)
        return y * 2 if x.shape[1] == 8 else y

    assert allowed_lengths(special_at_eight, 6, range(6, 11)) == [6, 7, 9, 10]


@pytest.mark.parametrize("kind", [int, (float, int), numbers.Integral, int | None])
def test_free_size_is_an_int(kind):
    cap = defined_in("helpers.py", "def f(n, kind): return min(n, 8) if isinstance(n, kind) else n")
    assert allowed_lengths(lambda x: x.sum(1) / cap(x.shape[1], kind), 6, [1, 8, 11]) == [1, 8, 11]
    assert "isinstance" not in cap.__globals__


@pytest.mark.parametrize(
    ("change", "example", "allowed"),
    [(lambda n: min(n, 20), 6, range(1, 21)), (lambda n: max(n, 8), 12, range(8, 41))],
)
def test_path_for_plain_ints_alone_is_found_at_other_sizes(change, example, allowed):
    def scaled(x):
        return x.sum(1) / (change(n) if type(n := x.shape[1]) is int else n)

    assert allowed_lengths(scaled, example) == list(allowed)


def test_path_that_begins_far_from_the_example_is_refused():
    def scaled(x):
        return x * 2 if type(x.shape[1]) is int and x.shape[1] > 512 else x + 0

    assert allowed_lengths(scaled, 6, [5, 30, 513]) == [5, 30]


def swallowing_key(n):
    try:
        return {32: 5.0}[n]
    except Exception:
        return 1.0


@pytest.mark.parametrize(
    "factor",
    [
        lambda n: {"32": 5.0}.get(str(n), 1.0),
        lambda n: {"scale_32": 5.0}.get(f"scale_{n}", 1.0),
        lambda n: {"032": 5.0}.get(f"{n:03d}", 1.0),
        lambda n: {"(32,)": 5.0}.get(repr((n,)), 1.0),
        lambda n: {32: 5.0}.get(n, 1.0),
        swallowing_key,
    ],
)
@pytest.mark.parametrize("example", [30, 32])
def test_size_as_text_or_as_a_key_is_fixed(factor, example):
    assert allowed_lengths(lambda x: x * factor(x.shape[1]), example) == [example]


def test_size_in_a_message_or_in_an_optional_cache_stays_free():
    def checked(x):
        torch._assert(x.dim() == 2, f"expected a matrix, not {x.shape}")
        logging.getLogger(__name__).debug(f"{x.shape[1]:4d}")
        try:
            hash(x.shape)
        except TypeError:
            return x + 1
        return x + 1

    assert allowed_lengths(checked, 6, [1, 9]) == [1, 9]


def inside_try(read):
    def forward(x):
        try:
            return x / 255 if read(x) else x + 0
        except Exception:
            return x + 0

    return forward


def unless_traced(read):
    return lambda x: x / 255 if not torch.compiler.is_compiling() and read(x) else x + 0


@pytest.mark.sampled(3)
@pytest.mark.parametrize("hide", [inside_try, unless_traced])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.max() > 10,
        lambda x: x.max() > 1e12,
        lambda x: x.max().item() > 1e12,
        lambda x: max(x.flatten().tolist()) > 1e12,
        lambda x: (x.numpy() > 1e12).any(),
        lambda x: torch.equal(x, x.round()),
        lambda x: x.isnan().any(),
    ],
)
def test_value_that_eager_alone_reads_is_refused(hide, read):
    with pytest.raises(fb.CaptureError, match=r"reads into Python at .*test_python_paths.py, line"):
        fb.capture(hide(read), torch.randn(4, 8))


def test_value_that_only_chooses_a_short_cut_or_checks_the_input_is_no_fault():
    def masked(x, mask):
        if not torch.compiler.is_compiling():
            if x.abs().max() > 1e6:
                raise ValueError("not normalised")
            if mask.all():
                return x + 0
        return x * mask

    ones, holes = torch.ones(3, 4, dtype=torch.bool), torch.eye(3, 4, dtype=torch.bool)
    optimized(masked, (torch.randn(3, 4), ones), (torch.randn(3, 4), holes))
    optimized(masked, (torch.randn(3, 4), holes), (torch.randn(3, 4), ones))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, t, n: x * float(t),
        lambda x, t, n: x * t.exp().clamp(max=100).item(),
        lambda x, t, n: x[:, : int(n.max())],
        lambda x, t, n: x + 1 if t > 1 else x - 1,
        lambda x, t, n: x.relu() if n.any() else x,
        lambda x, t, n: sum(x * k for k in n.tolist()),
        lambda x, t, n: sum(x * k for k in range(n[1])),
        lambda x, t, n: x * float(t.data.numpy()),
        lambda x, t, n: x if torch.equal(n, n.flip(0)) else -x,
    ],
)
def test_number_from_a_weight_is_a_constant(forward):
    model = Lambda(forward, torch.tensor(1.7), torch.tensor([1, 3]))
    model.part_0 = nn.Parameter(model.part_0)
    assert not optimized(model, *rows(3, 5)).report().torch_ops


def test_list_from_an_input_stays_in_the_graph():
    calls = [(torch.randn(5), torch.tensor(counts)) for counts in ([2, 3], [4, 1])]
    optimized(lambda x, counts: x.split(counts.tolist())[0] * 2, *calls)


def test_number_from_an_input_is_no_constant_beside_one_from_a_weight():
    model = Lambda(lambda x, t: x * float(t) * x.max().item(), torch.tensor(1.7))
    optimized(model, *rows(3, 5))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, count: (x * 2 if count > 1 else x + 0, count.add_(1))[0],
        lambda x, count: x * 2 if count.add_(1) > 1 else x + 0,
        lambda x, count: x * 2 if torch.arange(len(x)).sum() + count > 9 else x + 0,
        lambda x, count: x * 2 if torch.rand(()) + count > 0.5 else x + 0,
    ],
    ids=["changed later", "changed before", "a size", "random"],
)
def test_branch_on_what_may_change_is_refused(forward):
    with pytest.raises(fb.CaptureError, match="branches on the values"):
        fb.capture(Lambda(forward, torch.tensor(0)), torch.randn(3, 4))


def clip_by_assignment(x, fc):
    fc.weight.data = fc.weight.data.clamp(-0.1, 0.1)
    return fc(x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, fc: fc(x.data),
        lambda x, fc: x @ fc.weight.data.T,
        lambda x, fc: fc(x).data.relu_() + fc(x).data.new(x.size(0), 3).zero_(),
        lambda x, fc: fc(x) + fc.bias.data.mul_(0.5),
        clip_by_assignment,
    ],
)
def test_data_attribute(forward):
    model = Lambda(forward, nn.Linear(4, 3))
    twin = copy.deepcopy(model)
    fast = fb.optimize(model, torch.randn(2, 4))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    for x in rows(2, 5):
        assert_like_eager(fast, twin, x)
