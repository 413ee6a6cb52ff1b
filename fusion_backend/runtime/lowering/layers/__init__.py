"""The lowerings that arithmetic bounds: linear, conv, matmul and attention, at every precision.

`kernels.py` has the table of their kernels, oneDNN's and our own, and chooses among them. A kernel
takes as many of the layer's post-ops as it can do right and fast, and an elementwise pass does the
rest. docs/kernels.md has the reasons for the rules.
"""

from fusion_backend.runtime.lowering.layers import attention, kernels  # noqa: F401 (for their rules)
