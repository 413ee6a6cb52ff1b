"""A fused model as one file. docs/file-format.md describes the format.

container.py   safetensors, the checksum, atomic writing, sealed copies
values.py      Python's plain values as JSON
objects.py     the user's objects, as records and descriptions
weights.py     constants as tensors
graphs.py      nodes, fused ones too
operators.py   the nodes that run in torch, and which of them a file may hold
signature.py   how the model is called, and what it returns
provenance.py  the model's weights, and the recipes by which constants follow from them
deltas.py      files of new weights and rows
texts.py       the tokenizer and the task of a model of texts
models.py      all of that as one document: `save` and `reading`

A file is untrusted. Whatever is read from it is checked before anything is built on it.
"""

from fusion_backend.artifact.container import seal
from fusion_backend.artifact.deltas import Delta, read_delta, read_weights
from fusion_backend.artifact.models import Summary, backends_in_force, reading, save, summary

__all__ = [
    "Delta",
    "Summary",
    "backends_in_force",
    "read_delta",
    "read_weights",
    "reading",
    "save",
    "seal",
    "summary",
]
