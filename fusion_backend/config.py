"""Options and their environment variables: one table for parsing, `info` and the docs."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fusion_backend.errors import OptionError, suggest

# The work that the runtime leaves out. `disable_patterns` takes these names too.
SKIPS = ("padding", "unread_rows", "masked_blocks", "shared_values")

_SWITCH = {"0": False, "false": False, "off": False, "1": True, "true": True, "on": True}


def _switch(value: Any) -> bool:
    try:
        return _SWITCH[str(value).strip().lower()]
    except KeyError:
        raise ValueError("0 or 1, true or false, on or off") from None


def _at_least(lowest: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        text = str(value).strip()
        if not text.isdecimal() or int(text) < lowest:
            raise ValueError(f"a whole number from {lowest} up")
        return int(text)

    return parse


def _names(value: Any) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    if not isinstance(parts, list | tuple | set) or not all(isinstance(p, str) for p in parts):
        raise ValueError("names, in a list or separated by commas")
    return tuple(part.strip() for part in parts if part.strip())


def _keep_or_zero(value: Any) -> str:
    if (word := str(value).strip().lower()) not in ("keep", "zero"):
        raise ValueError("keep or zero")
    return word


def _path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a path")
    return os.path.expanduser(value)


@dataclass(frozen=True)
class Setting:
    name: str
    variables: tuple[str, ...]  # the first that is set wins
    parse: Callable[[Any], Any]
    default: Any
    help: str
    is_option: bool = True  # whether a keyword argument can give it

    def variable(self) -> str | None:
        """The variable in force. An empty one counts as unset."""
        return next((name for name in self.variables if os.environ.get(name, "").strip()), None)


SETTINGS = (
    Setting(
        "backend",
        ("FUSION_SUBGRAPH_BACKEND", "MXNET_SUBGRAPH_BACKEND"),
        _names,
        ("ONEDNN",),
        "The backend. Several, with commas, run in order.",
    ),
    Setting(
        "node_elimination",
        ("FUSION_NODE_ELIMINATION", "MXNET_NODE_ELIMINATION"),
        _switch,
        True,
        "Merge nodes that compute the same from the same values and parameters.",
    ),
    Setting(
        "safe_accumulation",
        ("FUSION_SAFE_ACCUMULATION", "MXNET_SAFE_ACCUMULATION", "MXNET_ENFORCE_SAFE_ACCUMULATION"),
        _switch,
        False,
        "Add up float32 in float64: in sums, means, norms, softmax and embedding bags.",
    ),
    Setting(
        "disable_patterns",
        ("FUSION_DISABLE_PATTERNS",),
        _names,
        (),
        f"Names of patterns to turn off, or of these ways to skip work: {', '.join(SKIPS)}.",
    ),
    Setting(
        "padded_outputs",
        ("FUSION_PADDED_OUTPUTS",),
        _keep_or_zero,
        "keep",
        "With `zero`, an output's padded positions may be zeros, so that they can be skipped too.",
    ),
    Setting(
        "threads",
        ("FUSION_NUM_THREADS",),
        _at_least(1),
        None,
        "Threads for one call: by default torch's count, at most the affinity and the CPU quota.",
    ),
    Setting(
        "strict",
        ("FUSION_STRICT",),
        _switch,
        False,
        "Raise where a node would run in torch, oneDNN is missing, or a precision is emulated "
        "or far off.",
    ),
    Setting(
        "tune",
        ("FUSION_TUNE",),
        _switch,
        False,
        "Choose kernels by measuring them, once for each shape.",
    ),
    Setting(
        "cache_dir",
        ("FUSION_CACHE_DIR",),
        _path,
        None,
        "Where tuned choices are kept: by default fusion-backend in the user's cache folder.",
    ),
    Setting(
        "fold_budget_mb",
        ("FUSION_FOLD_BUDGET_MB",),
        _at_least(0),
        256,
        "Memory for embedding tables that are folded through a layer. 0 turns that off.",
    ),
    Setting(
        "verbose",
        ("FUSION_SUBGRAPH_VERBOSE", "MXNET_SUBGRAPH_VERBOSE"),
        _switch,
        False,
        "Log each decision of the patterns.",
        is_option=False,
    ),
    Setting(
        "verify",
        ("FUSION_VERIFY",),
        _switch,
        False,
        "Check each fused node against its subgraph in every call, which is slow.",
        is_option=False,
    ),
    Setting(
        "onednn_library",
        ("FUSION_ONEDNN_LIBRARY",),
        _path,
        None,
        "The path of the libdnnl.so.3 to use.",
        is_option=False,
    ),
)


@dataclass(frozen=True)
class Options:
    """Every setting's value, for one call that builds something."""

    backend: tuple[str, ...]
    node_elimination: bool
    safe_accumulation: bool
    disable_patterns: tuple[str, ...]
    padded_outputs: str
    threads: int | None
    strict: bool
    tune: bool
    cache_dir: str | None
    fold_budget_mb: int
    verbose: bool
    verify: bool
    onednn_library: str | None
    sources: Mapping[str, str]  # the argument or variable that gave each value, for errors

    def skips(self, name: str) -> bool:
        """Whether this one of `SKIPS` is on."""
        return name not in map(str.lower, self.disable_patterns)


def resolve(arguments: Mapping[str, Any]) -> Options:
    """Take each setting from its argument, else from its variable, else from its default."""
    known = [setting.name for setting in SETTINGS if setting.is_option]
    for name in arguments:
        if name not in known:
            raise OptionError(f"unknown option {name!r}. {suggest(name, known)}")

    values, sources = {}, {}
    for setting in SETTINGS:
        source, given = setting.name, arguments.get(setting.name)
        if given is None or (isinstance(given, str) and not given.strip()):
            if (variable := setting.variable()) is None:
                values[setting.name] = setting.default
                continue
            source, given = variable, os.environ[variable]
        try:
            values[setting.name], sources[setting.name] = setting.parse(given), source
        except ValueError as expected:
            raise OptionError(f"{source}={given!r} is not valid: expected {expected}") from None
    return Options(**values, sources=sources)
