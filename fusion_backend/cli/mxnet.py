"""An MXNet symbol as a command's MODEL, and the flags that go with it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import fusion_backend as fb
from fusion_backend.cli.output import progress

_PANEL = "For MXNet's model-symbol.json"
_SHAPE = re.compile(
    r"(?:(?P<name>.+)=)?\s*[(\[]?(?P<sizes>\s*\d{1,12}(\s*[,x]\s*\d{1,12})*)[\s,]*[)\]]?"
)

InputShapes = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape",
        metavar="NAME=SHAPE",
        help="An example's shape, such as data=1,3,224,224. Give it once for each input.",
        rich_help_panel=_PANEL,
    ),
]
Params = Annotated[
    Path | None,
    typer.Option(
        "--params",
        dir_okay=False,
        help="The weights. Default: the .params file beside the symbol.",
        rich_help_panel=_PANEL,
    ),
]


@dataclass(frozen=True)
class MXNetModel:
    symbol_file: Path
    params_file: Path | None
    input_shapes: Mapping[str, Sequence[int]]

    @classmethod
    def of(
        cls, model: str, shapes: Sequence[str] | None, params: Path | None
    ) -> "MXNetModel | None":
        """None for a MODEL of any other kind."""
        if model.lower().endswith(".json"):
            return cls(Path(model), params, dict(map(_named_shape, shapes or ())))
        if shapes or params:
            raise typer.BadParameter("--input-shape and --params are for MXNet's model-symbol.json")
        return None

    def __str__(self) -> str:
        return str(self.symbol_file)

    def read(self, options: Mapping[str, Any], outputs: Sequence[str] | None = None) -> fb.Symbol:
        with progress(f"Reading {self}"):
            files = self.symbol_file, self.params_file
            return fb.from_mxnet(
                *files, input_shapes=self.input_shapes, output_names=outputs, **options
            )


def weight_files(model: str, params: Path | None) -> list[str]:
    """Those that may hold the model's weights, and so must not be written over."""
    return [str(path) for path in ([params] if params else Path(model).parent.glob("*.params"))]


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """`data` is MXNet's usual name for an input, and may be left out."""
    if not (match := _SHAPE.fullmatch(text)):
        why = f"{text!r}: expected such as data=1,3,224,224"
        raise typer.BadParameter(why, param_hint="--input-shape")
    return (match["name"] or "data").strip(), tuple(map(int, re.findall(r"\d+", match["sizes"])))
