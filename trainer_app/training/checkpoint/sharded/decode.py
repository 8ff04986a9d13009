"""Puts a checkpoint together again from the tree that `encode.py` has made of it."""

import base64
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from trainer_app.training.checkpoint.sharded.stored_tensor import StoredTensor


def torch_constant(name: str) -> Any:
    """Returns a dtype, a layout or a quantization scheme by its name, and nothing else of torch."""
    value = vars(torch).get(name)
    if not isinstance(value, torch.dtype | torch.layout | torch.qscheme):
        raise ValueError(f"torch {torch.__version__} has no {name}")
    return value


class Decoder:
    """Decodes the nodes of one tree. `tensors` are by name, and `objects` by number."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self.objects: list[Any] = []
        self._tensors = tensors
        self._variables: dict[str, torch.Tensor] = {}

    def decode(self, node: Any) -> Any:
        """Returns the value that a node stands for."""
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "tensor":
            return self._tensors[content]
        if kind == "object":
            return self.objects[content]
        if kind == "variable":
            return self._variable(*content)
        if kind == "ordered_dict":
            mapping = OrderedDict(self.decode(content["items"]))
            vars(mapping).update(self.decode(content["attributes"]))
            return mapping
        return _BUILDERS[kind](self.decode(content))

    def in_memory(self, node: Any) -> torch.Tensor:
        """Returns the tensor of a node as an ordinary one, even if it was a DTensor."""
        if "variable" in node:
            inner, is_parameter, requires_grad = node["variable"]
            return self._variable(inner, is_parameter, requires_grad, may_stay_stored=False)
        return _read(self.decode(node))

    def _variable(
        self, node: Any, is_parameter: bool, requires_grad: bool, may_stay_stored: bool = True
    ) -> torch.Tensor:
        """Returns a Parameter, or a tensor that requires a gradient. Tied ones are one object."""
        tensor: torch.Tensor = self.decode(node)
        if may_stay_stored and isinstance(tensor, StoredTensor) and tensor.was_spread:
            return tensor
        key = repr((node, is_parameter, requires_grad))
        if key not in self._variables or "tensor" not in node:
            tensor = _read(tensor).detach().requires_grad_(requires_grad)
            if is_parameter:
                tensor = torch.nn.Parameter(tensor, requires_grad)
            self._variables[key] = tensor
        return self._variables[key]


def _read(value: Any) -> Any:
    if isinstance(value, StoredTensor):
        return value.read()
    return value


def _sparse(parts: list[Any]) -> torch.Tensor:
    layout, shape, values, *indices = map(_read, parts)
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(indices[0], values, shape, check_invariants=True).coalesce()
    compressed, plain = indices
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, check_invariants=True
    )


def _quantized(parts: list[Any]) -> torch.Tensor:
    if isinstance(parts[1], float):  # one scale for all of it
        return torch.quantize_per_tensor(*map(_read, parts))
    return torch.quantize_per_channel(*map(_read, parts))


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "size": torch.Size,
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "complex": lambda parts: complex(*parts),
    "torch": torch_constant,
    "device": torch.device,
    "meta": lambda parts: torch.empty(parts[0], dtype=parts[1], device="meta"),
    "sparse": _sparse,
    "quantized": _quantized,
}
