"""One of dynamo's graphs as it is called: fused where it can be, and else in torch."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from fusion_backend import config
from fusion_backend._util.decline import Decline, require
from fusion_backend._util.locks import LockPerProcess
from fusion_backend.calling.arguments import same_value
from fusion_backend.dynamo.admission import admit, needs_gradients
from fusion_backend.dynamo.inputs import Inputs
from fusion_backend.dynamo.split import split
from fusion_backend.dynamo.template import Template
from fusion_backend.errors import CaptureError, FusionError, IdOutOfRangeError, InputError
from fusion_backend.importers.torch.capture import trace_model
from fusion_backend.precision import Precision

_logger = logging.getLogger("fusion_backend")

_MAX_TEMPLATES = 8
_NEEDS_GRADIENTS = "it needs gradients. For inference, call the model under torch.no_grad()"


class CompiledGraph:
    """The export waits for the first call, which has real values, and is outside dynamo."""

    def __init__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        options: Mapping[str, Any],
        precision: Precision,
    ) -> None:
        self._module, self._options, self._precision = module, options, precision
        self._is_strict = config.resolve(options).strict
        # Mostly one. Another is made for other floats, and for sizes that take another path.
        self._templates: list[tuple[list[float], Template]] = []
        self._lock = LockPerProcess()
        self._logged: set[str] = set()
        self._why_not_fused = ""  # why no call can be fused
        self._why_no_template = ""  # why no further template can be made
        try:
            require(not needs_gradients(module.graph), _NEEDS_GRADIENTS)
            admit(module.graph, example_inputs)
            self._inputs = Inputs(module.graph, example_inputs)
            self._split = split(module, self._inputs)
        except Decline as reason:
            self._why_not_fused = str(reason)

    def run(self, *args: Any) -> Any:
        if self._why_not_fused:
            return self._run_in_torch(args, self._why_not_fused)
        try:
            return self._split.tail(args, self._run_fused(args))
        except Decline as decline:
            reason, is_lasting = str(decline), False
        except CaptureError as error:
            reason, is_lasting = str(error), True
        result = self._run_in_torch(args, reason)
        if is_lasting:  # only now is it known that the fault was not in this call's values
            self._why_no_template = reason
        return result

    def _run_fused(self, args: Sequence[Any]) -> Any:
        inputs = self._inputs
        data, weights, floats = inputs.data(args), inputs.weights(args), inputs.floats(args)
        known = len(self._templates)
        for frozen, template in self._templates:
            if not all(map(same_value, floats, frozen)):
                continue
            try:
                return template.model_for(weights, data)(*data)
            except IdOutOfRangeError:
                raise
            except InputError as error:
                require(not template.accepts(data), str(error))

        with self._lock():
            if len(self._templates) == known:
                self._templates.append((floats, self._trace(data, weights, floats)))
        return self._run_fused(args)

    def _trace(self, data: list[Any], weights: list[Any], floats: list[float]) -> Template:
        require(not self._why_no_template, self._why_no_template)
        require(len(self._templates) < _MAX_TEMPLATES, "its numbers or sizes vary too much")
        inputs = self._inputs
        trace = trace_model(
            self._split.core, (*data, *weights, *floats), None, inputs.dynamic_shapes()
        )
        try:
            # The trace saw contiguous tensors, of which `contiguous` and `reshape` make no copy.
            are_seen = inputs.changed == trace.interface.updates.keys()
            require(
                are_seen or all(x.is_contiguous() for x in data),
                "whether it changes an input depends on that input's strides",
            )
            return Template(trace, inputs, self._options, self._precision)
        except Decline as reason:
            raise CaptureError(str(reason)) from None

    def _run_in_torch(self, args: Sequence[Any], reason: str) -> Any:
        if self._is_strict:
            raise FusionError(f"strict is on, and a graph would run in torch: {reason}")
        result = self._module.forward(*args)
        if reason == _NEEDS_GRADIENTS:
            _warn_of_gradients()
        elif reason not in self._logged and len(self._logged) < _MAX_TEMPLATES:
            self._logged.add(reason)
            _warn(reason)
        return result


def _warn(reason: str) -> None:
    _logger.warning("a graph of torch.compile runs in torch: %s", reason)


@functools.cache
def _warn_of_gradients() -> None:
    _warn(_NEEDS_GRADIENTS)
