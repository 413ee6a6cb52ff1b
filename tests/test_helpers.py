"""Tests can fail only if their weights let a fault show."""

import pytest
import torch
from torch import nn

from tests.helpers import randomise


def without_the_batch_norm():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    return model, lambda x: (model(x) - model[0](x)).abs().max()


def with_another_table():
    tables = nn.ModuleList([nn.Embedding(5, 8), nn.Embedding(5, 8)])
    for table in tables:
        nn.init.normal_(table.weight, std=1e-5)
    return tables, lambda x: (tables[0].weight - tables[1].weight).abs().max()


def with_doubled_logits():
    layer = nn.Linear(8, 1)
    nn.init.constant_(layer.bias, 30)
    return layer, lambda x: (layer(x).sigmoid() - (2 * layer(x)).sigmoid()).abs().max()


@pytest.mark.parametrize("fault", [without_the_batch_norm, with_another_table, with_doubled_logits])
def test_a_fault_that_a_fresh_model_hides_shows_once_it_is_randomised(fault):
    (model, error), x = fault(), torch.randn(16, 8)
    assert error(x) < 1e-4
    randomise(model)
    assert error(x) > 1e-2
