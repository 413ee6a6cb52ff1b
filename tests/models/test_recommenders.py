import pytest
import torch

from tests.models import recommenders
from tests.models.tools import ATTENTION, FC, LOOKUPS, SIZES, check_model


def test_dlrm():
    check_model(*recommenders.dlrm(), {LOOKUPS: 1, "sg_dot_interaction": 1, FC: 4, "relu": 0})


RECHUB = {
    "WideDeep": {LOOKUPS: 1, FC: 4},
    "DeepFM": {LOOKUPS: 1, FC: 4, "sg_factorization_machine": 1},
    "DCN": {LOOKUPS: 1, FC: 3, "sg_cross_layers": 1},
    "DCNv2": {LOOKUPS: 1},
    "AutoInt": {ATTENTION: 2},
    "FiBiNet": {LOOKUPS: 1},
    "AFM": {LOOKUPS: 1},
    "EDCN": {LOOKUPS: 1},
    "DIN": {"sg_masked_pooling": 1},
    "DSSM": {"sg_padded_embedding_bag": 1, "sg_l2_normalize": 2},
    "MMOE": {"sg_padded_embedding_bag": 1},
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", RECHUB)
def test_rechub(name):
    sizes = SIZES[1:] if name == "DCNv2" else SIZES  # which itself fails on a batch of 1
    check_model(*recommenders.rechub(name), {**RECHUB[name], "linear": 0, "batch_norm": 0}, sizes)


@pytest.mark.parametrize("name", ["WideDeep", "DeepFM"])
def test_rechub_unchanged(name):
    wrapped, inputs = recommenders.rechub(name)
    check_model(wrapped.model, inputs, RECHUB[name])


def test_two_tables_swapped_would_show():
    model, inputs = recommenders.dlrm()
    fast = check_model(model, inputs, {})
    model.tables[0], model.tables[1] = model.tables[1], model.tables[0]
    example = inputs(8, 1)
    with torch.no_grad():
        assert (fast(*example) - model(*example)).abs().max() > 1e-2
