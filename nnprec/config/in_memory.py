"""What Python callers hold in memory, as NumPy arrays. PyTorch is never imported."""

import sys
from typing import Any

import numpy as np

from nnprec.errors import UserError
from nnprec.numerics.arrays import Array


def is_array(value: object) -> bool:
    """NumPy's, PyTorch's or any other library's."""
    return hasattr(value, "__array__")


def as_array(value: Any, place: str | None = None) -> Array:
    """With the same values and type. A tensor may be on any device, and may require a gradient."""
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it
    try:
        return _from_torch(torch, value) if torch and torch.is_tensor(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"not an array: {error}".splitlines()[0], place=place) from None


def _from_torch(torch: Any, tensor: Any) -> Array:
    import ml_dtypes

    # NumPy lacks bfloat16 and fp8. ml_dtypes has them by PyTorch's names, and with the same bits.
    narrow = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    if narrow is None:
        return np.asarray(tensor.numpy(force=True))
    codes = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return np.asarray(codes.numpy(force=True).view(narrow))
