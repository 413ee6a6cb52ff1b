"""A model from the hub or a folder, as a module on tokens, an example and a TextSpec.

sentence-transformers and transformers say what the model is, and their own modules are what is
captured. The tokens and the answers are held against theirs before that.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from fusion_backend.calling.definition import Definition
from fusion_backend.calling.text import CLASSIFY, EMBED, RERANK, TextSpec
from fusion_backend.errors import CaptureError, InputError
from fusion_backend.text.padding import padded
from fusion_backend.text.tokens import Item, Reading, Tokenizer

try:
    import sentence_transformers as st
    import torch
    import transformers
    from huggingface_hub import errors as hub_errors
    from huggingface_hub import hf_hub_download
    from sentence_transformers.sentence_transformer import modules as st_modules
except ModuleNotFoundError as error:
    raise CaptureError(
        f"building a model of texts needs {error.name}: pip install 'fusion-backend[text]'"
    ) from None

_Symbol = TypeVar("_Symbol", bound=Definition)

_SERVED = "Only embedders, rerankers and text classifiers are built from a name"
_NO_LIMIT = 1 << 24  # transformers says 1e30 for a tokenizer that has none
_EXAMPLES = (
    "How long does a letter take to reach the coast?",
    "The mail boat leaves on Tuesdays, so a letter takes about nine days in good weather.",
    "A warm and clever story, well told.",
    "Prices rose by 3.5% in March, the most since 2019.",
)
_ODD_TEXTS = (" Ünïcode,\t漢字 and 🙂 \n", "[SEP] </s> UPPER", "word " * 600)


@dataclass(frozen=True)
class TextSource:
    module: torch.nn.Module
    tokenizer: Tokenizer
    input_names: tuple[str, ...]

    @property
    def example(self) -> dict[str, torch.Tensor]:
        return self.tensors(_items(self.tokenizer.spec.task, _EXAMPLES))

    def adopt(self, symbol: _Symbol) -> _Symbol:
        """The capture of `module`, as a model of texts."""
        limits, spec = symbol._interface.limits, self.tokenizer.spec
        for shape in [(1, spec.max_tokens), (64, 1), (3, 7)]:
            try:
                limits.check([np.broadcast_to(np.int64(0), shape)] * len(limits.inputs))
            except InputError as error:
                raise CaptureError(f"the capture does not take every text: {error}") from None
        return replace(symbol, _interface=replace(symbol._interface, text=spec))

    def tensors(self, texts: Iterable[Any], prompt_name: str | None = None) -> dict[str, Any]:
        """The module's arguments for a batch of texts or pairs."""
        items = self.tokenizer.read_items(texts)
        tokens = self.tokenizer.encode(items, Reading(prompt_name))
        arrays = padded(tokens, np.arange(len(items)), self.input_names, self.tokenizer.spec.pad_id)
        return dict(zip(self.input_names, map(torch.from_numpy, arrays), strict=True))


class _OnTokens(torch.nn.Module):
    """The library's modules in their order and under their names, from tensors to tensors."""

    def __init__(self, model: Any, task: str) -> None:
        super().__init__()
        self._stages, self._task = tuple(model.children()), task
        for name, stage in model.named_children():
            self.add_module(name, stage)
        self._width = model.truncate_dim if task == EMBED else None
        self._activation = None if task == EMBED else _activation(model)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
        pooling_mask: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        for stage in self._stages:
            if pooling_mask is not None and _skips_prompts(stage):
                features["attention_mask"] = pooling_mask
            features = stage(features)
        if self._activation is None:
            return {"embeddings": features["sentence_embedding"][:, : self._width]}
        logits = features["scores"].flatten() if self._task == RERANK else features["scores"]
        return {"scores": self._activation(logits), "logits": logits}


def _skips_prompts(stage: Any) -> bool:
    return isinstance(stage, st_modules.Pooling) and not stage.include_prompt


def _activation(model: Any) -> Any:
    """A reranker's is CrossEncoder's, and a classifier's is that of transformers' pipeline."""
    if model.num_labels == 1:
        return model.activation_fn
    by_problem = {"regression": torch.nn.Identity, "multi_label_classification": torch.nn.Sigmoid}
    return by_problem.get(model.config.problem_type, lambda: torch.nn.Softmax(-1))()


def read(model: Any, trust_remote_code: bool = False) -> TextSource:
    """`model` is a name on the hub, a folder, a SentenceTransformer or a CrossEncoder."""
    if isinstance(model, str | os.PathLike):
        with _explaining(name := os.fspath(model)):
            options = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
            model = _class_for(name)(name, trust_remote_code=trust_remote_code, **options)
    model.eval()  # as its own `encode` and `predict` do
    tokenizer = Tokenizer(spec := _describe(model))
    names = ["input_ids", "attention_mask"]
    names += {"token_type_ids"} & set(model.tokenizer.model_input_names)
    names += ["pooling_mask"] * any(map(_skips_prompts, model.children()))
    source = TextSource(_OnTokens(model, spec.task).eval(), tokenizer, tuple(names))
    _check(source, model)
    return source


def _class_for(name: str) -> Any:
    config = _read_json(name, "config.json")
    if kind := _read_json(name, "config_sentence_transformers.json").get("model_type"):
        if kind not in ("SentenceTransformer", "CrossEncoder"):
            raise CaptureError(f"{name} is a {kind}. {_SERVED}")
        return getattr(st, kind)
    if _read_json(name, "modules.json"):
        return st.SentenceTransformer
    kind = (config.get("architectures") or ["model of no known architecture"])[0]
    if kind.endswith("ForSequenceClassification"):
        return st.CrossEncoder
    if kind.endswith("Model") and not kind.endswith("HeadModel") and "vocab_size" in config:
        return st.SentenceTransformer  # a bare encoder, whose tokens the library averages
    raise CaptureError(f"{name} is a {kind}. {_SERVED}: capture others from module:function")


def _read_json(name: str, file: str) -> Any:
    try:
        path = os.path.join(name, file) if os.path.isdir(name) else hf_hub_download(name, file)
        with open(path, encoding="utf-8-sig") as opened:
            return json.load(opened)
    except hub_errors.LocalEntryNotFoundError:  # with no network, the cache may have the others
        if file == "config.json":
            raise
    except (FileNotFoundError, hub_errors.EntryNotFoundError):
        pass
    return {}


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    """The libraries' errors, of a dozen kinds, as one that names the cause."""
    try:
        yield
    except CaptureError:
        raise
    except hub_errors.LocalEntryNotFoundError as error:
        cause = error.__cause__ or error
        if not isinstance(cause, hub_errors.HfHubHTTPError):
            raise CaptureError(
                f"{name} is not in the cache, and the hub cannot be reached: {cause}"
            ) from error
        raise _not_found(name, cause) from error
    except hub_errors.HfHubHTTPError as error:
        raise _not_found(name, error) from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CaptureError(
                f"{name} brings code of its own, which is never run unasked. Read it, and then "
                "give `optimize` or `serve` --trust-remote-code, or in Python pass the loaded model"
            ) from error
        raise CaptureError(f"cannot load {name}: {type(error).__name__}: {error}") from error


def _not_found(name: str, error: Any) -> CaptureError:
    if (status := error.response.status_code) not in (401, 403, 404):
        return CaptureError(f"the hub answered {status} for {name}: try again later")
    return CaptureError(
        f"{name} is no folder here, and the hub has no such model that you may read (it answered "
        f"{status}). A private or gated model needs HF_TOKEN"
    )


def _describe(model: Any) -> TextSpec:
    tokenizer = getattr(model, "tokenizer", None)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerFast):
        raise CaptureError("the model has no transformer with a tokenizer of `tokenizers`")
    if not 0 < (max_tokens := model.max_seq_length or 0) < _NO_LIMIT:
        raise CaptureError("the model does not say how long a text may be: set its max_seq_length")
    config = model.transformers_model.config
    task, labels = EMBED, tuple[str, ...]()
    if isinstance(model, st.CrossEncoder):
        task = RERANK if model.num_labels == 1 else CLASSIFY
        labels = tuple(str(config.id2label[index]) for index in range(model.num_labels))
    prompts = {name: prompt or "" for name, prompt in model.prompts.items()}
    return TextSpec(
        task,
        tokenizer.backend_tokenizer.to_str().encode(),
        max_tokens,
        tokenizer.pad_token_id or 0,
        cuts_left=tokenizer.truncation_side == "left",
        hub_name="" if os.path.exists(config.name_or_path) else config.name_or_path,
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name, ""),
        prompt_tokens={
            prompt: model.preprocess(["a"], prompt=prompt).get("prompt_length", 0)
            for prompt in filter(None, prompts.values())
        },
        is_normalized=isinstance([*model.children()][-1], st_modules.Normalize),
        labels=labels,
    )


def _items(task: str, texts: tuple[str, ...]) -> list[Item]:
    return [(texts[0], text) if task == RERANK else (text,) for text in texts]


@torch.no_grad()
def _check(source: TextSource, model: Any) -> None:
    """The library may do more to a text than its tokenizer does, such as fill in a template."""
    spec = source.tokenizer.spec
    for name in (None, *[name for name, prompt in spec.prompts.items() if prompt][:1]):
        prompt = spec.default_prompt if name is None else spec.prompts[name]
        items = _items(spec.task, (*_EXAMPLES[:2], *_ODD_TEXTS))
        plain = [item if len(item) > 1 else item[0] for item in items]
        for item in plain:
            theirs = model.preprocess([item], prompt=prompt)
            for key, ours in source.tensors([item], name).items():
                if key in theirs and not torch.equal(ours, theirs[key]):
                    raise CaptureError(
                        "the model prepares a text in a way that a saved file cannot, as with a "
                        f"chat template: its {key} for {str(item)[:60]!r} are not its tokenizer's"
                    )
        answer = source.module(**source.tensors(plain[:-1], name))
        if spec.task == EMBED:
            options = {"prompt": prompt, "batch_size": 1, "show_progress_bar": False}
            ours, wanted = answer["embeddings"], model.encode(plain[:-1], **options)
        else:
            alone = [model(model.preprocess([x], prompt=prompt))["scores"] for x in plain[:-1]]
            ours = answer["logits"]
            wanted = torch.cat(alone).reshape(ours.shape).float().numpy()
        slack = max(1e-3, 8 * torch.finfo(ours.dtype).eps) * np.abs(wanted).max()
        if not np.allclose(ours.float(), wanted, rtol=0, atol=slack):
            raise CaptureError("the model's answer for a text changes when the text is padded")
