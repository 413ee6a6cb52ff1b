"""The bar that long work shows: on a terminal alone, and gone when the work is done."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def progress_bar() -> "Progress":
    from rich.console import Console  # a process that only loads and answers does not wait
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
