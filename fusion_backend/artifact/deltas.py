"""Delta files: new rows and weights for one saved model, as its next step. See docs/updates.md."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any

from fusion_backend.artifact import container
from fusion_backend.artifact.container import StrPath, naming
from fusion_backend.artifact.values import expect
from fusion_backend.calling.definition import Lineage
from fusion_backend.graph import Array

FORMAT = "fusion-backend-delta"
_IDS, _ROWS = ":ids", ":rows"


@dataclass(frozen=True)
class Delta:
    model: str  # the id of the model that it belongs to
    sequence: int  # its place among that model's deltas, from 1
    weights: dict[str, Array]
    rows: dict[str, tuple[Array, Array]]  # for a table: ids, and their rows


def read_weights(path: StrPath) -> dict[str, Array]:
    """The tensors of a safetensors file, such as a checkpoint."""
    with naming(path, "read"):
        contents = container.read_plain(path)
        kind = contents.metadata.get("format")
        expect(kind != FORMAT, "it is a delta, and not a file of whole weights")
        expect(kind != container.FORMAT, "it is a saved model, and not a file of weights")
    return dict(contents.tensors)


def read_delta(path: StrPath) -> Delta:
    with naming(path, "read"):
        contents = container.read_plain(path)
        metadata, tensors = contents.metadata, contents.tensors
        expect(metadata.get("format") == FORMAT, f"its metadata lacks format={FORMAT!r}")
        tables = [name.rpartition(":")[0] for name in tensors if name.endswith((_IDS, _ROWS))]
        for name in (table + suffix for table in tables for suffix in (_IDS, _ROWS)):
            expect(name in tensors, f"it lacks the tensor {name!r}")
        model, sequence = decode_lineage(metadata.get("model"), metadata.get("sequence"))
        expect(sequence, "its sequence is 0, and the first delta's is 1")
        return Delta(
            model,
            sequence,
            {name: x for name, x in tensors.items() if not name.endswith((_IDS, _ROWS))},
            {table: (tensors[table + _IDS], tensors[table + _ROWS]) for table in tables},
        )


def decode_lineage(model: Any, sequence: Any) -> Lineage:
    is_id = isinstance(model, str) and re.fullmatch("[0-9a-f]{64}", model)
    expect(is_id, f"its model's id is {reprlib.repr(model)}, and not 64 hexadecimal digits")
    is_number = isinstance(sequence, str) and re.fullmatch("[0-9]{1,15}", sequence)
    expect(is_number, f"its sequence is {reprlib.repr(sequence)}, and not a whole number as text")
    return Lineage(model, int(sequence))
