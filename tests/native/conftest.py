import pytest
import torch

from fusion_backend import native


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=native.available_isas())
def isa(request):
    before = native.isa()
    native.set_isa(request.param)
    yield request.param
    native.set_isa(before)


@pytest.fixture(params=[1, 2], ids="threads={}".format)
def threads(request, isa):
    """A test that takes this runs on every instruction set too."""
    return request.param
