"""A typed binding of the part of oneDNN's C API that we use. It knows no graph.

Primitives are described and created here. The native executor runs them by their handles.
"""

from fusion_backend.onednn.api import Arg
from fusion_backend.onednn.finding import Choice, choose
from fusion_backend.onednn.library import Library, Window
from fusion_backend.onednn.loading import load
from fusion_backend.onednn.memory import Layout
from fusion_backend.onednn.post_ops import Binary, Eltwise, PostOp, Sum, post_op_arg
from fusion_backend.onednn.primitive import Implementation, Primitive

__all__ = [
    "Arg",
    "Binary",
    "Choice",
    "Eltwise",
    "Implementation",
    "Layout",
    "Library",
    "PostOp",
    "Primitive",
    "Sum",
    "Window",
    "choose",
    "load",
    "post_op_arg",
]
