"""NumPy arrays as torch tensors that share their memory."""

import numpy as np
import torch

from fusion_backend.graph import Array, dtypes


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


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
