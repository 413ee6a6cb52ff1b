"""Programs that were exported elsewhere, in memory and in .pt2 files."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fusion_backend as fb
from tests.eager import assert_like_eager, rows
from tests.helpers import Lambda, randomise


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6)
        self.register_buffer("shift", torch.randn(6), persistent=False)
        self.scale = torch.randn(6)

    def forward(self, x, extras, *, power=2):
        y = self.norm(self.fc(x)).relu_() * self.scale + self.shift
        return {"y": y**power + extras["bias"], "rest": (None, x.shape[0], 7)}


@pytest.fixture(params=["in memory", "file", "decomposed file"])
def deliver(request, tmp_path):
    def deliver(program):
        if request.param == "in memory":
            return program
        if request.param == "decomposed file":
            program = program.run_decompositions()
        torch.export.save(program, tmp_path / "model.pt2")
        return tmp_path / "model.pt2"

    return deliver


def test_program_is_called_like_its_model(deliver):
    model, extras = randomise(Model()), {"bias": torch.randn(6)}
    shapes = {"x": {0: Dim("batch", max=50)}, "extras": {"bias": None}, "power": None}
    example = (torch.randn(3, 4), extras)
    fast = fb.optimize(
        deliver(torch.export.export(model, example, {"power": 3}, dynamic_shapes=shapes))
    )
    assert fast.symbol.op_counts()["sg_onednn_fully_connected"] == 1
    assert [spec.name for spec in fast.inputs] == ["x", "extras.bias"]
    for x in rows(1, 50):
        assert_like_eager(fast, model, x, extras, power=3)
    assert_like_eager(fast, model, power=3, extras=extras, x=torch.randn(2, 4))
    with pytest.raises(fb.InputError, match="size 51; expected from 0 to 50"):
        fast(torch.randn(51, 4), extras, power=3)
    with pytest.raises(fb.InputError, match="'power' is 2"):
        fast(*example, power=2)


@pytest.mark.parametrize(
    ("condition", "allowed", "refused"),
    [(lambda n: n % 3 == 0, 9, 7), (lambda n: n > 4, 5, 4), (lambda n: n != 5, 4, 5)],
)
def test_guards_are_kept(deliver, condition, allowed, refused):
    model = Lambda(lambda x: x + 1 if condition(x.shape[0]) else x)
    program = torch.export.export(model, (torch.randn(6, 4),), dynamic_shapes=(({0: Dim.AUTO},),))
    fast = fb.optimize(deliver(program))
    assert_like_eager(fast, model, torch.randn(allowed, 4))
    with pytest.raises(fb.InputError, match=f"dimension 0 has size {refused}"):
        fast(torch.randn(refused, 4))


def test_shapes_that_depend_on_data_and_changed_inputs(deliver):
    model = Lambda(lambda x: x.mul_(2)[x > 0] + 1)
    program = torch.export.export(model, (torch.randn(6, 4),), dynamic_shapes=(({0: Dim.AUTO},),))
    assert_like_eager(fb.optimize(deliver(program)), model, torch.randn(3, 4))


class Namesakes(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change
        self.register_buffer("total", torch.ones(2, 4))

    def forward(self, total):
        self.change(total, self.total)
        return total * self.total


@pytest.mark.parametrize("change", [lambda x, held: x.add_(held), lambda x, held: held.add_(x)])
def test_argument_and_buffer_may_have_one_name(change):
    fast = fb.optimize(torch.export.export(Namesakes(change), (torch.zeros(2, 4),)))
    model = Namesakes(change)
    for x in rows(2, 2):
        assert_like_eager(fast, model, x)


@pytest.mark.parametrize("squeeze", [torch.squeeze, torch.squeeze_copy, torch.Tensor.squeeze_])
def test_squeeze_refuses_the_size_that_would_change_the_rank(squeeze):
    model = Lambda(lambda x: squeeze(x * 2))
    program = torch.export.export(model, (torch.randn(6, 1),), dynamic_shapes=(({0: Dim.AUTO},),))
    fast = fb.optimize(program)
    assert_like_eager(fast, model, torch.randn(3, 1))
    with pytest.raises(fb.InputError, match="has size 1"):
        fast(torch.randn(1, 1))


def test_strict_export_and_its_module():
    model = randomise(nn.Sequential(nn.Linear(4, 3), nn.ReLU()))
    program = torch.export.export(model, (torch.randn(2, 4),), strict=True)
    assert_like_eager(fb.optimize(program), model, torch.randn(2, 4))
    assert_like_eager(fb.optimize(program.module(), torch.randn(2, 4)), model, torch.randn(2, 4))
    with pytest.raises(fb.CaptureError, match="its own dynamic_shapes"):
        fb.capture(program, dynamic_shapes={})


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)])
def test_program_in_training_mode(layer):
    with pytest.raises(fb.CaptureError, match=r"eval\(\)"):
        fb.capture(torch.export.export(layer, (torch.randn(3, 4),)))


@pytest.mark.parametrize("content", [None, b"", b"no archive"])
def test_file_that_is_missing_or_damaged(tmp_path, content):
    path = tmp_path / "model.pt2"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(fb.CaptureError, match=r"cannot read .*model\.pt2"):
        fb.capture(str(path))
