"""The flags that commands share. Those of the options come from the table in config.py."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from fusion_backend import config

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .fused or .pt2 file, MXNet's model-symbol.json, module:function or a hub name.",
    ),
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that a hub model brings.")
]
INPUT_HELP = "A .npz, .npy or JSON file, or - for stdin. NAME=FILE says which input a file is."
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="FILE",
        help=f"{INPUT_HELP} Default: the model's example, else made-up values.",
    ),
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="DIM=N", help="The size of a free dimension, such as d1=128."),
]


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each option. It gets those that were given as `options`."""
    settings = [setting for setting in config.SETTINGS if setting.is_option]

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        given = {setting.name: arguments.pop(setting.name) for setting in settings}
        command(**arguments, options={name: x for name, x in given.items() if x is not None})

    own = [x for x in inspect.signature(command).parameters.values() if x.name != "options"]
    parameters = [*own, *map(_parameter, settings)]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {x.name: x.annotation for x in parameters}
    return wrapped


def _parameter(setting: config.Setting) -> inspect.Parameter:
    def check(value: Any) -> Any:
        try:
            if value is not None:
                setting.parse(value)
        except ValueError as expected:
            raise typer.BadParameter(f"{value!r}: expected {expected}") from None
        return value

    flag = setting.name.replace("_", "-")
    is_switch = isinstance(setting.default, bool)
    default = ("on" if setting.default else "off") if is_switch else setting.default
    default = ",".join(default) if isinstance(default, tuple) else default
    fallback = f"Default: ${setting.variables[0]}" + (f", else {default}." if default else ".")
    option = typer.Option(
        f"--{flag}/--no-{flag}" if is_switch else f"--{flag}",
        help=f"{setting.help} {fallback}",
        metavar=None if is_switch else _metavar(setting),
        show_default=False,
        callback=check,
        rich_help_panel="Backend options",
    )
    annotation = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _metavar(setting: config.Setting) -> str:
    """A setting's kind shows in what it makes of a text."""
    if isinstance(setting.default, str):
        return "WORD"
    return {int: "N", tuple: "NAMES"}.get(type(setting.parse("1")), "PATH")
