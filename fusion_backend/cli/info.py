"""`fusion-backend info`: what a model bound in this environment would run on."""

import os
import platform
from importlib import metadata
from typing import Any

from rich.console import Console

from fusion_backend import config, native, onednn
from fusion_backend.cli.output import column, heading, make_table
from fusion_backend.runtime.cpus import thread_count
from fusion_backend.subgraph.backends import choose_backends
from fusion_backend.subgraph.registry import find_backend, list_backends


def gather() -> dict[str, Any]:
    """The facts, in types that JSON has. Raises what binding a model here would raise."""
    options = config.resolve({})
    library = onednn.load(options.onednn_library)
    named = options.onednn_library and onednn.Choice(
        options.onednn_library, "FUSION_ONEDNN_LIBRARY names it"
    )
    choice = named or onednn.choose()
    return {
        "versions": {
            "fusion-backend": metadata.version("fusion-backend"),
            "torch": _version("torch"),
            "python": platform.python_version(),
        },
        "onednn": library
        and {"version": library.version, "isa": library.isa, "path": library.path},
        "onednn_choice": {"why": choice.why, "passed_over": choice.passed_over},
        "isa": native.isa(),
        "threads": thread_count(options.threads),
        "backends_in_use": [name for name, _ in choose_backends(options)],
        "backends": {
            name: [pattern.name for pattern in find_backend(name)[1]] for name in list_backends()
        },
        "settings": {
            setting.name: {
                "value": getattr(options, setting.name),
                "variables": setting.variables,
                "set_by": setting.variable(),
                "help": setting.help,
            }
            for setting in config.SETTINGS
        },
    }


def show(console: Console, facts: dict[str, Any]) -> None:
    library = facts["onednn"]
    machine = make_table(column(), column())
    for name, version in facts["versions"].items():
        machine.add_row(name, version or "not installed")
    if library:
        machine.add_row(
            "oneDNN", f"{library['version']}, {library['isa']}\n{_text(library['path'])}"
        )
    else:
        machine.add_row("oneDNN", "not found")
    machine.add_row("why", facts["onednn_choice"]["why"])
    for reason in facts["onednn_choice"]["passed_over"]:
        machine.add_row("passed over", _text(reason))
    machine.add_row("own kernels", facts["isa"])
    machine.add_row("threads", str(facts["threads"]))
    console.print(machine)

    heading(console, "Backends")
    backends = make_table(column("name"), column("patterns, in order"))
    for name, patterns in facts["backends"].items():
        mark = " (in use)" if name in facts["backends_in_use"] else ""
        backends.add_row(name + mark, _text(patterns))
    console.print(backends)

    heading(console, "Variables")
    variables = make_table(column("name"), column("value"), column("meaning"))
    for setting in facts["settings"].values():
        is_set = setting["set_by"] is not None
        variables.add_row(
            setting["set_by"] or setting["variables"][0],
            _text(setting["value"]) + (" (set)" if is_set else ""),
            setting["help"],
            style="bold" if is_set else None,
        )
    console.print(variables)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        value = ", ".join(value) or None
    # A variable or a path may hold bytes that no terminal can be sent.
    return "-" if value is None else os.fsencode(str(value)).decode(errors="replace")
