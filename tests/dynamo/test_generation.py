"""`generate()` of transformers, with the model's `forward` compiled."""

import copy

import pytest
import torch
import transformers as hf

from fusion_backend.dynamo import compiled
from tests.helpers import LIBRARY, randomise

TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, **TOKENS)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(decoder_start_token_id=0, **T5, **TOKENS)
    ),
}


def logits(model, ids):
    """Of each step. The first prompt is padded on the left."""
    mask = torch.ones_like(ids)
    mask[0, 0] = 0
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "return_dict_in_generate": True}
    return model.generate(ids, attention_mask=mask, output_logits=True, **options).logits


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_generation_is_eagers_and_a_new_shape_is_not_traced_again(name, monkeypatch):
    torch.compiler.reset()
    traces, trace_model = [], compiled.trace_model
    monkeypatch.setattr(compiled, "trace_model", lambda *x: traces.append(1) or trace_model(*x))
    eager = randomise(MODELS[name]())
    model, options = copy.deepcopy(eager), {"strict": LIBRARY is not None}
    model.forward = torch.compile(model.forward, backend="fusion", dynamic=True, options=options)
    counts = []
    for shape in [(1, 9), (3, 11), (1, 4), (1, 37), (2, 6), (5, 20)]:
        ids = torch.randint(2, 50, shape)
        torch.testing.assert_close(logits(model, ids), logits(eager, ids), atol=1e-4, rtol=1e-4)
        counts.append(len(traces))
    assert 0 < counts[1] == counts[-1]
