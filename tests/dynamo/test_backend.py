"""`torch.compile(model, backend="fusion")`."""

import gc
import logging
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.dynamo import compiled as compiled_graph
from fusion_backend.dynamo import template
from tests.eager import assert_like_eager, assert_same, rows
from tests.helpers import Lambda, randomise

FC = "sg_onednn_fully_connected"


@pytest.fixture(autouse=True)
def log(caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    compiled_graph._warn_of_gradients.cache_clear()
    caplog.set_level(logging.DEBUG, "fusion_backend")
    with torch.no_grad():
        yield Log(caplog)


class Log:
    def __init__(self, caplog):
        self._caplog = caplog

    def count(self, text):
        return sum(text in message for message in self._caplog.messages)

    @property
    def bindings(self):
        return self.count("torch.compile bound")

    @property
    def fallbacks(self):
        return [message for message in self._caplog.messages if "runs in torch" in message]


def fused(model, **arguments):
    return torch.compile(model, backend="fusion", **arguments)


def tower(seed=0):
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2)
    return randomise(nn.Sequential(*layers), seed)


@pytest.mark.slow
def test_entry_point_needs_no_import(monkeypatch):
    monkeypatch.setenv("FUSION_SUBGRAPH_VERBOSE", "1")
    script = """if True:
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.ReLU()).requires_grad_(False)
        x = torch.randn(3, 4)
        torch.testing.assert_close(torch.compile(model, backend="fusion")(x), model(x))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"fused {FC}_0" in done.stderr


@pytest.mark.parametrize(("dynamic", "bindings"), [(None, 3), (True, 2)])
def test_sizes_vary_without_a_binding_for_each(log, dynamic, bindings):
    model = tower()
    fast = fused(model, dynamic=dynamic)
    for x in rows(3, 5, 9, 1, 64, 3):
        assert_like_eager(fast, model, x)
    assert (log.bindings, log.count(f"fused {FC}"), log.fallbacks) == (bindings, 2 * bindings, [])


def test_backend_comes_from_options_or_the_environment(log, monkeypatch):
    model, x = tower(), torch.randn(2, 4)
    monkeypatch.setenv("FUSION_SUBGRAPH_BACKEND", "NONE")
    assert_like_eager(fused(model), model, x)
    assert (log.bindings, log.count(f"fused {FC}")) == (1, 0)
    assert_like_eager(fused(model, options={"backend": "onednn"}), model, x)
    assert log.count(f"fused {FC}") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"backend": "ONEDN"}}, "Did you mean ONEDNN"),
        ({"options": {"thread": 1}}, "Did you mean threads"),
        ({"mode": "max-autotune"}, "takes options"),
    ],
)
def test_wrong_options_raise(arguments, message):
    with pytest.raises(Exception, match=message):
        fused(tower(), **arguments)(torch.randn(2, 4))


def test_each_instance_uses_its_own_weights(log):
    models, x = [tower(seed) for seed in range(5)], torch.randn(2, 4)
    for model in models * 2:
        assert_like_eager(fused(model), model, x)
    assert (log.bindings, log.fallbacks) == (5, [])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(tower(1).state_dict()),
        lambda model: model.load_state_dict(tower(1).state_dict(), assign=True),
        lambda model: model[0].weight[:, 1].add_(2),
        lambda model: model[1].running_mean.add_(1),
        lambda model: setattr(model[3].bias, "data", torch.randn(2)),
        lambda model: model.train()(torch.randn(9, 4)) is model.eval(),
    ],
    ids=["load", "assign", "in place", "buffer", "new data", "statistics"],
)
def test_call_follows_a_change_of_weights(log, change):
    model, x = tower(), torch.randn(2, 4)
    fast = fused(model)
    before = fast(x)
    change(model)
    assert not torch.allclose(model(x), before)
    assert_like_eager(fast, model, x)
    assert_like_eager(fast, model, x)
    assert (log.bindings, log.fallbacks) == (2, [])


def test_edit_through_data_is_seen_after_the_next_counted_one(log):
    """Torch counts no edit through `.data`, which is a documented limit."""
    model, x = tower(), torch.randn(2, 4)
    fast = fused(model)
    before = fast(x)
    model[0].weight.data.mul_(2)
    assert torch.equal(fast(x), before)
    model[0].weight.mul_(1)
    assert not torch.allclose(model(x), before)
    assert_like_eager(fast, model, x)


def test_new_weight_at_the_address_and_version_of_an_old_one(log):
    """As when the allocator gives a new model the memory of one that was dropped."""
    model, x, memory = tower(), torch.randn(2, 4), torch.empty(2).numpy()
    fast, biases = fused(model), []
    for value in (1, 2):
        memory[:] = value
        model[3].bias = nn.Parameter(torch.from_numpy(memory))
        biases.append(model[3].bias)
        assert_like_eager(fast, model, x)
    assert len({(bias.data_ptr(), bias._version) for bias in biases}) == 1
    assert (log.bindings, log.fallbacks) == (2, [])


def test_weights_that_keep_changing_are_bound_once_they_settle(log):
    model, x = tower(), torch.randn(2, 4)
    fast = fused(model)
    for _ in range(10):
        model[3].bias.add_(1)
        assert_like_eager(fast, model, x)
    assert log.bindings == template._MAX_WASTED
    assert log.count("change from call to call") == 1
    assert_like_eager(fast, model, x)
    assert log.bindings == template._MAX_WASTED + 1


@pytest.mark.parametrize("after_a_normal_model", [False, True])
def test_weights_made_in_inference_mode(after_a_normal_model):
    x, normal = torch.randn(2, 4), tower()
    with torch.inference_mode():
        if after_a_normal_model:
            assert_like_eager(fused(normal), normal, x)
        model = tower(1)
        fast = fused(model)
        assert_like_eager(fast, model, x)
        model.load_state_dict(tower(2).state_dict())
        assert_like_eager(fast, model, x)


def test_neither_a_dead_model_nor_its_copy_is_kept():
    def live_copies():
        gc.collect()
        return sum(type(x) is fb.FusedModel for x in gc.get_objects())

    model, x, before = tower(), torch.randn(2, 4), live_copies()
    fast = fused(model)
    fast(x)
    model.load_state_dict(tower(1).state_dict())
    fast(x)
    assert live_copies() == before + 1
    weight = weakref.ref(model[0].weight)
    del model, fast
    assert live_copies() == before
    assert weight() is None


def test_gradients_come_from_torch_with_one_warning(log):
    model, x = tower(), torch.randn(3, 4)
    fast = fused(model)
    with torch.enable_grad():
        fast(torch.randn(5, 4))
        ours, theirs = (torch.autograd.grad(f(x).sum(), model[0].weight) for f in (fast, model))
    assert_same(ours, theirs)
    assert (len(log.fallbacks), log.count("needs gradients"), log.bindings) == (1, 1, 0)
    assert_like_eager(fast, model, x)
    assert log.bindings == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_model_that_switches_gradients_off_itself_is_fused(log, mode):
    def function(x, inner):
        with mode():
            return inner(x)

    model, x = Lambda(function, tower()), torch.randn(3, 4)
    with torch.enable_grad():
        assert_same(fused(model)(x), model(x))
        assert torch.is_grad_enabled()
    assert (log.bindings, log.fallbacks) == (1, [])


def test_graph_breaks_with_sizes_passed_across(log):
    def function(x, a, b):
        y, count = a(x).relu(), x.shape[0] * 2
        total = y.sum(0)
        if total.sum() > 0:
            return b(total).expand(count, 2) + torch.arange(count)[:, None], count + 1
        return y, count

    model = randomise(Lambda(function, nn.Linear(4, 4), nn.Linear(4, 2)))
    fast = fused(model, dynamic=True)
    for x in rows(3, 5, 8):
        assert_like_eager(fast, model, x)
    assert (log.bindings, log.count(f"fused {FC}"), log.fallbacks) == (2, 2, [])


def test_numbers_that_vary():
    def function(x, count, scale):
        return (x + count) * scale

    fast = fused(function, dynamic=True)
    for count, scale in [(3, 0.5), (7, 0.5), (0, 0.5), (1, 0.5), (-4, 0.5), (7, 2.5), (2, 0.5)]:
        assert_like_eager(fast, function, torch.randn(3, 4), count, scale)


def test_zeros_of_two_signs_are_two_floats():
    def function(x, scale):
        return 1 / (x * scale)

    fast = fused(function, dynamic=True)
    for scale in (2.0, 0.0, -0.0):
        assert_like_eager(fast, function, torch.ones(3, 4), scale)


def layout(tensors):
    """Strides, offsets, and which of the tensors share their memory."""
    memory = [x.untyped_storage().data_ptr() for x in tensors]
    return [(x.stride(), x.storage_offset(), memory.index(m)) for x, m in zip(tensors, memory)]  # noqa: B905


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eagers_strides_and_aliases(log, dynamic):
    def function(x, fc):
        y = fc(x).relu_()
        z = y.t() * 2
        return x, x[1:], y, y, y.t(), *y.split(2, 1), z, z[0].expand(2, -1), fc(x), fc.weight.t()

    model = randomise(Lambda(function, nn.Linear(4, 4)))
    fast = fused(model, dynamic=dynamic)
    for x in rows(3, 5):
        ours, theirs = fast(x), model(x)
        assert_same(ours, theirs)
        assert layout([*ours, model.part_0.weight]) == layout([*theirs, model.part_0.weight])
    assert log.bindings
    assert not log.fallbacks


def test_channels_last_stays_so(log):
    model = randomise(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()))
    x = torch.randn(2, 3, 6, 5).contiguous(memory_format=torch.channels_last)
    ours, theirs = fused(model)(x), model(x)
    assert_same(ours, theirs)
    assert (ours.stride(), log.fallbacks) == (theirs.stride(), [])


def test_changes_to_inputs_and_buffers(log):
    def function(x, fc, total):
        total.add_(x.sum(0))
        x[:, 0] = 1
        return fc(x) + total

    ours, theirs = (randomise(Lambda(function, nn.Linear(4, 4), torch.zeros(4))) for _ in "ab")
    fast = fused(ours)
    for x in rows(3, 3, 3):
        assert_like_eager(fast, theirs, x)
    assert_same(ours.part_1, theirs.part_1)
    assert (log.bindings, log.fallbacks) == (1, [])


def test_changed_inputs_that_overlap(log):
    def function(a, b):
        return a.add_(1) + b

    fast, ours, theirs = fused(function), torch.zeros(5), torch.zeros(5)
    assert_same(fast(ours[1:], ours[:-1]), function(theirs[1:], theirs[:-1]))
    assert_same(ours, theirs)
    assert log.count("shares memory") == 1


@pytest.mark.sampled(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function", [lambda x: x.contiguous().add_(1), lambda x: x.t().contiguous().add_(1)]
)
def test_change_that_depends_on_the_inputs_strides(function, mode):
    with mode():
        assert_like_eager(fused(function), function, torch.randn(3, 4).t())


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout()), "training mode"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), "training mode"),
        (lambda: Lambda(lambda x: (x + 1).unsqueeze_(0)), "unsqueeze_"),
        (lambda: Lambda(lambda x: torch.vmap(torch.dot)(x, x)), "vmap"),
    ],
)
def test_graph_that_cannot_be_captured_runs_in_torch(log, make, reason):
    ours, theirs = make(), make()
    ours.load_state_dict(theirs.state_dict())
    fast = fused(ours.requires_grad_(False))
    for x in rows(3, 3):
        assert_like_eager(fast, theirs, x)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert (len(log.fallbacks), log.count(reason)) == (1, 1)
    with pytest.raises(fb.FusionError, match=f"strict is on.*{reason}"):
        fused(ours, options={"strict": True})(torch.randn(3, 4))


def test_autocast_gives_eagers_dtype(log):
    model, x = tower(), torch.randn(3, 4)
    fast = fused(model)
    assert_like_eager(fast, model, x)
    with torch.autocast("cpu"):
        assert_like_eager(fast, model, x)
    assert (log.bindings, log.count("autocast is on")) == (1, 1)


def test_bad_id_in_the_first_call_does_not_spoil_the_next(log):
    model = randomise(Lambda(lambda ids, table: table(ids) + 1, nn.Embedding(5, 4)))
    fast = fused(model)
    for _ in range(2):
        with pytest.raises(IndexError):
            fast(torch.tensor([1, 5]))
        assert_like_eager(fast, model, torch.tensor([1, 4]))
    assert (log.bindings, log.fallbacks) == (1, [])


def test_threads_share_one_binding(log):
    model, inputs = tower().requires_grad_(False), rows(*[3] * 16)
    fast = fused(model)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fast, inputs))
    assert_same(results, [model(x) for x in inputs])
    assert not log.fallbacks


@pytest.mark.parametrize("exclude", [[], ["3"]])
def test_precision_and_exclude_mean_what_they_do_to_optimize(exclude, log):
    model, x = tower(), torch.randn(5, 4)
    options = {"precision": "bfloat16", "exclude": exclude}
    result = fused(model, options=options)(x)
    assert not log.fallbacks
    assert_same(result, fb.optimize(model, x, **options)(x))
    assert not torch.allclose(result, model(x), atol=1e-5)


def test_int8_finds_its_scales_at_run_time():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU()).eval(), torch.randn(5, 32)
    with torch.no_grad():
        actual = torch.compile(model, backend="fusion", options={"precision": "int8"})(x)
        assert 1e-4 < (actual - model(x)).norm() / model(x).norm() < 0.03
