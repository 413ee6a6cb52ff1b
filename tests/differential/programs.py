"""Random models, written as Python source so that a failure can be read and run.

Each line is run as it is written, on the inputs of every call that the model will get. So no op
needs a shape rule: a line that eager refuses is left out, and a size is free if the calls differ.
"""

import math
import re
from dataclasses import dataclass

import torch
from torch import nn

from tests.helpers import Lambda, randomise

CALLS = 3
_NAMES = {"torch": torch, "nn": nn, "F": nn.functional, "inf": math.inf, "nan": math.nan}
_WIDTHS = (4, 3, 8, 1, 2, 5, 7, 13, 16, 17, 24, 32, 33, 67)


class Rejected(Exception):
    """Eager cannot run the line."""


def fixed(size):
    """A size is a tuple, with its value in each call."""
    return size if isinstance(size, tuple) else (size,) * CALLS


@dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: str = "float32"
    rows: int | None = None  # of the table that it holds ids for
    is_one_row: bool = False  # whether it repeats one row, and so may be a shared input

    def tensor(self, call, generator):
        return self.repeated(self.distinct_rows(call, generator), call)

    def repeated(self, x, call):
        return x.repeat_interleave(self.shape[0][call], 0) if self.is_one_row else x

    def distinct_rows(self, call, generator):
        shape, dtype = [size[call] for size in self.shape], getattr(torch, self.dtype)
        shape[:1] = [1] if self.is_one_row else shape[:1]
        if self.rows:
            return torch.randint(self.rows, shape, generator=generator).to(dtype)
        values = torch.randn(shape, generator=generator)
        return values > -0.5 if dtype == torch.bool else values.to(dtype)


@dataclass(frozen=True)
class Program:
    inputs: dict
    parts: dict  # the source of each module and constant
    lines: tuple
    outputs: tuple
    seed: int  # of its weights, its inputs' values, and the options that it is tried with

    @property
    def source(self):
        body = "".join(f"    {line}\n" for line in self.lines)
        names = ", ".join([*self.inputs, *self.parts])
        return f"def forward({names}):\n{body}    return {', '.join(self.outputs)},\n"

    @property
    def mutates(self):
        return any(not re.match(r"v\d+ = ", line) or "inplace" in line for line in self.lines)

    def model(self):
        scope = dict(_NAMES)
        exec(self.source, scope)
        parts = [_part(name, source, self.seed) for name, source in self.parts.items()]
        return Lambda(scope["forward"], *parts)

    def __repr__(self):
        sizes = {
            name: [size[0] if len(set(size)) == 1 else size for size in x.shape]
            for name, x in self.inputs.items()
        }
        inputs = [
            f"# {name}: {x.dtype}{sizes[name]}{', one row' * x.is_one_row}"
            for name, x in self.inputs.items()
        ]
        parts = [f"{name} = {source}" for name, source in self.parts.items()]
        return "\n".join(["", *inputs, *parts, self.source])


def _part(name, source, seed):
    seed += int(name[1:])
    torch.default_generator.manual_seed(seed)
    part = eval(source, dict(_NAMES))
    return randomise(part, seed) if isinstance(part, nn.Module) else part


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    dtype: torch.dtype

    @property
    def rank(self):
        return len(self.shape)

    def size(self, axis):
        """The size of an axis that must be fixed, as a layer's width is."""
        if not -self.rank <= axis < self.rank or len(set(self.shape[axis])) > 1:
            raise Rejected
        return self.shape[axis][0]

    def has_fixed(self, axis):
        return -self.rank <= axis < self.rank and len(set(self.shape[axis])) == 1

    def __str__(self):
        return self.name


class Writer:
    """`random` makes every choice. The first of any options is the simplest, for shrinking."""

    def __init__(self, random, max_elements=150_000):
        self.random, self.seed, self._max_elements = random, random.randrange(2**20), max_elements
        self.inputs, self.parts, self.lines, self.values = {}, {}, [], []
        self._scopes = [dict(_NAMES) for _ in range(CALLS)]
        self._generator = torch.Generator().manual_seed(0)
        self.batch = (self.pick(3, 2, 1, 5, 8), self.pick(1, 4, 7, 2), self.pick(6, 0, 17, 70))
        self.length = (self.pick(5, 4, 7), self.pick(3, 2, 9, 1), self.pick(6, 16, 19))
        self.side = (self.pick(7, 6, 9), self.pick(5, 8), self.pick(12, 13))
        self._shares = self.chance(0.25)

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.randrange(100) >= 100 * (1 - probability)

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def either(self, a, operator, b):
        return "({} {} {})".format(*self.pick((a, operator, b), (b, operator, a)))

    def width(self):
        return self.pick(0, 128, 259) if self.chance(0.03) else self.pick(*_WIDTHS)

    def axis(self, x):
        if not x.rank:
            raise Rejected
        return self.random.randrange(x.rank) - self.pick(0, x.rank)

    def input(self, *shape, **kind):
        if self._shares and shape[:1] == (self.batch,):
            kind.setdefault("is_one_row", self.chance(0.6))
        name, spec = f"x{len(self.inputs)}", Input(tuple(map(fixed, shape)), **kind)
        if any(math.prod(sizes) > self._max_elements for sizes in zip(*spec.shape, strict=True)):
            raise Rejected
        self.inputs[name] = spec
        for call, scope in enumerate(self._scopes):
            scope[name] = spec.tensor(call, self._generator)
        return self._value(name, is_shared=not spec.rows)

    def part(self, source):
        """A module or a constant. One that the model has already is mostly shared."""
        known = [name for name, other in self.parts.items() if other == source]
        if known and self.chance(0.4):
            return known[0]
        name = f"p{len(self.parts)}"
        try:
            part = _part(name, source, self.seed)
        except (ValueError, RuntimeError, AssertionError, ZeroDivisionError) as error:
            raise Rejected from error
        self.parts[name] = source
        for scope in self._scopes:
            scope[name] = part
        return name

    def constant(self, *shape):
        return self.part(f"torch.randn({list(shape)})")

    def let(self, expression, *, is_shared=True):
        name = f"v{len(self.lines)}"
        self.do(f"{name} = {expression}")
        results = [scope[name] for scope in self._scopes]
        is_large = any(x.numel() > self._max_elements for x in results)
        if is_large or len({x.dim() for x in results}) > 1:
            self.lines.pop()
            raise Rejected
        return self._value(name, is_shared)

    def do(self, statement):
        code = compile(statement, "<line>", "exec")
        try:
            for scope in self._scopes:
                exec(code, scope)
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            raise Rejected from error
        self.lines.append(statement)

    def _value(self, name, is_shared):
        shape = tuple(zip(*(scope[name].shape for scope in self._scopes), strict=True))
        value = Value(name, shape, self._scopes[0][name].dtype)
        self.values += [value] * is_shared
        return value

    def tensor(self, fits=lambda x: True, *otherwise):
        """A float value that `fits`, mostly the latest, or else a new input of that shape."""
        found = [x for x in self.values if x.dtype == torch.float32 and fits(x)]
        if found:
            return self.pick(*found) if self.chance(0.25) else found[-1]
        inner = self.pick((), (self.length,), (self.width(),), (self.pick(2, 3), self.length))
        return self.input(*(otherwise or (self.batch, *inner, self.width())))

    def like(self, x):
        """Another operand for `x`: an earlier value, or a new one that may be broadcast."""
        earlier = [y for y in self.values if y.shape == x.shape and y.dtype == x.dtype]
        if earlier and self.chance(0.5):
            return self.pick(*earlier)
        shape = list(x.shape)
        if self.chance(0.5):
            shape = [self.pick(size, fixed(1)) for size in shape][self.pick(0, 0, 1, 2) :]
        if all(len(set(size)) == 1 for size in shape) and self.chance(0.7):
            return self.constant(*(size[0] for size in shape))
        larger = [self.pick(2, 3)] if self.chance(0.05) else []
        return self.input(*larger, *shape)

    def program(self):
        """Each value that nothing reads is an output, and now and then another is too."""
        expressions = " ".join(x.split(" = ")[-1] for x in self.lines)
        read = set(re.findall(r"(?<!_like\()\b[vxp]\d+\b", expressions))
        made = [line.split(" = ")[0] for line in self.lines if re.match(r"v\d+ = ", line)]
        outputs = [name for name in made if name not in read] or made[-1:]
        while not outputs or self.chance(0.2):
            outputs.append(self.pick(*self.values or [self.input(self.batch, 4)]).name)
        if self._shares:  # one input at least must have all its rows
            outputs.append(self.input(self.batch, is_one_row=False).name)
        used = set(re.findall(r"\b[xp]\d+\b", " ".join([*self.lines, *outputs])))
        inputs, parts = (
            {name: x for name, x in table.items() if name in used}
            for table in (self.inputs, self.parts)
        )
        return Program(inputs, parts, tuple(self.lines), tuple(outputs), self.seed)
