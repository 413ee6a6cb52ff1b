import pytest
import torch
import transformers as hf
from torch import nn

import fusion_backend as fb
from tests.helpers import Lambda, randomise
from tests.models.tools import ATTENTION, EMBEDDING, FC, RESIDUAL, check_model, text
from tests.models.tools import text_in_two_segments as pairs

SMALL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
NOTHING_LEFT = {"softmax": 0, "linear": 0, "gelu": 0}
ENCODER = {**NOTHING_LEFT, ATTENTION: 1, RESIDUAL: 2, EMBEDDING: 1}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_bert(attention):
    config = hf.BertConfig(**SMALL | {"num_hidden_layers": 2}, attn_implementation=attention)
    expect = {**ENCODER, ATTENTION: 2, RESIDUAL: 4, FC: 13, "sg_attention_mask": 1}
    check_model(hf.BertModel(config), pairs, expect)


def test_distilbert():
    config = hf.DistilBertConfig(vocab_size=100, dim=32, n_layers=1, n_heads=4, hidden_dim=64)
    check_model(hf.DistilBertForSequenceClassification(config), text, {**ENCODER, FC: 8})


def test_sentence_encoder():
    def encode(ids, mask, bert):
        hidden = bert(ids, mask).last_hidden_state
        mask = mask.unsqueeze(-1).expand(hidden.size()).float()
        return nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1).clamp(min=1e-9))

    model = Lambda(encode, hf.BertModel(hf.BertConfig(**SMALL)))
    expect = {**ENCODER, "sg_masked_pooling": 1, "sg_l2_normalize": 1}
    check_model(model, lambda *size: tuple(text(*size).values()), expect)


def test_gpt2():
    config = hf.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=4)
    check_model(hf.GPT2LMHeadModel(config), text, {**NOTHING_LEFT, ATTENTION: 1, FC: 5, "tanh": 0})


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_encoder(norm_first):
    def inputs(batch, length):
        padding = text(batch, length)["attention_mask"] == 0
        return {"src": torch.randn(batch, length, 32), "src_key_padding_mask": padding}

    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=norm_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)
    expect = {**NOTHING_LEFT, ATTENTION: 2, FC: 8, RESIDUAL: 0 if norm_first else 4, "relu": 0}
    check_model(model, inputs, expect)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_padded_rows_are_those_of_the_ordinary_path_where_eager_takes_the_fast_one():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = randomise(nn.TransformerEncoder(layer, 1)), torch.randn(2, 4, 8)
    padding = {"src_key_padding_mask": torch.arange(4) >= torch.tensor([[4], [2]])}
    ordinary = model(x, **padding)  # gradients turn the fast path off
    with torch.no_grad():
        assert not model(x, **padding)[1, 2:].any()
        fast = fb.optimize(model, x, padding, dynamic_shapes={})
        torch.testing.assert_close(fast(x, **padding), ordinary)


RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 32}
T5 = {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}

OTHERS = {
    "RoBERTa": (lambda: hf.RobertaModel(hf.RobertaConfig(**SMALL)), ENCODER),
    "MPNet": (lambda: hf.MPNetModel(hf.MPNetConfig(**SMALL)), ENCODER),
    "ALBERT": (lambda: hf.AlbertModel(hf.AlbertConfig(**SMALL, embedding_size=16)), ENCODER),
    "DeBERTa": (lambda: hf.DebertaV2Model(hf.DebertaV2Config(**SMALL, **RELATIVE)), ENCODER),
    "ModernBERT": (
        lambda: hf.ModernBertModel(
            hf.ModernBertConfig(
                **SMALL | {"num_hidden_layers": 2}, pad_token_id=0, local_attention=4
            )
        ),
        {**NOTHING_LEFT, ATTENTION: 2},
    ),
    "Llama": (
        lambda: hf.LlamaModel(hf.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False)),
        {**NOTHING_LEFT, ATTENTION: 1, "sg_rms_norm": 3},
    ),
    "T5": (
        lambda: hf.T5EncoderModel(hf.T5Config(**T5)),
        {**NOTHING_LEFT, ATTENTION: 1, "sg_rms_norm": 3},
    ),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", OTHERS)
def test_other_family(name):
    build, expect = OTHERS[name]
    check_model(build(), text, expect)
