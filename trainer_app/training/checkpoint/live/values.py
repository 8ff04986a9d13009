"""Encodes an attribute's value as data that `torch.load(weights_only=True)` opens, and restores it.

A value is called plain if it can be encoded. A number, a string or None stays as it is. Anything
else becomes a tuple that begins with a tag. Checkpoints store these, so they must not change:

    ("list" | "tuple" | "set" | "fset" | "size", items)
    ("deque", items, maxlen)
    ("dict" | "ordered" | "counter" | "attributes", keys, values)
    ("default", keys, values, name of the default factory or None)
    ("config", encoded dict or list of an OmegaConf container)
    ("bytes", text in Latin-1), only in the state of an iterable
    ("tensor", tensor, was on the CPU)
    ("array", bytes as a tensor, dtype, shape, is a scalar)
    ("rng", state of a torch.Generator, was on the CPU)
    ("random" | "npgen" | "npstate", encoded state of Python's or NumPy's generator)
"""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf, flag_override
from torch import nn

from trainer_app.config.attribute_dict import AttributeDict
from trainer_app.distributed import shards

SCALAR_TYPES = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, type] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "fset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, type] = {
    "dict": dict,
    "ordered": OrderedDict,
    "counter": Counter,
    "attributes": AttributeDict,
}
_TAGS = {cls: tag for tag, cls in (_SEQUENCES | _MAPPINGS).items()}
_DEFAULT_FACTORIES: dict[str, type] = {cls.__name__: cls for cls in (int, float, list, set, dict)}
# A tensor counts as so many items, since it takes that much longer to look at.
_ITEMS_PER_TENSOR = 10


class NotPlain(Exception):
    """The value is or holds an object that a checkpoint cannot hold, or it is past the limits."""


@dataclass(frozen=True)
class Limits:
    """The largest value that is encoded: its items, and the bytes of all its tensors and arrays."""

    items: int
    bytes: float


def is_dense(value: Any) -> bool:
    """Returns whether a value is a tensor or parameter, spread or not, with memory of its own."""
    if shards.is_spread(value):
        value = shards.local(value)
    if type(value) not in (torch.Tensor, nn.Parameter):
        return False
    if value.layout != torch.strided:
        return False
    return not (value.is_quantized or value.is_meta or value.is_nested)


def is_numeric(array: np.ndarray | np.generic) -> bool:
    """Returns whether a NumPy value holds booleans or numbers, and not strings or objects."""
    return array.dtype.kind in "biufc"


def address(tensor: torch.Tensor) -> int:
    """Returns where a dense tensor's storage is. All views of one tensor have the same address."""
    if shards.is_spread(tensor):  # On a rank that has none of its rows, no memory tells it apart.
        return id(shards.local(tensor).untyped_storage())
    return tensor.untyped_storage().data_ptr()


# Encoding


class Encoder:
    """Encodes one value, and measures it on the way. It does not copy the value's tensors.

    `weights` are the addresses of the tensors that the state dict holds. A value that contains one
    of them only refers to it, and so is not plain.

    Attributes:
        items: The number of items seen so far, in all containers.
        bytes: The size of the tensors and arrays seen so far.
        tensors: The `data_ptr` of each tensor seen so far, or the address of a spread one.
        is_spread: Whether any of those is spread over the ranks.
    """

    def __init__(self, limits: Limits, weights: set[int]) -> None:
        self._limits = limits
        self._weights = weights
        self.items = 0
        self.bytes = 0
        self.tensors: list[int] = []
        self.is_spread = False

    @property
    def is_past_limits(self) -> bool:
        """Whether the value has turned out to be too large."""
        return self.items > self._limits.items or self.bytes > self._limits.bytes

    def encode(self, value: Any) -> Any:
        """Returns the encoded value, or raises `NotPlain`."""
        cls = type(value)
        if cls in SCALAR_TYPES:
            return value
        if cls in _SEQUENCES.values():
            return _TAGS[cls], self._encode_items(value)
        if cls in _MAPPINGS.values():
            return _TAGS[cls], self._encode_items(value), self._encode_items(value.values())
        if cls is defaultdict:
            factory = _factory_name(value)
            return "default", self._encode_items(value), self._encode_items(value.values()), factory
        if cls is deque:
            return "deque", self._encode_items(value), value.maxlen
        if cls in (DictConfig, ListConfig):
            return "config", self.encode(_content_of(value))
        if is_dense(value):
            return self._encode_tensor(value)
        if (cls is np.ndarray or isinstance(value, np.generic)) and is_numeric(value):
            return self._encode_array(value)
        return self._encode_generator(value)

    def _count(self, items: int, size: int = 0) -> None:
        """Adds items and bytes to the measure, and raises `NotPlain` once it is past the limits."""
        self.items += items
        self.bytes += size
        if self.is_past_limits:
            raise NotPlain

    def _encode_items(self, items: Any) -> list[Any]:
        self._count(len(items))
        if any(map(_is_parameter, items)):
            raise NotPlain  # A list of parameters only refers to them.
        try:
            return [self.encode(item) for item in items]
        except RecursionError:  # The container holds itself.
            raise NotPlain from None

    def _encode_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if address(tensor) in self._weights:
            raise NotPlain
        self._count(_ITEMS_PER_TENSOR, tensor.numel() * tensor.element_size())
        if shards.is_spread(tensor):
            self.is_spread = True
            self.tensors.append(address(tensor))
            return "tensor", tensor.detach(), tensor.is_cpu
        self.tensors.append(tensor.data_ptr())
        content = tensor.detach()
        is_view = tensor.untyped_storage().nbytes() > tensor.nbytes
        if is_view:  # torch.save would write all of its base.
            content = content.clone()
        return "tensor", content, tensor.is_cpu

    def _encode_array(self, array: Any) -> tuple[Any, ...]:
        self._count(_ITEMS_PER_TENSOR, array.nbytes)
        writable = np.require(array, requirements=["C", "W"])
        content = torch.from_numpy(writable.reshape(-1).view(np.uint8))
        is_scalar = type(array) is not np.ndarray
        return "array", content, array.dtype.str, list(array.shape), is_scalar

    def _encode_generator(self, value: Any) -> tuple[Any, ...]:
        """Encodes a random generator, and raises `NotPlain` for anything else."""
        cls = type(value)
        if cls is torch.Generator:
            return "rng", value.get_state(), value.device.type == "cpu"
        if cls is random.Random:
            return "random", self.encode(value.getstate())
        if cls is np.random.Generator:
            return "npgen", self.encode(value.bit_generator.state)
        if cls is np.random.RandomState:
            return "npstate", self.encode(value.get_state(legacy=False))
        raise NotPlain


def _is_parameter(value: Any) -> bool:
    if shards.is_spread(value):
        return isinstance(value, nn.Parameter)
    return type(value) is nn.Parameter


def _content_of(config: DictConfig | ListConfig) -> Any:
    """Returns a config as dicts and lists, unless it has interpolations, which a copy loses."""
    content = OmegaConf.to_container(config)
    if "${" in str(content):
        raise NotPlain
    return content


def _factory_name(mapping: defaultdict[Any, Any]) -> str | None:
    """Returns the name of a built-in default factory, or None for one of the user's.

    A restored dict gets the user's factory from the dict that it replaces.
    """
    for name, factory in _DEFAULT_FACTORIES.items():
        if factory is mapping.default_factory:
            return name
    return None


# Decoding


def decode(encoded: Any, device: torch.device) -> Any:
    """Returns a new value that shares no memory with `encoded`.

    What was not on the CPU goes to `device`. It raises `NotPlain` for a GPU's random generator if
    that is the CPU, whose generators are of another kind.
    """
    if not isinstance(encoded, tuple):
        return encoded
    tag, *fields = encoded
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_decode_items(fields[0], device))
    if tag == "deque":
        items, maxlen = fields
        return deque(_decode_items(items, device), maxlen)
    if tag in _MAPPINGS:
        keys, items = fields
        return _MAPPINGS[tag](_decode_dict(keys, items, device))
    if tag == "default":
        keys, items, factory_name = fields
        return defaultdict(_DEFAULT_FACTORIES.get(factory_name), _decode_dict(keys, items, device))
    if tag == "bytes":
        return fields[0].encode("latin-1")
    if tag == "config":
        return OmegaConf.create(decode(fields[0], device), flags={"allow_objects": True})
    if tag == "tensor":
        tensor, was_on_cpu = fields
        if was_on_cpu and not shards.is_spread(tensor):
            return tensor.to("cpu", copy=True)
        return tensor.to(device, copy=True)
    if tag == "array":
        return _decode_array(*fields)
    if tag == "rng":
        state, was_on_cpu = fields
        return _torch_generator(state, was_on_cpu, device)
    return _python_or_numpy_generator(tag, decode(fields[0], device))


def _decode_items(items: list[Any], device: torch.device) -> list[Any]:
    return [decode(item, device) for item in items]


def _decode_dict(keys: list[Any], items: list[Any], device: torch.device) -> dict[Any, Any]:
    return dict(zip(_decode_items(keys, device), _decode_items(items, device), strict=True))


def _decode_array(content: torch.Tensor, dtype: str, shape: list[int], is_scalar: bool) -> Any:
    array = np.frombuffer(content.numpy().tobytes(), dtype).reshape(shape).copy()
    if is_scalar:
        return array[()]
    return array


def _torch_generator(
    state: torch.Tensor, was_on_cpu: bool, device: torch.device
) -> torch.Generator:
    if was_on_cpu:
        return torch.Generator("cpu").set_state(state.clone())
    if device.type == "cpu":
        raise NotPlain
    return torch.Generator(device).set_state(state.clone())


def _python_or_numpy_generator(tag: str, state: Any) -> Any:
    if tag == "random":
        generator = random.Random()
        generator.setstate(state)
        return generator
    bit_generator = getattr(np.random, state["bit_generator"])()
    if tag == "npgen":
        bit_generator.state = state
        return np.random.Generator(bit_generator)
    legacy_generator = np.random.RandomState(bit_generator)
    legacy_generator.set_state(state)
    return legacy_generator


def outline(encoded: Any) -> Any:
    """Returns an encoded value's very tensors in its dicts and lists, and None for all else."""
    if not isinstance(encoded, tuple):
        return None
    tag, *fields = encoded
    if tag in _SEQUENCES or tag == "deque":
        return [outline(item) for item in fields[0]]
    if tag in _MAPPINGS or tag == "default":
        keys = _decode_items(fields[0], torch.device("cpu"))
        return dict(zip(keys, map(outline, fields[1]), strict=True))
    if tag == "tensor":
        return fields[0]
    return None


# Changing an encoded value


def replace_leaves(encoded: Any, other: Any, should_replace: Callable[[Any], bool]) -> Any:
    """Returns `encoded`, with the leaves for which `should_replace` holds taken from `other`.

    Wherever the two are not nested alike, that whole part is taken from `other`.
    """
    if not isinstance(encoded, tuple | list):
        if should_replace(encoded):
            return other
        return encoded
    if type(other) is not type(encoded) or len(other) != len(encoded):
        return other
    parts = [
        replace_leaves(part, other_part, should_replace)
        for part, other_part in zip(encoded, other, strict=True)
    ]
    return type(encoded)(parts)


def with_texts(encoded: Any, change: Callable[[str], str]) -> Any:
    """Returns `encoded` with `change` applied to each string in it, other than a mapping's keys."""
    if isinstance(encoded, str):
        return change(encoded)
    if not isinstance(encoded, tuple):
        return encoded
    tag, *fields = encoded
    if tag in _SEQUENCES or tag == "deque":
        fields[0] = [with_texts(item, change) for item in fields[0]]
    elif tag in _MAPPINGS or tag == "default":
        fields[1] = [with_texts(item, change) for item in fields[1]]
    elif tag == "config":
        fields[0] = with_texts(fields[0], change)
    return (tag, *fields)


# Restoring a decoded value in place


def fill(target: Any, value: Any) -> bool:
    """Gives `target` the content of `value` in place, so that all who hold `target` see it.

    Returns False, and changes nothing, if the two do not match or `target` cannot be changed.
    """
    array_types = torch.Tensor | np.ndarray
    if isinstance(target, array_types) and isinstance(value, array_types):
        return _fill_array(target, value)
    # An earlier release gave the config's mappings to the user's code as plain dicts.
    is_earlier_mapping = type(target) is AttributeDict and type(value) is dict
    if type(target) is not type(value) and not is_earlier_mapping:
        return False
    if isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, DictConfig | ListConfig):
        _fill_config(target, value)
    elif isinstance(target, torch.Generator | np.random.RandomState):
        target.set_state(value.get_state())
    elif isinstance(target, random.Random):
        target.setstate(value.getstate())
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = value.bit_generator.state
    else:
        return False
    return True


def _fill_config(target: Any, value: Any) -> None:
    """Fills the nodes inside a config in place too, since the user's code may hold one of them."""
    old_items = _items_of(target)
    with flag_override(target, ["readonly", "struct", "allow_objects"], [False, False, True]):
        new_items = _items_of(value)
        for key in reversed(old_items):
            if key not in new_items:
                del target[key]
        for key, item in new_items.items():
            if OmegaConf.is_config(item) and fill(old_items.get(key), item):
                continue
            if isinstance(target, ListConfig) and key not in old_items:
                target.append(item)
            else:
                target[key] = item


def _items_of(config: Any) -> dict[Any, Any]:
    """Returns a config's items by key or by index. A missing value is its text, `???`."""
    keys = config if isinstance(config, DictConfig) else range(len(config))
    return {key: "???" if OmegaConf.is_missing(config, key) else config[key] for key in keys}


def _fill_array(target: Any, value: Any) -> bool:
    if target.shape != value.shape or target.dtype != value.dtype:
        return False
    if shards.is_spread(target) or shards.is_spread(value):
        return _fill_spread(target, value)
    if isinstance(target, torch.Tensor):
        target = target.detach()
    target[...] = value
    return True


def _fill_spread(target: Any, value: Any) -> bool:
    if not shards.is_spread(target):
        return False
    if shards.is_spread(value) and value.placements == target.placements:
        shards.local(target).copy_(shards.local(value))
        return True
    if shards.is_cut(target) and not shards.is_spread(value):
        shards.local(target).copy_(value[shards.own_part(target)])
        return True
    return False


def fill_tensors(target: Any, value: Any) -> Any:
    """Copies the tensors in `value` into those at the same places in `target`.

    Others may hold those tensors too. It looks inside lists, tuples and dicts, and returns `value`
    with the filled tensors in the place of its own.
    """
    if isinstance(value, torch.Tensor):
        if fill(target, value):
            return target
        return value
    if isinstance(value, dict) and isinstance(target, dict):
        for key in value:
            if key in target:
                value[key] = fill_tensors(target[key], value[key])
        return value
    if type(value) in (list, tuple) and type(target) is type(value) and len(target) == len(value):
        return type(value)(map(fill_tensors, target, value))
    return value
