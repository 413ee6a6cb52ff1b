"""Score each precision on public data, beside eager, and print the scores as JSON."""

import argparse
import csv
import functools
import importlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fusion_backend as fb
from bench import inputs
from bench.rows import DISTILBERT, MINILM, WORKLOADS
from examples import census

PRECISIONS = ("float32", "bfloat16", "float16", "int8")

# A model, batches of its keyword arguments that calibrate int8 and are not scored, and what scores
# it or a stand-in for it.
Task = tuple[nn.Module, list[dict[str, Tensor]], Callable[[Any], float]]


def adult(data: Path) -> Task:
    """AUC of a Wide & Deep on the test rows of UCI Adult."""
    model, rows, labels = census.train_on(data / "adult")
    training = census.read_people(data / "adult/adult.data")
    calibration = [{"x": x} for x in census.Encoder(training)(training)[0][:2048].split(256)]
    return model, calibration, lambda predict: census.auc(predict(rows), labels)


def sst2(data: Path) -> Task:
    """DistilBERT's accuracy on the SST-2 development set. STS-B's sentences calibrate it."""
    transformers: Any = importlib.import_module("transformers")
    with (data / "sst2/dev.tsv").open(encoding="utf-8") as file:
        rows = sorted(
            csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE),
            key=lambda row: len(row["text"]),
        )
    batches = list(tokenized(DISTILBERT, [row["text"] for row in rows]))
    labels = torch.tensor([int(row["label"]) for row in rows])

    def score(predict: Any) -> float:
        found = torch.cat([predict(**batch).logits.argmax(1) for batch in batches])
        return float((found == labels).double().mean())

    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    calibration = tokenized(DISTILBERT, [pair[0] for pair in read_pairs(data)[::12]])
    return model, list(calibration), score


def stsb(data: Path) -> Task:
    """The Spearman correlation of MiniLM's cosines with the STS-B development set's scores.

    SST-2's sentences calibrate it.
    """
    transformers: Any = importlib.import_module("transformers")
    pairs = read_pairs(data)
    texts = sorted({text for pair in pairs for text in pair[:2]}, key=lambda t: (len(t), t))
    batches, place = list(tokenized(MINILM, texts)), {text: i for i, text in enumerate(texts)}

    def score(encode: Any) -> float:
        sums = [(encode(**x)[0] * x["attention_mask"][..., None]).sum(1) for x in batches]
        first, second = (torch.cat(sums)[[place[pair[k]] for pair in pairs]] for k in (0, 1))
        return spearman(torch.cosine_similarity(first, second), [float(pair[2]) for pair in pairs])

    calibration = tokenized(MINILM, inputs.read_sentences(data)[::7])
    return transformers.AutoModel.from_pretrained(MINILM), list(calibration), score


def images(data: Path) -> Task:
    """How often ResNet-50's top class is eager's. Every eighth picture calibrates it instead."""
    model = WORKLOADS["resnet50"].build().eval()
    count = len(list((data / inputs.IMAGE_FOLDER).glob("*.jpg")))
    pictures = torch.from_numpy(*inputs.photographs(data, count))
    calibrates = torch.arange(count) % 8 == 0

    @functools.cache
    def classes(predict: Any) -> Tensor:
        with torch.no_grad():
            return torch.cat([predict(x=x).argmax(1) for x in pictures[~calibrates].split(4)])

    def score(predict: Any) -> float:
        return float((classes(predict) == classes(model)).double().mean())

    return model, [{"x": x} for x in pictures[calibrates].split(4)], score


def read_pairs(data: Path) -> list[list[str]]:
    with (data / "stsb/dev.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def tokenized(model_name: str, texts: Sequence[str], size: int = 32) -> Iterator[dict[str, Tensor]]:
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(model_name)
    for start in range(0, len(texts), size):
        yield dict(tokenizer(texts[start : start + size], padding=True, return_tensors="pt"))


def spearman(first: Any, second: Any) -> float:
    def ranks(values: Any) -> Any:
        """Equal values share the mean of their ranks."""
        _, group, counts = np.unique(np.asarray(values), return_inverse=True, return_counts=True)
        return (counts.cumsum() - (counts - 1) / 2)[group]

    return float(np.corrcoef(ranks(first), ranks(second))[0, 1])


TASKS = {task.__name__: task for task in (adult, sst2, stsb, images)}


def scores(task: str, data: Path, precisions: Sequence[str] = PRECISIONS) -> dict[str, float]:
    model, batches, score = TASKS[task](data)
    with torch.no_grad():
        found = {"eager": score(model.eval())}
    for precision in precisions:
        calib_data = batches if precision == "int8" else None
        fast = fb.optimize(model, None, batches[0], precision=precision, calib_data=calib_data)
        found[precision] = score(fast)
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {'/, '.join(TASKS)}/")
    parser.add_argument("--task", choices=TASKS, action="append", help="by default, all")
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="by default, all")
    options = parser.parse_args()
    for task in options.task or TASKS:
        if not (options.data / task).is_dir():
            parser.error(f"{options.data / task} is not a folder")
        found = scores(task, options.data, options.precision or PRECISIONS)
        print(json.dumps({task: found}), flush=True)


if __name__ == "__main__":
    main()
