"""Small Hugging Face models, taken bare and called with what a tokenizer gives."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch

import fusion_backend as fb
from tests.eager import assert_like_eager, assert_same
from tests.helpers import randomise

transformers = pytest.importorskip("transformers")

Pooled = transformers.modeling_outputs.BaseModelOutputWithPooling
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "sits", "runs"]
SENTENCES = ["a cat sits", "a dog", "runs", "a cat runs a dog sits"]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})


@pytest.fixture(scope="module")
def tokenize(tokenizer):
    return lambda texts, kind="pt": tokenizer(texts, padding=True, return_tensors=kind)


@pytest.fixture(scope="module")
def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 20}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    return randomise(transformers.BertModel(config))


@pytest.fixture(scope="module")
def fast(bert, tokenize):
    return fb.optimize(bert, example_kwargs=tokenize(SENTENCES[:1]))


def test_bare_model_returns_its_own_class(fast, bert, tokenize):
    assert [spec.name for spec in fast.outputs] == ["last_hidden_state", "pooler_output"]
    assert_like_eager(fast, bert, **tokenize(SENTENCES))
    assert type(fast(**tokenize(SENTENCES, "np")).pooler_output) is np.ndarray
    with pytest.raises(fb.InputError, match=r"'input_ids', dimension 1 has size 32.* 20"):
        fast(**tokenize(["cat " * 30]))


def test_batch_encoding_as_one_argument_and_a_pruned_record(bert, tokenize):
    def encode(batch):
        return bert(batch.input_ids, attention_mask=batch["attention_mask"])

    fast = fb.optimize(encode, tokenize(SENTENCES[:2]), output_names=["pooler_output"])
    assert [spec.name for spec in fast.inputs] == ["batch.input_ids", "batch.attention_mask"]
    result = fast(tokenize(SENTENCES))
    assert result.last_hidden_state is None
    assert_same(result.pooler_output, encode(tokenize(SENTENCES)).pooler_output)


def test_returned_cache_goes_on_decoding_in_torch_and_fused():
    config = transformers.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2)
    model, ids = randomise(transformers.GPT2LMHeadModel(config)), torch.randint(20, (2, 8))
    with torch.no_grad():
        expected = model(ids).logits
        cache = fb.optimize(model, ids[:1, :3])(ids[:, :5]).past_key_values
        assert_same(model(ids[:, 5:], past_key_values=copy.deepcopy(cache)).logits, expected[:, 5:])

    step = fb.optimize(model, ids[:, 5:6], {"past_key_values": cache})
    for position in range(5, 8):
        result = step(ids[:, position : position + 1], past_key_values=cache)
        assert_same(result.logits[:, 0], expected[:, position])
        cache = result.past_key_values


def test_stand_in_looks_like_the_original(fast, bert, tokenize):
    module = fast.as_module()
    assert list(inspect.signature(module.forward).parameters) == list(
        inspect.signature(bert.forward).parameters
    )
    assert (module.config, module.device, module.dtype) == (bert.config, bert.device, bert.dtype)
    assert module.eval().to("cpu").float().cpu() is module
    for change in (module.half, lambda: module.to("meta")):
        with pytest.raises(fb.FusionError, match="stays on the CPU"):
            change()
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_like_eager(twin, bert, **tokenize(SENTENCES), return_dict=True)
    with pytest.raises(fb.InputError, match="return_dict"):
        module(**tokenize(SENTENCES), return_dict=False)


@pytest.mark.parametrize("extra", [{}, {"return_dict": True}])
def test_stand_in_replaces_a_sentence_transformers_encoder(
    bert, tokenizer, tokenize, tmp_path, extra
):
    library = pytest.importorskip("sentence_transformers")
    bert.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True)
    expected = model.encode(SENTENCES, batch_size=3)

    fast = fb.optimize(model[0].model, example_kwargs={**tokenize(SENTENCES[:1]), **extra})
    model[0].model = fast.as_module()
    assert not list(model.parameters())
    np.testing.assert_allclose(model.encode(SENTENCES, batch_size=3), expected, atol=1e-5)
    assert_like_eager(model[0].model, bert, **tokenize(SENTENCES))


@pytest.mark.parametrize(
    "read",
    [
        lambda given: given[0] * 2 + given[-1],
        lambda given: given[:1][0] * 2,
        lambda given: given.to_tuple()[1] * 2,
        lambda given: given.pooler_output * 2 if given.attentions is None else 0,
        lambda given: given["pooler_output"] * (2 if isinstance(given, Pooled) else 3),
    ],
)
def test_model_output_as_an_argument(read):
    def given(batch):
        return Pooled(last_hidden_state=torch.randn(batch, 4), pooler_output=torch.randn(batch, 4))

    fast = fb.optimize(read, given(2))
    assert_like_eager(fast, read, given(3))


def test_fields_that_are_read_by_position_must_keep_their_places():
    fast = fb.optimize(lambda given: given[0] * 2, Pooled(pooler_output=torch.ones(2, 4)))
    with pytest.raises(fb.InputError, match="has the key 'last_hidden_state'"):
        fast(Pooled(last_hidden_state=torch.zeros(2, 4), pooler_output=torch.ones(2, 4)))


def test_decoder_takes_its_encoders_output():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=20, **sizes))

    def call(batch, length):
        states = transformers.modeling_outputs.BaseModelOutput(torch.randn(batch, length + 2, 16))
        ids = torch.randint(20, (batch, length))
        return {"encoder_outputs": states, "decoder_input_ids": ids, "use_cache": False}

    fast = fb.optimize(model.eval(), (), call(2, 4))
    assert_like_eager(fast, model, **call(3, 7))
