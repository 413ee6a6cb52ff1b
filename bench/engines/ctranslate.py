"""CTranslate2, which has BERT written out by hand and skips its padding."""

from typing import Any

import numpy as np

from bench.engines.task import Runner, Task
from bench.inputs import Arguments
from bench.models import Logits, MeanPooled


def ctranslate2(task: Task, compute_type: str = "float32") -> Runner:
    import ctranslate2 as ct2

    model = task.model
    if not isinstance(model, MeanPooled | Logits):
        raise TypeError("it runs embedders and rerankers alone")
    if not (folder := task.file(".ctranslate2")).exists():
        ct2.converters.TransformersConverter(model.model.name_or_path).convert(str(folder))
    encoder = ct2.Encoder(
        str(folder),
        compute_type=compute_type,
        intra_threads=task.threads,
        inter_threads=task.callers,
    )

    def unpadded(arguments: Arguments) -> Arguments:
        ids, mask, *types = arguments
        lists = (
            [row[keep > 0].tolist() for row, keep in zip(x, mask, strict=True)]
            for x in (ids, *types)
        )
        return mask.astype(np.float32), *lists

    def embed(mask: Any, ids: Any) -> Any:
        states = np.asarray(encoder.forward_batch(ids).last_hidden_state)
        totals = (mask[:, None, : states.shape[1]] @ states)[:, 0]
        return totals / np.linalg.norm(totals, axis=1, keepdims=True)

    if isinstance(model, MeanPooled):
        return Runner([embed] * task.callers, unpadded)
    weight, bias = (x.numpy(force=True) for x in model.model.classifier.parameters())

    def score(mask: Any, ids: Any, types: Any) -> Any:
        pooled = encoder.forward_batch(ids, token_type_ids=types).pooler_output
        return np.asarray(pooled) @ weight.T + bias

    return Runner([score] * task.callers, unpadded)
