import pytest
import torch

import fusion_backend as fb
from tests.helpers import Lambda


@pytest.fixture(params=[3, pytest.param(12, marks=pytest.mark.slow)])
def bert(request):
    """A narrow BERT, its inputs, and its number of layers."""
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=50, hidden_size=16, num_attention_heads=2, intermediate_size=32)
    config.num_hidden_layers = request.param
    model = Lambda(lambda ids, mask, bert: bert(ids, attention_mask=mask)[0], BertModel(config))
    inputs = (torch.ones(2, 9, dtype=torch.long), torch.ones(2, 9, dtype=torch.long))
    program = torch.export.export(model, inputs)  # fixed sizes take a third of the time
    return fb.optimize(program), inputs, request.param
