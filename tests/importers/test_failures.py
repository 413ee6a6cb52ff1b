"""A failed capture says where, why and what to do, and says it once."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend as fb


def branching(x):
    return x if x.sum() > 0 else -x


def through_numpy(x):
    return torch.from_numpy(x.numpy() * 2)


def broken(x):
    return x @ x


class Dropping(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5)


@pytest.mark.parametrize(
    ("function", "way_out"),
    [
        (branching, "torch.where"),
        (through_numpy, "Compute that in torch"),
        (broken, "fails on the example"),
        (Dropping().forward, "model.eval()"),
    ],
)
def test_error_names_the_line_and_nothing_else_is_printed(function, way_out, capfd, caplog):
    with pytest.raises(fb.CaptureError) as raised:
        fb.capture(function, torch.randn(3, 4))
    assert f"{__file__}, line {function.__code__.co_firstlineno + 1} (`return" in str(raised.value)
    assert way_out in str(raised.value)
    assert len(str(raised.value)) < 600
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.levelname != "DEBUG"]


SAVERS = {
    "TorchScript file": lambda model, path: torch.jit.script(model).save(path),
    "torch.save, and holds weights": lambda model, path: torch.save(model.state_dict(), path),
    "torch.save, and holds": lambda model, path: torch.save(model, path),
    "torch.save": lambda x, path: torch.save(x, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("kind", SAVERS)
def test_other_files_of_torch_are_called_what_they_are(kind, tmp_path):
    from fusion_backend.cli import models

    SAVERS[kind](nn.Linear(2, 2), path := str(tmp_path / "model.pt"))
    openers = (fb.optimize, fb.load, lambda x: models.open_model(x, {}))
    for opener in (*openers, lambda x: models.capture(x, {})):
        with pytest.raises(fb.FusionError, match=kind):
            opener(path)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_module_is_called_so():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)).eval())
    with pytest.raises(fb.CaptureError, match=r"0 \(Linear\) is already quantized.*'int8'"):
        fb.capture(model, torch.randn(2, 4))


def test_module_that_is_merely_ready_for_quantizing_is_captured():
    adder = torch.ao.nn.quantized.FloatFunctional()
    assert fb.capture(lambda x: adder.add(x, x), torch.randn(2, 4)).op_counts() == {"add": 1}


def test_error_inside_this_package_names_the_models_line():
    fast = fb.optimize(torch.relu, torch.randn(2, 4))
    with pytest.raises(fb.CaptureError, match="fused already") as raised:
        fb.capture(lambda x: fast(x) + 1, torch.randn(2, 4))
    assert f" at {__file__}, line " in str(raised.value)
