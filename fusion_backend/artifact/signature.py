"""How a model is called and what it returns, as JSON. No class of the user's is kept, or named."""

import dataclasses
import inspect
import logging
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fusion_backend.artifact import values
from fusion_backend.artifact.objects import decode_object, encode_frozen, encode_shown, plain_key
from fusion_backend.artifact.values import Json, expect, part, tagged, typed
from fusion_backend.artifact.weights import WeightWriter, decode_dtype
from fusion_backend.calling.arguments import (
    Argument,
    Arguments,
    Described,
    Entries,
    Fields,
    Frozen,
    Items,
    Jagged,
    Tensor,
    same_value,
)
from fusion_backend.calling.interface import Attributes, Interface
from fusion_backend.calling.records import NamedItems, Record
from fusion_backend.calling.results import (
    Container,
    Fixed,
    Number,
    Output,
    Result,
    Squeezed,
    outputs_of,
)
from fusion_backend.calling.shapes import Limits, Range, TensorSpec
from fusion_backend.graph import Array, Dim, Graph, Node, dtypes
from fusion_backend.graph.build import constant

_LOG = logging.getLogger("fusion_backend")
_KINDS = {kind.name.lower(): kind for kind in inspect._ParameterKind}
_OUTPUTS = {"output": Output, "squeezed": Squeezed, "number": Number}
_CONTAINERS: dict[str, tuple[type, Any]] = {
    "tuple": (tuple, "items"),
    "list": (list, "items"),
    "named_tuple": (NamedItems, "entries"),
    "dict": (dict, "entries"),
    "ordered_dict": (OrderedDict, "entries"),
    "record": (Record, "entries"),
    "model_output": (Record, "keywords"),
}


def encode_interface(
    interface: Interface, graph: Graph, state: Sequence[Array], weights: WeightWriter
) -> Json:
    arguments, limits = interface.arguments, interface.limits
    buffers = zip(graph.inputs[len(limits.inputs) :], state, strict=True)
    return {
        "parameters": [
            {"name": name, "kind": x.kind.name.lower()}
            | ({} if x.default is x.empty else {"default": encode_frozen(x.default)})
            for name, x in arguments.parameters.parameters.items()
        ],
        "arguments": {name: _encode_argument(x, arguments) for name, x in arguments.given.items()},
        "keyword_order": list(arguments.keyword_order),
        "inputs": [
            {"name": x.name, "also": x.also and {"dtype": x.also}}
            | ({"shared": True} if x.shared else {})
            for x in limits.inputs
        ],
        "ranges": {name: dataclasses.asdict(x) for name, x in limits.ranges.items()},
        "conditions": [condition.text for condition in limits.conditions],
        "why_fixed": limits.why_fixed,
        "result": _encode_result(interface.result),
        "outputs": list(interface.output_names),
        "updates": list(interface.updates.items()),
        "state": [weights.key(constant(array, x.dtype, x.name)) for x, array in buffers],
        "attributes": {name: encode_shown(x) for name, x in interface.attributes.items()},
    }


def oldest_version(interface: Interface) -> int:
    """The first version of the format that can say how the model is called."""
    leaves = (leaf for x in interface.arguments.given.values() for leaf in _leaves(x))
    return 2 if any(isinstance(leaf, Jagged) for leaf in leaves) else 1


def decode_interface(entry: Json, graph: Graph, constants: Mapping[str, Node]) -> Interface:
    limits = _decode_limits(entry, graph)
    parameters = inspect.Signature([_decode_parameter(x) for x in part(entry, "parameters", list)])
    given = {name: _decode_argument(x) for name, x in part(entry, "arguments", dict).items()}
    count = sum(isinstance(leaf, Tensor) for x in given.values() for leaf in _leaves(x))
    expect(count == len(limits.inputs), "its arguments are not its inputs")
    order = typed(entry.get("keyword_order", []), list, "'keyword_order'")

    state = [constants[key] for key in part(entry, "state", list)]
    buffers = graph.inputs[len(limits.inputs) :]
    expect(list(map(_type, state)) == list(map(_type, buffers)), "its state does not fit its graph")
    updates = {}
    for target, source in part(entry, "updates", list):
        exists = target in range(len(graph.inputs)) and source in range(len(graph.outputs))
        expect(exists, "it updates an input that it lacks, or from an output that it lacks")
        updates[typed(target, int, "an input")] = typed(source, int, "an output")

    result = _decode_result(entry["result"])
    outputs = [output.index for _, output in outputs_of(result)]
    names = tuple(typed(name, str, "an output's name") for name in part(entry, "outputs", list))
    expect(len(set(names)) == len(names) == len(outputs), "its outputs lack names of their own")
    for index in outputs:
        is_value = index in range(len(graph.outputs)) and graph.outputs[index].dtype != dtypes.TUPLE
        expect(is_value, f"it returns the output {index}, which its graph lacks")

    attributes = {name: decode_object(x) for name, x in part(entry, "attributes", dict).items()}
    expect(not any(name.startswith("_") for name in attributes), "it has a private attribute")
    return Interface(
        Arguments(parameters, given, tuple(typed(x, str, "a keyword") for x in order)),
        limits,
        result,
        updates,
        tuple(node.value for node in state),
        Attributes(attributes),
        names,
    )


def _type(node: Node) -> object:
    return node.dtype, node.shape


def _decode_limits(entry: Json, graph: Graph) -> Limits:
    inputs = part(entry, "inputs", list)
    expect(len(inputs) <= len(graph.inputs), "it takes more inputs than its graph does")
    specs = tuple(
        TensorSpec(
            part(x, "name", str),
            node.dtype,
            node.shape,
            None if x["also"] is None else decode_dtype(x["also"]),
            shared="shared" in x and part(x, "shared", bool),
        )
        for x, node in zip(inputs, graph.inputs, strict=False)
    )
    ranges = {
        name: Range(
            part(x, "lowest", int),
            None if x["highest"] is None else part(x, "highest", int),
            part(x, "why", str),
            None if x.get("traced") is None else part(x, "traced", int),
        )
        for name, x in part(entry, "ranges", dict).items()
    }
    expect(all((x.traced or 0) >= 0 for x in ranges.values()), "a traced size is negative")
    conditions = tuple(map(values.decode_dim, part(entry, "conditions", list)))
    sizes = [size for spec in specs for size in spec.shape if isinstance(size, Dim)]
    free = {size.text for size in sizes if size.is_name}
    expect(free == ranges.keys(), "its ranges are not those of its inputs' free dimensions")
    for dim in (*sizes, *conditions):
        expect(dim.names and free.issuperset(dim.names), f"its inputs do not give the size {dim}")
    return Limits(specs, ranges, conditions, part(entry, "why_fixed", str))


def _decode_parameter(entry: Json) -> inspect.Parameter:
    default = decode_object(entry["default"]) if "default" in entry else inspect.Parameter.empty
    return inspect.Parameter(part(entry, "name", str), _KINDS[entry["kind"]], default=default)


def _encode_argument(argument: Argument, arguments: Arguments) -> Json:
    content: dict[str, Json] = {"name": argument.name}
    if isinstance(argument, Frozen):
        content["value"] = encode_frozen(argument.value)
        # A value that the file cannot identify can still be left out, if it is the default.
        can_be_given = same_value(argument.value, decode_object(content["value"]))
        expect(
            can_be_given or same_value(arguments._default(argument.name), argument.value),
            f"its argument {argument.name!r} is a {type(argument.value).__name__}, which a file "
            "cannot hold. Capture a function that passes it to the model",
        )
    elif isinstance(argument, Items):
        content["items"] = [_encode_argument(x, arguments) for x in argument.items]
    elif isinstance(argument, Fields):
        content["fields"] = {k: _encode_argument(x, arguments) for k, x in argument.fields.items()}
    elif isinstance(argument, Jagged):
        content |= {"keys": list(argument.keys), "weighted": argument.is_weighted}
    elif isinstance(argument, Entries):
        content["entries"] = [
            [values.encode(plain_key(key)), _encode_argument(x, arguments)]
            for key, x in argument.entries.items()
        ]
        absent = frozenset(map(plain_key, argument.absent))
        content |= {"absent": values.encode(absent), "exhaustive": argument.exhaustive}
        content["ordered"] = argument.ordered
    return {type(argument).__name__.lower(): content}


def _decode_argument(entry: Json) -> Argument:
    kind, content = tagged(entry)
    name = part(content, "name", str)
    if kind == "tensor":
        return Tensor(name)
    if kind == "frozen":
        return Frozen(name, decode_object(content["value"]))
    if kind == "items":
        return Items(name, tuple(map(_decode_argument, part(content, "items", list))))
    if kind == "fields":
        fields = part(content, "fields", dict)
        return Fields(name, {key: _decode_argument(x) for key, x in fields.items()})
    if kind == "jagged":
        keys = tuple(typed(key, str, "a key") for key in part(content, "keys", list))
        return Jagged(name, keys, part(content, "weighted", bool))
    expect(kind == "entries", f"{kind!r} is not a kind of argument")
    entries = {values.decode(k): _decode_argument(x) for k, x in part(content, "entries", list)}
    absent = frozenset(values.decode(content["absent"]))
    ordered = typed(content.get("ordered", False), bool, "'ordered'")
    return Entries(name, entries, absent, part(content, "exhaustive", bool), ordered)


def _leaves(argument: Argument) -> Iterator[Argument]:
    if isinstance(argument, Tensor | Frozen | Jagged):
        yield argument
    if isinstance(argument, Items):
        yield from (leaf for item in argument.items for leaf in _leaves(item))
    elif not isinstance(argument, Tensor | Frozen):
        parts = argument.entries if isinstance(argument, Entries) else argument.fields
        yield from (leaf for item in parts.values() for leaf in _leaves(item))


def _encode_result(result: Result) -> Json:
    if isinstance(result, Output):
        return {type(result).__name__.lower(): result.index}
    if isinstance(result, Fixed):
        return {"fixed": encode_shown(result.value, _warn_of_loss)}
    kind, parts = _container_kind(result), dict(result.parts)
    if kind == "named_tuple" and result.cls is not NamedItems:
        parts = dict(zip(_field_names(result.cls), parts.values(), strict=True))
    elif kind == "model_output" and dataclasses.is_dataclass(result.cls):
        parts |= {
            x.name: Fixed(None) for x in dataclasses.fields(result.cls) if x.name not in parts
        }
    keys = [encode_frozen(plain_key(key)) for key in parts]
    expect(
        len(set(map(decode_object, keys))) == len(keys),
        f"a file cannot tell the keys of its result apart: {list(parts)}. Use text or numbers",
    )
    for key, kept in zip(parts, map(decode_object, keys), strict=True):
        if key not in {kept}:
            _LOG.warning("a file cannot hold the key %r, which will not find its result", key)
    return {kind: list(zip(keys, map(_encode_result, parts.values()), strict=True))}


def _warn_of_loss(described: Described) -> None:
    _LOG.warning(
        "the result holds a %s, which a file cannot: the loaded model returns %r in its place",
        described.kind,
        described,
    )


def _container_kind(result: Container) -> str:
    if issubclass(result.cls, tuple):
        return "named_tuple" if result.cls is NamedItems or _field_names(result.cls) else "tuple"
    if issubclass(result.cls, list):
        return "list"
    if result.style == "keywords":
        return "model_output"
    if result.cls is OrderedDict:
        return "ordered_dict"
    is_named = result.cls is not dict and all(type(key) is str for key in result.parts)
    return "record" if is_named else "dict"


def _field_names(cls: type) -> tuple[str, ...]:
    return getattr(cls, "__match_args__", ())


def _decode_result(entry: Json) -> Result:
    kind, content = tagged(entry)
    if kind in _OUTPUTS:
        return _OUTPUTS[kind](typed(content, int, "an output"))
    if kind == "fixed":
        return Fixed(decode_object(content))
    expect(kind in _CONTAINERS, f"{kind!r} is not a kind of result")
    cls, style = _CONTAINERS[kind]
    parts = {decode_object(key): _decode_result(x) for key, x in typed(content, list, "a result")}
    are_named = cls not in (Record, NamedItems) or all(type(key) is str for key in parts)
    expect(are_named, "a field of its result has no name")
    return Container(cls, style, parts)
