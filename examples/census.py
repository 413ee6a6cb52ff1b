"""Train a Wide & Deep model on the UCI Adult census data, fuse it, and compare it with eager.

    python examples/census.py DIR

DIR holds adult.data and adult.test (Becker and Kohavi, 1996, UCI Machine Learning Repository).
"""

import argparse
import csv
import io
import math
import statistics
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import fusion_backend as fb

COLUMNS = [
    "age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation",
    "relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week",
    "native-country", "income",
]  # fmt: skip
# fnlwgt is the survey's sampling weight, and says nothing of the person.
NUMBERS = ["age", "education-num", "capital-gain", "capital-loss", "hours-per-week"]
CATEGORIES = [name for name in COLUMNS[:-1] if name not in (*NUMBERS, "fnlwgt")]
# Each group of columns is one id. Some amounts of capital are common enough to be categories.
ID_FEATURES = [
    *([name] for name in CATEGORIES),
    ["capital-gain"],
    ["capital-loss"],
    ["education", "occupation"],
    ["relationship", "occupation"],
]
LABELS = {"<=50k": 0.0, ">50k": 1.0}
LABEL_NAMES = {"income", "outcome", "class", "label", "salary", "target"}
MISSING = {"", "?", "na", "n/a", "nan", "null"}

Person = dict[str, str | float]


class DataError(ValueError):
    """A file that cannot be read as the Adult data."""


def decode(raw: bytes) -> str:
    if raw.startswith((b"\xff\xfe", b"\xfe\xff")):
        return raw.decode("utf-16", errors="replace")
    return raw.decode("utf-8-sig", errors="replace")


def normalise(cell: str) -> str:
    """One spelling for each value. The labels of UCI's test file end in a full stop."""
    return unicodedata.normalize("NFKC", cell).strip().lower().removesuffix(".")


def parse_person(cells: dict[str, str]) -> Person:
    person: Person = {name: "?" if cells[name] in MISSING else cells[name] for name in CATEGORIES}
    for name in NUMBERS:
        try:
            number = float(cells[name])
        except ValueError:
            number = math.nan
        # A fraction here is most likely a thousands separator, as in 2.174.
        if not (0 <= number < 1e9 and number.is_integer()):
            raise DataError(f"{name} is {cells[name]!r}; expected a whole number such as 40")
        person[name] = number
    if cells["income"] not in LABELS:
        raise DataError(f"income is {cells['income']!r}; expected <=50K or >50K")
    return person | {"income": LABELS[cells["income"]]}


def parse_header(cells: list[str]) -> list[str] | None:
    """The columns that a header names, or None for a row of data."""
    names = [cell.translate(str.maketrans("_. ", "---")) for cell in cells]
    if len(set(names) & set(COLUMNS)) < 3:
        return None
    if absent := [name for name in (*NUMBERS, *CATEGORIES) if names.count(name) != 1]:
        raise DataError(f"the header needs exactly one column named {absent[0]!r}")
    others = [name for name in names if name and name not in COLUMNS]
    labels = [name for name in names if name in LABEL_NAMES] or others
    if len(labels) != 1:
        raise DataError("the header needs exactly one column for the label; name it 'income'")
    return ["income" if name == labels[0] else name for name in names]


def read_people(path: Path) -> list[Person]:
    """Read one file, with a header or without. As in UCI's, `|` starts a comment line."""
    try:
        text = decode(path.read_bytes())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    delimiter = max(",;\t", key=text.count)
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    columns, people = COLUMNS, []
    try:
        for row in reader:
            cells = [normalise(cell) for cell in row]
            if not any(cells) or cells[0].startswith(("|", "sep=")):
                continue
            if header := parse_header(cells):
                columns = header
            elif len(cells) < len(columns) or any(cells[len(columns) :]):
                raise DataError(f"expected {len(columns)} columns, found {len(cells)}")
            else:
                people.append(parse_person(dict(zip(columns, cells, strict=False))))
    except (DataError, csv.Error) as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}") from error
    if len({person["income"] for person in people}) < 2:
        raise DataError(f"{path} needs rows of both incomes, <=50K and >50K")
    return people


class Encoder:
    """Turns people into float rows: the ids, then the numbers. Id 0 is a rare or unseen value."""

    def __init__(self, people: Sequence[Person], least_count: int = 5) -> None:
        self.vocabularies = []
        for names in ID_FEATURES:
            counts = Counter(tuple(person[name] for name in names) for person in people)
            common = [value for value, count in counts.items() if count >= least_count]
            self.vocabularies.append({value: index for index, value in enumerate(common, 1)})
        self.table_rows = [len(vocabulary) + 1 for vocabulary in self.vocabularies]
        numbers = self._numbers(people)
        self.mean, self.deviation = numbers.mean(0), numbers.std(0).clamp(min=1e-3)

    @staticmethod
    def _numbers(people: Sequence[Person]) -> Tensor:
        return torch.tensor([[person[name] for name in NUMBERS] for person in people]).log1p()

    def __call__(self, people: Sequence[Person]) -> tuple[Tensor, Tensor]:
        """The rows and their labels."""
        ids = [
            [vocabulary.get(tuple(person[name] for name in names), 0) for person in people]
            for names, vocabulary in zip(ID_FEATURES, self.vocabularies, strict=True)
        ]
        numbers = (self._numbers(people) - self.mean) / self.deviation
        labels = torch.tensor([person["income"] for person in people])
        return torch.cat([torch.tensor(ids).T, numbers], dim=1), labels


class WideDeep(nn.Module):
    """Gives each row's probability of an income above 50K."""

    offsets: Tensor

    def __init__(self, table_rows: Sequence[int], width: int = 8) -> None:
        super().__init__()
        self.wide = nn.Embedding(sum(table_rows), 1)
        self.register_buffer("offsets", torch.tensor([0, *accumulate(table_rows[:-1])]))
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for rows in table_rows)
        for table in (self.wide, *self.tables):
            nn.init.normal_(table.get_parameter("weight"), std=0.05)
        self.deep = nn.Sequential(
            nn.Linear(len(table_rows) * width + len(NUMBERS), 128),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        ids, numbers = x[:, : len(self.tables)].long(), x[:, len(self.tables) :]
        embedded = [table(ids[:, column]) for column, table in enumerate(self.tables)]
        deep = self.deep(torch.cat([*embedded, numbers], dim=1))
        wide = self.wide(ids + self.offsets).sum(dim=1)
        return torch.sigmoid(deep + wide).squeeze(1)


def train(table_rows: Sequence[int], rows: Tensor, labels: Tensor, epochs: int = 3) -> WideDeep:
    torch.manual_seed(0)
    model = WideDeep(table_rows)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    # Steps this small gain nothing from threads, and the result then does not depend on them.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for _ in range(epochs):
        for batch in torch.randperm(len(rows)).chunk(math.ceil(len(rows) / 256)):
            optimizer.zero_grad()
            loss = nn.functional.binary_cross_entropy(model(rows[batch]), labels[batch])
            torch.autograd.backward(loss)
            optimizer.step()
    torch.set_num_threads(threads)
    return model.eval()


def train_on(folder: Path) -> tuple[WideDeep, Tensor, Tensor]:
    """A model trained on the folder's training file, with the test rows and their labels."""
    training, test = read_people(folder / "adult.data"), read_people(folder / "adult.test")
    encode = Encoder(training)
    return train(encode.table_rows, *encode(training)), *encode(test)


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive row outscores a negative one; a tie counts as half."""
    negatives, positives = np.sort(scores[labels == 0].numpy()), scores[labels == 1].numpy()
    below = np.searchsorted(negatives, positives, "left")
    below_or_tied = np.searchsorted(negatives, positives, "right")
    return float((below + below_or_tied).mean() / (2 * len(negatives)))


def latency_us(predict: Callable[[Tensor], Tensor], rows: Tensor, batch: int) -> float:
    times = []
    for _ in range(200):
        sample = rows[torch.randint(len(rows), (batch,))]
        start = time.perf_counter()
        predict(sample)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train and fuse a Wide & Deep on UCI Adult.")
    parser.add_argument("folder", type=Path, help="holds adult.data and adult.test")
    try:
        model, rows, labels = train_on(parser.parse_args(arguments).folder)
        fast = fb.optimize(model, rows[:8])
    except (DataError, fb.FusionError) as error:
        raise SystemExit(f"error: {error}") from None

    print(f"{len(rows):,} test rows\n{'':6}{'AUC':>8}{'batch 1':>12}{'batch 256':>12}")
    with torch.no_grad():
        for name, predict in (("eager", model), ("fused", fast)):
            times = "".join(f"{latency_us(predict, rows, batch):9.1f} us" for batch in (1, 256))
            print(f"{name:6}{auc(predict(rows), labels):8.4f}{times}")
        print(f"largest difference: {(fast(rows) - model(rows)).abs().max():.1e}")
    print(f"ops left in torch: {len(fast.report().torch_ops)}")


if __name__ == "__main__":
    main()
