"""`fusion-backend update`: new weights, or deltas, written into a saved file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fusion_backend import artifact
from fusion_backend.calling.definition import Lineage
from fusion_backend.cli.writing import check_target
from fusion_backend.errors import FusionError, InputError
from fusion_backend.model import FusedModel
from fusion_backend.symbol import Symbol
from fusion_backend.updating.update import update_model

# It is never called, and no variable may change what is saved.
_OPTIONS = {"fold_budget_mb": 0, "strict": False, "tune": False}


def update(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A .fused file.")],
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Safetensors files of weights, or .delta files."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="The file to write. Default: MODEL."),
    ] = None,
) -> None:
    """Write new weights, or deltas, into a saved model. It needs no torch."""
    are_deltas = {file.suffix.lower() == ".delta" for file in files}
    if len(are_deltas) > 1:
        raise typer.BadParameter("give either weights or .delta files", param_hint="FILE...")
    check_target(target := output or model, "--output", list(map(str, files)))
    fast = _open(model)
    if are_deltas.pop():
        lineage = _apply_deltas(fast, files)
        artifact.save(*fast._snapshot(), target, lineage)
        print(f"Wrote {target}, with the deltas up to number {lineage.sequence}")
    else:
        weights = {name: x for file in files for name, x in artifact.read_weights(file).items()}
        fast.update_weights(weights)
        fast.save(target)
        print(f"Wrote {target}, with {len(weights)} new weights. Earlier deltas do not fit it")


def _open(path: Path) -> FusedModel:
    with artifact.reading(path) as definition:
        return FusedModel(Symbol(**vars(definition)), _OPTIONS)


def _apply_deltas(fast: FusedModel, files: Sequence[Path]) -> Lineage:
    """In the order of their numbers. Those that the model has already are passed over."""
    lineage, numbered = fast._symbol._lineage, dict[int, Path]()
    for file in files:
        if (delta := artifact.read_delta(file)).model != lineage.model:
            raise FusionError(f"{file} is for the model {delta.model}, not {lineage.model}")
        if (other := numbered.setdefault(delta.sequence, file)) != file:
            raise FusionError(f"{other} and {file} are both number {delta.sequence}")
    for number in sorted(x for x in numbered if x > lineage.sequence):
        if number != lineage.sequence + 1:
            raise FusionError(f"delta {lineage.sequence + 1} is missing before {numbered[number]}")
        delta = artifact.read_delta(numbered[number])
        try:
            update_model(fast, delta.weights, delta.rows)
        except InputError as error:
            raise FusionError(f"{numbered[number]}: {error}") from None
        lineage = lineage._replace(sequence=number)
    return lineage
