"""What a model of texts needs beside its graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field

EMBED, RERANK, CLASSIFY = TASKS = ("embed", "rerank", "classify")
# The inputs that the graph may have, each of int64[texts, tokens]. It has the first two.
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "pooling_mask")


@dataclass(frozen=True)
class TextSpec:
    """An embedder's output is `embeddings`. The others' are `scores`, and the `logits` before."""

    task: str
    tokenizer: bytes = field(repr=False)  # in the JSON of the `tokenizers` library
    max_tokens: int  # of a text or a pair, with its prompt and its special tokens
    pad_id: int
    cuts_left: bool = False  # whether a long text loses its start, and not its end
    hub_name: str = ""
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    # By a prompt's text: the tokens at the start that `pooling_mask` leaves out.
    prompt_tokens: Mapping[str, int] = field(default_factory=dict)
    is_normalized: bool = False
    labels: tuple[str, ...] = ()

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("embeddings",) if self.task == EMBED else ("scores", "logits")
