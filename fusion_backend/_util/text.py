"""Times and tables, as people read them."""

from collections.abc import Sequence


def duration(seconds: float) -> str:
    """To three digits, in the unit that suits."""
    size, unit = (1, "s") if seconds >= 0.9995 else (1e-3, "ms")
    if seconds < 0.9995e-3:
        size, unit = 1e-6, "\N{MICRO SIGN}s"
    return f"{seconds / size:.3g} {unit}"


def columns(rows: Sequence[Sequence[str]], sides: str) -> str:
    """A table as text. `sides` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(line.format(*row).rstrip() for row in rows)
