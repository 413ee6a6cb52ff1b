"""`generate()` with its `forward` compiled, against eager: python -m bench.generation [NAME ...]

Each step has a new shape of prompt. Its first call is timed alone, and then the two take turns.
"""

import copy
import statistics
import sys
import time
from functools import partial

import torch
import transformers

MODELS = ("distilbert/distilgpt2", "google-t5/t5-small")
SHAPES = ((1, 8), (1, 13), (1, 70), (2, 9), (3, 11), (4, 40))
NEW_TOKENS, ROUNDS = 24, 3


def timed(model: transformers.PreTrainedModel, ids: torch.Tensor) -> tuple[float, list]:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    start = time.perf_counter()
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths)
    return time.perf_counter() - start, tokens.tolist()


def race(name: str) -> None:
    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    eager = kind.from_pretrained(name).eval()
    fused = copy.deepcopy(eager)
    fused.forward = torch.compile(fused.forward, backend="fusion", dynamic=True)
    for shape in SHAPES:
        call = partial(timed, ids=torch.randint(5, 1000, shape))
        first, tokens = call(fused)
        if tokens != call(eager)[1]:
            raise SystemExit(f"{name} generates other tokens than eager at {shape}")
        rounds = [(call(fused)[0], call(eager)[0]) for _ in range(ROUNDS)]
        later = statistics.median(ours for ours, _ in rounds)
        ratio = statistics.median(theirs / ours for ours, theirs in rounds)
        print(f"| {name} | {shape} | {first:.2f} | {later:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    print("| Model | Batch, prompt | First call, s | Later, s | Against eager |")
    print("|---|---|--:|--:|--:|")
    for each in sys.argv[1:] or MODELS:
        torch.compiler.reset()
        race(each)
