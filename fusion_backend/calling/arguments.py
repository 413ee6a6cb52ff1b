"""Reading the tensors out of a call's arguments.

An argument is described by a tree. Each part of it can `read` a value: check it, and append the
tensors in it to a list, always in the same order.
"""

import enum
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from fusion_backend._util.locks import cached_property
from fusion_backend.calling.tensors import is_tensor
from fusion_backend.errors import InputError


@dataclass(frozen=True)
class Tensor:
    name: str

    def read(self, value: Any, tensors: list[Any]) -> None:
        tensors.append(value)


@dataclass(frozen=True)
class Frozen:
    """An argument that is not a tensor, and so became part of the graph."""

    name: str
    value: Any

    def read(self, value: Any, tensors: list[Any]) -> None:
        if not same_value(value, self.value):
            given = "a tensor" if is_tensor(value) else repr(value)
            raise InputError(
                f"argument {self.name!r} is {given}, but it was {self.value!r} in the example, "
                "and only tensors may change, so it is frozen. Capture again to use another value"
            )


@dataclass(frozen=True)
class Items:
    """A tuple or a list."""

    name: str
    items: tuple["Argument", ...]

    def read(self, value: Any, tensors: list[Any]) -> None:
        if not isinstance(value, tuple | list) or len(value) != len(self.items):
            given = f"{len(value)}" if isinstance(value, tuple | list) else type(value).__name__
            raise InputError(
                f"input {self.name!r} must be a tuple or list of {len(self.items)}, got {given}"
            )
        for item, part in zip(self.items, value, strict=True):
            item.read(part, tensors)


@dataclass(frozen=True)
class Entries:
    """The keys of a mapping that the model reads."""

    name: str
    entries: Mapping[Hashable, "Argument"]
    absent: frozenset[Hashable] = frozenset()  # keys that the model looked for in vain
    exhaustive: bool = False  # the model walks the mapping, so it would read any other key too
    ordered: bool = False  # and its answer depends on their order

    @cached_property
    def _all_tensors(self) -> Callable[[Any], Any] | None:
        """One call in C for the usual case: a dict of many columns."""
        are_tensors = all(isinstance(entry, Tensor) for entry in self.entries.values())
        return itemgetter(*self.entries) if are_tensors and len(self.entries) > 1 else None

    def read(self, value: Any, tensors: list[Any]) -> None:
        if type(value) is not dict:
            if not isinstance(value, Mapping):
                kind = type(value).__name__
                raise InputError(f"input {self.name!r} must be a mapping, not {kind}")
            value = self._as_dict(value)
        if self.exhaustive or self.absent:
            self._refuse_other_keys(value)
            if self.ordered:
                _require_order(f"the keys of input {self.name!r}", list(value), list(self.entries))
        try:
            if self._all_tensors:
                tensors += self._all_tensors(value)
            else:
                for key, entry in self.entries.items():
                    entry.read(value[key], tensors)
        except KeyError:
            missing = ", ".join(repr(key) for key in self.entries if key not in value)
            raise InputError(f"input {self.name!r} lacks {missing}") from None

    def _as_dict(self, value: Mapping[Any, Any]) -> dict[Any, Any]:
        """Never index a key that is not there: a defaultdict would add it."""
        return {key: value[key] if key in self.entries else None for key in value}

    def _refuse_other_keys(self, value: Mapping[Any, Any]) -> None:
        for key in value:
            if key not in self.entries and (self.exhaustive or key in self.absent):
                raise InputError(
                    f"input {self.name!r} has the key {key!r}, which the model would read but "
                    "the example lacked. Capture again with it"
                )


def _require_order(what: str, keys: Sequence[Hashable], expected: Sequence[Hashable]) -> None:
    """Keys that are missing or spare get an error of their own."""
    if list(keys) != list(expected) and set(keys) == set(expected):
        raise InputError(
            f"the model's answer depends on the order of {what}. "
            f"Give them in the example's: {', '.join(map(repr, expected))}"
        )


@dataclass(frozen=True)
class Fields:
    """A dataclass."""

    name: str
    fields: Mapping[str, "Argument"]

    def read(self, value: Any, tensors: list[Any]) -> None:
        for attribute, part in self.fields.items():
            if not hasattr(value, attribute):
                raise InputError(f"input {self.name!r} lacks the attribute {attribute!r}")
            part.read(getattr(value, attribute), tensors)


@dataclass(frozen=True)
class Jagged:
    """TorchRec's KeyedJaggedTensor, or a mapping with its `lengths`, `values` and any `weights`."""

    name: str
    keys: tuple[str, ...]
    is_weighted: bool

    @cached_property
    def fields(self) -> Mapping[str, Tensor]:
        parts = ("lengths", "values", "weights")[: 2 + self.is_weighted]
        return {part: Tensor(f"{self.name}.{part}") for part in parts}

    def read(self, value: Any, tensors: list[Any]) -> None:
        """The lengths get a row for each key."""
        parts = value if isinstance(value, Mapping) else self._parts(value)
        if (parts.get("weights") is not None) != self.is_weighted:
            how = "lacks" if self.is_weighted else "has"
            raise InputError(f"input {self.name!r} {how} weights, unlike the example")
        if missing := [part for part in self.fields if not is_tensor(parts.get(part))]:
            raise InputError(f"input {self.name!r} lacks the tensor {missing[0]!r}")
        lengths, *rest = (parts[part] for part in self.fields)
        if lengths.ndim == 1 and self.keys:
            batch, spare = divmod(lengths.shape[0], len(self.keys))
            if spare:
                raise InputError(
                    f"input {self.name!r} has {len(lengths)} lengths for {len(self.keys)} keys"
                )
            lengths = lengths.reshape(len(self.keys), batch)
        tensors += lengths, *rest

    def _parts(self, value: Any) -> dict[str, Any]:
        if not hasattr(value, "variable_stride_per_key"):
            kind = type(value).__name__
            raise InputError(f"input {self.name!r} must be a KeyedJaggedTensor, not {kind}")
        if tuple(value.keys()) != self.keys:
            raise InputError(
                f"input {self.name!r} has the keys {value.keys()}, and the example had "
                f"{list(self.keys)}. Its method `permute` picks and orders them"
            )
        if value.variable_stride_per_key() or value.inverse_indices_or_none():
            raise InputError(f"input {self.name!r} must have one batch size for all its keys")
        weights = value.weights_or_none()
        return {"lengths": value.lengths(), "values": value.values(), "weights": weights}


Argument: TypeAlias = Tensor | Frozen | Items | Entries | Fields | Jagged


@dataclass(frozen=True, repr=False)
class Described:
    """What a file keeps of a value that it cannot hold. Only `text` tells two of a kind apart."""

    kind: str
    text: str

    @classmethod
    def of(cls, value: Any) -> "Described":
        if isinstance(value, Described):
            return value
        kind = f"{type(value).__module__}.{type(value).__qualname__}"
        is_named = isinstance(value, enum.Enum | np.dtype) or kind in _NAMED_BY_REPR
        return cls(kind, repr(value) if is_named else "")

    def __repr__(self) -> str:
        return self.text or f"<a {self.kind}>"


_NAMED_BY_REPR = {
    *("torch.dtype", "torch.device", "torch.layout", "torch.memory_format"),
    *("builtins.type", "builtins.ellipsis", "builtins.range", "builtins.slice"),
}


def same_value(given: Any, frozen: Any) -> bool:
    if given is frozen:
        return True
    if isinstance(frozen, Described) and frozen.text:
        return Described.of(given) == frozen
    if type(given) is not type(frozen) or is_tensor(given):
        return False
    if isinstance(given, float | complex | np.inexact):
        return repr(given) == repr(frozen)  # NaN is NaN, and -0.0 is not 0.0
    if isinstance(given, tuple | list):
        return len(given) == len(frozen) and all(map(same_value, given, frozen))
    if isinstance(given, dict):
        return given.keys() == frozen.keys() and all(same_value(given[k], frozen[k]) for k in given)
    equal = given == frozen
    return isinstance(equal, bool | np.bool_) and bool(equal)


def bind(parameters: inspect.Signature, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """Each argument that was given, by name, in the parameters' order. `*args` are `args.0`..."""
    named: dict[str, Any] = {}
    for name, value in parameters.bind_partial(*args, **kwargs).arguments.items():
        kind = parameters.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            named.update({f"{name}.{index}": item for index, item in enumerate(value)})
        elif kind is inspect.Parameter.VAR_KEYWORD:
            named.update(value)
        else:
            named[name] = value
    return named


_Step: TypeAlias = tuple[Argument, int | str]  # an argument, and its position or keyword


@dataclass(frozen=True)
class Arguments:
    """The model's parameters, and the example's argument for each that it gave."""

    parameters: inspect.Signature
    given: Mapping[str, Argument]
    keyword_order: tuple[str, ...] = ()  # of `**kwargs`, if the answer depends on it
    _forms: dict[Hashable, list[_Step]] = field(default_factory=dict, compare=False, repr=False)

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the order of the graph's inputs."""
        form = (len(args), *kwargs)
        if (steps := self._forms.get(form)) is None:
            steps = self._match(len(args), list(kwargs))
            if len(self._forms) < 64:
                self._forms[form] = steps
        tensors: list[Any] = []
        for argument, place in steps:
            argument.read(args[place] if isinstance(place, int) else kwargs[place], tensors)
        return tensors

    @property
    def bare_count(self) -> int | None:
        """The number of arguments, if passed by position they are exactly the graph's inputs."""
        try:
            steps = self._match(len(self.given), [])
        except InputError:
            return None
        bare = [isinstance(a, Tensor) and place == i for i, (a, place) in enumerate(steps)]
        return len(steps) if all(bare) else None

    def _match(self, count: int, keywords: Sequence[str]) -> list[_Step]:
        """Where each argument stands in a call of this form. Worked out once for each form."""
        expected = f"the example gave {', '.join(map(repr, self.given)) or 'none'}"
        try:
            places = bind(self.parameters, range(count), {name: name for name in keywords})
        except TypeError as error:
            raise InputError(f"{error}: {expected}") from None
        ordered = [name for name in keywords if name in self.keyword_order]
        _require_order("its keywords", ordered, self.keyword_order)

        steps: list[_Step] = []
        for name, argument in self.given.items():
            if name in places:
                steps.append((argument, places.pop(name)))
            elif not (
                isinstance(argument, Frozen) and same_value(self._default(name), argument.value)
            ):
                raise InputError(f"argument {name!r} is missing: {expected}")
        for name, place in places.items():
            if (default := self._default(name)) is inspect.Parameter.empty:
                raise InputError(f"argument {name!r} was not captured: {expected}")
            steps.append((Frozen(name, default), place))  # to spell out a default changes nothing
        return steps

    def _default(self, name: str) -> Any:
        parameter = self.parameters.parameters.get(name)
        return parameter.default if parameter else inspect.Parameter.empty
