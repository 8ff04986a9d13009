"""Takes a checkpoint apart: into a tree that JSON can hold, its tensors, and any Python objects.

In the tree, None, booleans, numbers, texts and lists stand for themselves. Anything else is a
mapping with one key, which names its kind. `decode.py` is the way back.
"""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from trainer_app.distributed import shards
from trainer_app.training.checkpoint.sharded import objects
from trainer_app.training.checkpoint.sharded.stored_tensor import StoredTensor

_SEQUENCES: dict[type, str] = {tuple: "tuple", set: "set", torch.Size: "size"}
_MAPPINGS: dict[type, str] = {dict: "dict", Counter: "counter"}
_BYTES: dict[type, str] = {bytes: "bytes", bytearray: "bytearray"}
_CONSTANTS = (torch.dtype, torch.layout, torch.qscheme)
_ROW_MAJOR = (torch.sparse_csr, torch.sparse_bsr)


class Encoded:
    """One rank's checkpoint, taken apart. The tree is a copy, but the tensors are not.

    A tensor is named by its path in the checkpoint, such as state_dict/head.weight. So the ranks
    have the same name for their parts of a DTensor, whatever else their checkpoints hold.
    """

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}  # by every name, also that of a tied one
        self._first_names: dict[Any, str] = {}  # by `_identity`
        self._objects: list[Any] = []
        self.tree = self._encode(checkpoint, "")

        self.pickled: bytes | None = None
        self.tensors_of_objects = []
        if self._objects:
            self.pickled, left_out = objects.dump(self._objects)
            self.tensors_of_objects = self._each(left_out, "(objects)/")

    def stored_names(self) -> list[str]:
        """Returns the names that the tree uses: one for all tensors that are tied."""
        return list(self._first_names.values())

    def stored_name(self, tensor: torch.Tensor) -> str | None:
        """Returns the name under which a tensor of the checkpoint is stored, if it is."""
        if not _is_dense(tensor):
            return None
        return self._first_names.get(_identity(tensor))

    def _encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return self._each(value, path)
        if kind in _SEQUENCES:
            return {_SEQUENCES[kind]: self._each(value, path)}
        if kind in _MAPPINGS:
            return {_MAPPINGS[kind]: self._pairs(value.items(), path)}
        if kind in _BYTES:
            return {_BYTES[kind]: base64.b64encode(value).decode()}
        if kind is complex:
            return {"complex": self._each([value.real, value.imag], path)}
        if kind in _CONSTANTS:
            return {"torch": str(value).removeprefix("torch.")}
        if kind is torch.device:
            return {"device": str(value)}
        if isinstance(value, dict):
            return self._other_mapping(value, path)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        return self._object(value)

    def _each(self, values: Iterable[Any], path: str) -> list[Any]:
        return [self._encode(value, f"{path}{number}/") for number, value in enumerate(values)]

    def _pairs(self, items: Iterable[tuple[Any, Any]], path: str) -> list[list[Any]]:
        pairs = []
        for number, (key, value) in enumerate(items):
            if type(key) is str:
                part = quote(key, safe="", errors="surrogatepass")  # so it has no bracket or slash
            elif type(key) is int:
                part = f"[{key}]"
            else:
                part = f"(value {number})"
            encoded_key = self._encode(key, f"{path}(key {number})/")
            pairs.append([encoded_key, self._encode(value, f"{path}{part}/")])
        return pairs

    def _other_mapping(self, value: dict[Any, Any], path: str) -> Any:
        """Encodes what pickles as an OrderedDict, such as a state dict with its _metadata."""
        reduced: Any = value.__reduce_ex__(2)
        if reduced[:2] != (OrderedDict, ()):
            return self._object(value)
        items = self._pairs(value.items(), path)
        attributes = self._pairs((reduced[2] or {}).items(), f"{path}(attributes)/")
        return {"ordered_dict": {"items": items, "attributes": attributes}}

    def _object(self, value: Any) -> Any:
        self._objects.append(value)
        return {"object": len(self._objects) - 1}

    # Tensors

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if isinstance(tensor, StoredTensor):  # a load hook has kept it
            tensor = tensor.read()
        if not _is_known(tensor) and not tensor.is_cpu:
            tensor = tensor.detach().cpu()
        if not _is_known(tensor):
            return self._object(tensor)

        if tensor.is_meta:
            node = {"meta": self._each([tensor.shape, tensor.dtype], path)}
        elif tensor.is_quantized:
            node = {"quantized": self._each(_quantized_parts(tensor), path)}
        elif tensor.layout != torch.strided:
            node = {"sparse": self._each(_sparse_parts(tensor.detach()), path)}
        else:
            node = self._dense(tensor, path.removesuffix("/"))
        if is_parameter or tensor.requires_grad:
            return {"variable": [node, is_parameter, tensor.requires_grad]}
        return node

    def _dense(self, tensor: torch.Tensor, name: str) -> Any:
        self.tensors[name] = tensor
        return {"tensor": self._first_names.setdefault(_identity(tensor), name)}


def _is_known(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor is of a kind that the tree can describe."""
    if shards.is_spread(tensor):
        return True
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested:
        return False
    return not tensor.is_mkldnn and tensor.dtype != torch.qint32


def _is_dense(tensor: torch.Tensor) -> bool:
    return _is_known(tensor) and tensor.layout == torch.strided and not tensor.is_quantized


def _identity(tensor: torch.Tensor) -> Any:
    """Returns what is the same for tied weights, and differs for any other two tensors."""
    part = shards.local(tensor)
    if not part.numel() or not part.data_ptr():
        return id(tensor)
    memory = part.device, part.data_ptr(), part.shape, part.stride(), part.is_conj(), part.is_neg()
    return *memory, tensor.dtype, tensor.shape, getattr(tensor, "placements", None)


def _sparse_parts(tensor: torch.Tensor) -> list[Any]:
    """Returns the layout, the shape, the values and the index tensors."""
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
        indices = [tensor.indices()]
    elif tensor.layout in _ROW_MAJOR:
        indices = [tensor.crow_indices(), tensor.col_indices()]
    else:
        indices = [tensor.ccol_indices(), tensor.row_indices()]
    return [tensor.layout, tensor.shape, tensor.values(), *indices]


def _quantized_parts(tensor: torch.Tensor) -> list[Any]:
    """Returns the arguments of `torch.quantize_per_tensor` or `torch.quantize_per_channel`."""
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.dequantize(), tensor.q_scale(), tensor.q_zero_point(), tensor.dtype]
    scales = tensor.q_per_channel_scales()
    zero_points = tensor.q_per_channel_zero_points()
    return [tensor.dequantize(), scales, zero_points, tensor.q_per_channel_axis(), tensor.dtype]
