"""Between torch tensors and NumPy arrays, sharing memory."""

import numpy as np
import torch

from fusion_backend.calling.tensors import dtype_name
from fusion_backend.graph import Array, dtypes


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def to_array(tensor: torch.Tensor) -> Array:
    raw = torch_dtype(dtypes.storage(dtype_name(tensor)).name)
    return tensor.detach().resolve_conj().resolve_neg().view(raw).numpy()


def to_tensor(array: Array, dtype: str | None = None) -> torch.Tensor:
    """A tensor to read from. The array is copied only where torch cannot view it."""
    if array.dtype.name == "bfloat16":
        array, dtype = array.view(dtypes.storage("bfloat16")), "bfloat16"
    view = array.view()
    try:
        view.flags.writeable = True  # torch has no read-only tensors, and warns of such arrays
        tensor = torch.from_numpy(view)
    except ValueError:
        tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.view(torch_dtype(dtype)) if dtype else tensor
