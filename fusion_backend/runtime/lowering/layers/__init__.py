"""The lowerings that arithmetic bounds: linear, conv, matmul and attention.

Each offers candidates, oneDNN's and our own, with the one that its rule prefers first. A candidate
takes as many of the layer's post-ops as it can do right and fast, and an elementwise pass does the
rest. docs/kernels.md has the reasons for the rules.
"""

from fusion_backend.runtime.lowering.layers import (  # noqa: F401 (each registers its rules)
    attention,
    conv,
    conv_transpose,
    int8,
    linear,
    matmul,
)
