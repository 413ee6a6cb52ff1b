"""The look that all commands share."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_NOTICEABLE_SECONDS = 1.0


def make_console(stderr: bool = False) -> Console:
    """Prints text as it is: a path, a shape or a variable's value may hold brackets and colons."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def column(header: str = "", justify: Literal["left", "right"] = "left") -> Column:
    """On a narrow terminal it wraps a long word, where rich's default would cut it short."""
    return Column(header, justify=justify, overflow="fold")


def make_table(*columns: Column) -> Table:
    has_header = any(each.header for each in columns)
    return Table(*columns, box=None, show_header=has_header, header_style="dim")


def heading(console: Console, text: str) -> None:
    console.print(f"\n{text}", style="bold")


@contextlib.contextmanager
def progress(work: str) -> Iterator[None]:
    """A spinner on a terminal. Work that took a while leaves a line, which a log gets too."""
    console, start = make_console(stderr=True), time.perf_counter()
    with console.status(Text(work)) if console.is_terminal else contextlib.nullcontext():
        yield
    if (seconds := time.perf_counter() - start) > _NOTICEABLE_SECONDS:
        console.print(f"{work}: {seconds:.1f} s", style="dim", soft_wrap=True)


def warn(text: str) -> None:
    _say(("warning: ", "bold yellow"), text)


def complain(text: str) -> None:
    _say(("error: ", "bold red"), text)


def _say(label: tuple[str, str], text: str) -> None:
    make_console(stderr=True).print(Text.assemble(label, text), soft_wrap=True)
