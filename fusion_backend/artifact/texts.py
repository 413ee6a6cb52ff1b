"""What a model of texts needs beside its graph. The tokenizer's JSON is a tensor of bytes."""

from collections.abc import Mapping

import numpy as np

from fusion_backend.artifact.values import Json, expect, part, typed
from fusion_backend.artifact.weights import WeightWriter
from fusion_backend.calling.interface import Interface
from fusion_backend.calling.text import EMBED, RERANK, TASKS, TOKEN_INPUTS, TextSpec
from fusion_backend.graph import Dim, Graph, Node, dtypes
from fusion_backend.graph.build import constant

SINCE = 2  # the first version of the format that has it


def encode_text(spec: TextSpec, weights: WeightWriter) -> Json:
    tokenizer = constant(np.frombuffer(spec.tokenizer, np.uint8), name="tokenizer.json")
    return vars(spec) | {"tokenizer": weights.key(tokenizer)}


def decode_text(
    entry: Json, graph: Graph, interface: Interface, constants: Mapping[str, Node]
) -> TextSpec:
    spec = TextSpec(
        part(entry, "task", str),
        constants[part(entry, "tokenizer", str)].value.tobytes(),
        part(entry, "max_tokens", int),
        part(entry, "pad_id", int),
        part(entry, "cuts_left", bool),
        part(entry, "hub_name", str),
        {name: typed(x, str, "a prompt") for name, x in part(entry, "prompts", dict).items()},
        part(entry, "default_prompt", str),
        {key: typed(n, int, "a count") for key, n in part(entry, "prompt_tokens", dict).items()},
        part(entry, "is_normalized", bool),
        tuple(typed(label, str, "a label") for label in part(entry, "labels", list)),
    )
    expect(spec.task in TASKS, f"its task {spec.task!r} is unknown")
    numbers = (spec.max_tokens, spec.pad_id, *spec.prompt_tokens.values())
    expect(all(0 <= n < 1 << 31 for n in numbers), "a number of its tokens is out of range")

    inputs = interface.limits.inputs
    shape = inputs[0].shape if inputs else ()
    is_free = len(set(shape)) == 2 == len(shape) and all(isinstance(x, Dim) for x in shape)
    are_tokens = all(x.name in TOKEN_INPUTS and x.dtype == "int64" for x in inputs)
    are_tokens = are_tokens and tuple(x.name for x in inputs[:2]) == TOKEN_INPUTS[:2]
    expect(is_free and are_tokens and not interface.updates, "its graph does not take tokens")
    expect(tuple(interface.output_names) == spec.output_names, "its outputs are not its task's")
    for output in interface.output_names.values():
        node = graph.outputs[output.index]
        row = node.shape[1:]
        fits = row == (() if spec.task == RERANK else (len(spec.labels),))
        if spec.task == EMBED:
            fits = len(row) == 1 and isinstance(row[0], int)
        expect(fits and node.dtype in dtypes.FLOATS, f"{node.name!r} has no row for each text")
    expect(spec.task != RERANK or len(spec.labels) == 1, "a reranker has one label")
    return spec
