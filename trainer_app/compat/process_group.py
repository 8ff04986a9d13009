"""The private parts of torch's process groups."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.distributed.nn.functional import _AllGather

from trainer_app.compat.patching import replaced


def collective_count(group: Any) -> int:
    """Returns a number that rises with each collective that this rank begins in a process group.

    It asks the backend for each type of device. The group itself would answer for only one of
    them, and in torch 2.6 for none if it has several.
    """
    backends = [group._get_backend(device) for device in group._device_types]
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def gathered_gradients_in_order() -> AbstractContextManager[None]:
    """Mends the backward pass of torch's `all_gather`, which `sync_grads=True` uses.

    Unless the backend's name is just "nccl", torch sends each gradient row by row, and receives it
    into memory that is laid out as the gradient was. That scrambles a transposed one, such as
    `einsum` gives, without an error.
    """
    torchs_backward = _AllGather.backward

    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return torchs_backward(context, *(gradient.contiguous() for gradient in gradients))

    return replaced(_AllGather, "backward", staticmethod(backward))
