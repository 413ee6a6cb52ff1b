"""The look that all commands share."""

from typing import Literal

from rich.console import Console
from rich.table import Column, Table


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
