"""Every private or experimental name of torch's that this package uses or patches.

Torch may move these in any release. A missing one raises an error that names the tested versions.
Each name is looked up when it is first imported from here, so code that only runs a node in torch
does not import dynamo.
"""

import operator
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from fusion_backend.errors import FusionError

TESTED_VERSIONS = ("2.13", "2.14")

_SHAPES = "torch.fx.experimental.symbolic_shapes"
_PATHS = {
    # Operators, and the modes that intercept them
    "OperatorBase": "torch._ops.OperatorBase",
    "OpOverload": "torch._ops.OpOverload",
    "HigherOrderOperator": "torch._ops.HigherOrderOperator",
    "has_dispatch_kernel": "torch._C._dispatch_has_kernel",
    "TorchDispatchMode": "torch.utils._python_dispatch.TorchDispatchMode",
    "data_property": "torch._C.TensorBase.data",
    # Nested containers of tensors
    "tree_leaves": "torch.utils._pytree.tree_leaves",
    "tree_map": "torch.utils._pytree.tree_map",
    "tree_map_only": "torch.utils._pytree.tree_map_only",
    "tree_unflatten": "torch.utils._pytree.tree_unflatten",
    # Base classes of modules
    "DropoutBase": "torch.nn.modules.dropout._DropoutNd",
    "NormBase": "torch.nn.modules.batchnorm._NormBase",
    # Export and dynamo
    "compile_lock": "torch._dynamo.convert_frame.compile_lock",
    "OptimizedModule": "torch._dynamo.eval_frame.OptimizedModule",
    "annotate": "torch.fx.traceback.annotate",
    "autocast_block": "torch._higher_order_ops.wrap.wrap_with_autocast",
    "grad_mode_block": "torch._higher_order_ops.wrap.wrap_with_set_grad_enabled",
    "set_grad_enabled": "torch._C._set_grad_enabled",
    "enter_inference_mode": "torch.autograd.grad_mode._enter_inference_mode",
    "exit_inference_mode": "torch.autograd.grad_mode._exit_inference_mode",
    "optimized_execution": "torch.jit._fuser.optimized_execution",
    # Symbolic sizes
    "get_shape_env": "torch.export.exported_program._get_shape_env",
    "bound_sympy": f"{_SHAPES}.ShapeEnv.bound_sympy",
    "replace_symbols": f"{_SHAPES}.ShapeEnv.replace",
    "suppress_guards": f"{_SHAPES}.ShapeEnv.suppress_guards",
    "guard_or_false": f"{_SHAPES}.guard_or_false",
    "statically_known_true": f"{_SHAPES}.statically_known_true",
    "uninteresting_files": f"{_SHAPES}.uninteresting_files",
    "FloorDiv": "torch.utils._sympy.functions.FloorDiv",
    "PythonPrinter": "torch.utils._sympy.printers.PythonPrinter",
    # Patched while a model is traced
    "evaluate_expr": f"{_SHAPES}.ShapeEnv.evaluate_expr",
    "fake_tolist": "torch._subclasses.FakeTensor.tolist",
    "is_exporting": "torch.compiler.is_exporting",
    "pooled_size": "torch._meta_registrations.pooling_output_shape_pad_lr",
    "reshape_as_view": "torch._refs._reshape_view_helper_core_alg",
}

# These names are only compared with. If torch changes one, it logs more, or fewer sizes stay free.
TRACING_LOGGERS = (_SHAPES, "torch.fx.experimental.recording", "torch._subclasses.fake_tensor")
SIZE_FUNCTION_PREFIX = "torch._sym_"  # as in the text of a size, such as `torch._sym_sqrt(s0)`
OPERATOR_CALL_FILE = "_ops.py"
OPERATOR_FILES = (OPERATOR_CALL_FILE, "_export", "_prims", "_refs")
FORWARDING_FILES = ("overrides.py", "_tensor.py")  # between a tensor's method and a mode


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return pkgutil.resolve_name(_PATHS[name])
    except (AttributeError, ImportError) as error:
        raise _missing(_PATHS[name]) from error


def patch(name: str, replacement: Any) -> AbstractContextManager[Any]:
    """Replace one of the names above for the length of a `with` block."""
    __getattr__(name)
    return mock.patch(_PATHS[name], replacement)


def _attribute(path: str) -> Callable[[Any], Any]:
    """A function that reads a private attribute of one of torch's objects."""
    get = operator.attrgetter(path)

    def read(owner: Any) -> Any:
        try:
            return get(owner)
        except AttributeError as error:
            raise _missing(f"{type(owner).__name__}.{path}") from error

    return read


def _missing(path: str) -> FusionError:
    return FusionError(
        f"torch {torch.__version__} has no {path}, which fusion-backend needs. "
        f"Install a version that it is tested with: torch {' or '.join(TESTED_VERSIONS)}"
    )


# Of an operator
schema_of = _attribute("_schema")
qualified_name_of = _attribute("_name")
# Of a tensor, and of its storage
version_of = _attribute("_version")
address_of = _attribute("_cdata")
# Of a module: the dicts themselves, which may be changed
submodules_of = _attribute("_modules")
buffers_of = _attribute("_buffers")
# Of what `torch.compile` returns, and of an argument of one of its graphs
original_module_of = _attribute("_orig_mod")
source_of = _attribute("source")
is_passed_as_tensor = _attribute("pass_arg_as_tensor")
# Of a symbolic size
expression_of = _attribute("node.expr")
hint_of = _attribute("node.hint")
python_type_of = _attribute("node.pytype")
shape_env_of = _attribute("node.shape_env")
# Of a shape environment, of one of its guards, and of an exported program
guards_of = _attribute("guards")
origin_of = _attribute("sloc.framework_loc")
guard_texts_of = _attribute("_guards_code")
