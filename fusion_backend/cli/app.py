"""The commands and their flags. What needs torch is imported inside its command."""

import json
from collections.abc import Sequence
from typing import Annotated

import typer

from fusion_backend.cli import info as machine_info
from fusion_backend.cli.bench import bench
from fusion_backend.cli.explain import explain
from fusion_backend.cli.flags import Json
from fusion_backend.cli.optimize import optimize
from fusion_backend.cli.output import complain, make_console
from fusion_backend.cli.run import run
from fusion_backend.cli.serve import serve
from fusion_backend.cli.update import update
from fusion_backend.config import SETTINGS
from fusion_backend.errors import FusionError

_HELP = {setting.name: setting.help for setting in SETTINGS}

app = typer.Typer(
    help="A oneDNN subgraph fusion backend for PyTorch inference on CPUs.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # its tables cut long flags and variables short
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (optimize, run, bench, explain, update, serve):
    app.command(no_args_is_help=True)(command)


@app.command()
def demo(
    backend: Annotated[str | None, typer.Option(help=_HELP["backend"])] = None,
    threads: Annotated[int | None, typer.Option(min=1, help=_HELP["threads"])] = None,
    full: Annotated[bool, typer.Option("--full", help="List every node of both graphs.")] = False,
) -> None:
    """Fuse a Wide & Deep model, and compare its answers and its speed with eager PyTorch's."""
    from fusion_backend.cli import demo

    demo.run(make_console(), backend, threads, full)


@app.command()
def info(as_json: Json = False) -> None:
    """Show the oneDNN library, the ISA, the threads, the backends and the variables."""
    facts = machine_info.gather()
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        machine_info.show(make_console(), facts)


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, 1 if the work fails, 2 for a mistake in the arguments, or 130 on Ctrl-C."""
    try:
        app(arguments, prog_name="fusion-backend")
    except MemoryError as error:
        complain(f"out of memory: {error}".removesuffix(": "))
    except FusionError as error:
        complain(str(error))
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    raise SystemExit(1)
