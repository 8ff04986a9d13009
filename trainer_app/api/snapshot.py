"""Notes the state of the user's objects, and later puts it back into those very objects.

Copies would not do: the caller holds the originals, and often their parts too.
"""

import argparse
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

# Data is taken to stay as it is: of all that is no weight, only so much is copied and searched.
_MAX_DATA_BYTES = 64 * 2**20
_MAX_ITEMS = 10_000
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_SEARCHED = (torch.nn.Module, Dataset, Sampler, SimpleNamespace, argparse.Namespace)


class Snapshot:
    """The attributes, containers, tensors and random generators that some objects lead to.

    It does not look inside the objects of other libraries, such as an open file or a client.
    """

    def __init__(self, objects: Iterable[Any]) -> None:
        self._restorers: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}
        self._bytes_left = _MAX_DATA_BYTES
        waiting: deque[Any] = deque()
        for each in objects:
            waiting.extend([each, getattr(each, "__dict__", None)])
        while waiting:
            value = waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting.extend(self._note(value))

    def restore(self) -> None:
        """Puts everything back. It can be called again."""
        for restore in self._restorers:
            restore()

    def _note(self, value: Any) -> Iterable[Any]:
        """Notes the value's own state, and returns its parts."""
        if isinstance(value, torch.nn.Module):
            for weight in [*value.parameters(recurse=False), *value.buffers(recurse=False)]:
                self._note_tensor(weight)
                self._seen[id(weight)] = weight
        if isinstance(value, dict | list | set | deque | tuple):
            return self._note_container(value)
        if isinstance(value, torch.Tensor):
            if value.is_leaf and self._can_afford(value.numel() * value.element_size()):
                self._note_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.flags.owndata and self._can_afford(value.nbytes):
                self._restorers.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            state: Any = value.get_state()
            self._restorers.append(partial(value.set_state, state))
        elif isinstance(value, np.random.Generator):
            source = value.bit_generator
            self._restorers.append(partial(setattr, source, "state", source.state))
        elif type(value) is random.Random:
            self._restorers.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, _SEARCHED) or _is_users_module(type(value).__module__):
            return [getattr(value, "__dict__", None)]
        return ()

    def _note_container(self, container: Any) -> Iterable[Any]:
        if len(container) > _MAX_ITEMS:
            return ()
        if isinstance(container, dict):
            content: Any = dict(container)
            items = list(content.values())
        else:
            content = items = list(container)
        is_of_python = type(container).__module__ in ("builtins", "collections")
        is_of_lightning = "lightning" in type(container).__module__  # the hyperparameters
        if not isinstance(container, tuple) and (is_of_python or is_of_lightning):
            self._restorers.append(partial(_refill, container, content))
        return items

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        kind = type(tensor)  # a lazy parameter changes its class
        device = tensor.data.device
        requires_grad = tensor.requires_grad
        values = tensor.data if tensor.data.is_meta else tensor.data.to("cpu", copy=True)

        def restore() -> None:
            tensor.grad = None
            tensor.data = values.to(device, copy=True)
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            tensor.__class__ = kind

        self._restorers.append(restore)

    def _can_afford(self, size: int) -> bool:
        if size > self._bytes_left:
            return False
        self._bytes_left -= size
        return True


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(content)
    else:
        container.update(content)


@cache
def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    if name == "__main__":
        return True
    if file is None or name.startswith("trainer_app."):
        return False
    return not file.startswith(_LIBRARY_FOLDERS) and "site-packages" not in file
