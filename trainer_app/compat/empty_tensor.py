"""Makes a tensor that has a shape and a dtype, but no memory."""

from collections.abc import Sequence
from typing import TypeVar, cast

import torch

T = TypeVar("T", bound=torch.Tensor)


def without_memory(subclass: type[T], shape: Sequence[int], dtype: torch.dtype) -> T:
    """Returns such a tensor on the CPU. Its class needs a `__torch_dispatch__`."""
    host = torch.device("cpu")
    tensor = torch.Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype, device=host)
    return cast(T, tensor)
