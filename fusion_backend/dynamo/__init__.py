"""`torch.compile(model, backend="fusion")`. Torch finds `backend` by its entry point.

Dynamo hands over graphs whose inputs are data, sizes and weights alike, and may call one graph
with the weights of many modules. So a graph is exported once, with its weights as inputs, and is
then fused and bound for each set of weights that it meets.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fusion_backend import config
from fusion_backend.dynamo.compiled import CompiledGraph
from fusion_backend.errors import OptionError
from fusion_backend.precision import Precision
from fusion_backend.subgraph.backends import choose_backends

__all__ = ["backend"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None:
        raise OptionError(f"mode={mode!r} is Inductor's. This backend takes options={{...}}")
    options = dict(options or {})
    precision = Precision(options.pop("precision", "float32"), options.pop("exclude", ()))
    choose_backends(config.resolve(options))  # a wrong name is an error, and no reason to fall back
    return CompiledGraph(module, example_inputs, options, precision).run
