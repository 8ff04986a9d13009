"""Turns an attribute's value into data that `torch.load(weights_only=True)` opens, and back again.

A number, a text or None stays as it is. Anything else becomes a tuple that begins with a tag.
"""

import enum
import hashlib
import itertools
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer_app.training.checkpoint.checksum import checksum

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, type] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "fset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_FACTORIES: dict[str, type] = {each.__name__: each for each in (int, float, list, set, dict)}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_SAMPLED = 256
_TENSOR_COST = 10  # a tensor counts as so many items, since it takes that much longer to look at


class NotPlain(Exception):
    """The value is, or holds, an object that a checkpoint cannot; or it is past the limits."""


@dataclass(frozen=True)
class Limits:
    items: int
    bytes: float  # of its tensors and arrays together


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor or parameter, with memory of its own."""
    if type(value) not in (torch.Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (
        value.is_quantized or value.is_meta or value.is_nested
    )


def address(tensor: torch.Tensor) -> int:
    """Where a dense tensor's memory is. Views of one tensor have the same."""
    return tensor.untyped_storage().data_ptr()


class Encoder:
    """Encodes one value. Its tensors are not copied. `weights` are addresses that the value may only refer to."""

    def __init__(self, limits: Limits, weights: set[int]) -> None:
        self._limits, self._weights = limits, weights
        self.items = self.bytes = 0
        self.tensors: list[int] = []  # where each of its tensors is in memory

    def _spend(self, items: int, size: int = 0) -> None:
        self.items += items
        self.bytes += size
        if self.is_past_limits:
            raise NotPlain

    @property
    def is_past_limits(self) -> bool:
        return self.items > self._limits.items or self.bytes > self._limits.bytes

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind in _SEQUENCES.values():
            return _TAGS[kind], self._each(value)
        if kind in _MAPPINGS.values():
            return _TAGS[kind], self._each(value), self._each(value.values())
        if (
            kind is defaultdict
        ):  # one with a factory of the user's gets that from the dict that it replaces
            factory = next(
                (name for name, each in _FACTORIES.items() if each is value.default_factory), None
            )
            return "default", self._each(value), self._each(value.values()), factory
        if kind is deque:
            return "deque", self._each(value), value.maxlen
        if is_dense(value):
            return self._tensor(value)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
            self._spend(_TENSOR_COST, value.nbytes)
            content = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
            return (
                "array",
                torch.from_numpy(content),
                value.dtype.str,
                list(value.shape),
                kind is not np.ndarray,
            )
        return self._generator(value)

    def _each(self, items: Any) -> list[Any]:
        self._spend(len(items))
        if any(
            type(item) is nn.Parameter for item in items
        ):  # a list of parameters only refers to them
            raise NotPlain
        try:
            return [self.encode(item) for item in items]
        except RecursionError:  # it holds itself
            raise NotPlain from None

    def _tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if address(tensor) in self._weights:
            raise NotPlain
        self._spend(_TENSOR_COST, tensor.nbytes)
        self.tensors.append(tensor.data_ptr())
        is_view = (
            tensor.untyped_storage().nbytes() > tensor.nbytes
        )  # torch.save would write all of its base
        return "tensor", tensor.detach().clone() if is_view else tensor.detach(), tensor.is_cpu

    def _generator(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind is torch.Generator:
            return "rng", value.get_state(), value.device.type == "cpu"
        if kind is random.Random:
            return "random", self.encode(value.getstate())
        if kind is np.random.Generator:
            return "npgen", self.encode(value.bit_generator.state)
        if kind is np.random.RandomState:
            return "npstate", self.encode(value.get_state(legacy=False))
        raise NotPlain


def decode(encoded: Any, device: torch.device) -> Any:
    """A new value that shares no memory with `encoded`. What was not on the CPU goes to `device`."""
    if not isinstance(encoded, tuple):
        return encoded
    tag, content, *rest = encoded

    def each(items: list[Any]) -> list[Any]:
        return [decode(item, device) for item in items]

    if tag in _SEQUENCES:
        return _SEQUENCES[tag](each(content))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(zip(each(content), each(rest[0]), strict=True)))
    if tag == "default":
        return defaultdict(_FACTORIES.get(rest[1]), zip(each(content), each(rest[0]), strict=True))
    if tag == "deque":
        return deque(each(content), rest[0])
    if tag == "tensor":
        return content.to("cpu" if rest[0] else device, copy=True)
    if tag == "array":
        dtype, shape, is_scalar = rest
        array = np.frombuffer(content.numpy().tobytes(), dtype).reshape(shape).copy()
        return array[()] if is_scalar else array
    if tag == "rng":
        if not rest[0] and device.type == "cpu":  # a GPU's generator is of another kind
            raise NotPlain
        return torch.Generator("cpu" if rest[0] else device).set_state(content.clone())
    return _generator(tag, decode(content, device))


def _generator(tag: str, state: Any) -> Any:
    if tag == "random":
        made = random.Random()
        made.setstate(state)
        return made
    bits = getattr(np.random, state["bit_generator"])()
    if tag == "npgen":
        bits.state = state
        return np.random.Generator(bits)
    legacy = np.random.RandomState(bits)
    legacy.set_state(state)
    return legacy


def fill(target: Any, value: Any) -> bool:
    """Gives `target` the content of `value` in place, so that all who hold it see that. False if it cannot."""
    if isinstance(target, torch.Tensor | np.ndarray) and isinstance(
        value, torch.Tensor | np.ndarray
    ):
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            return False
        memory: Any = target.detach() if isinstance(target, torch.Tensor) else target
        memory[...] = value
    elif type(target) is not type(value):
        return False
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, torch.Generator | np.random.RandomState):
        target.set_state(value.get_state())
    elif isinstance(target, random.Random):
        target.setstate(value.getstate())
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = value.bit_generator.state
    else:
        return False
    return True


def fill_tensors(target: Any, value: Any) -> Any:
    """Copies the tensors in a list, a tuple or a dict into those of `target`, which others may hold too.

    Returns `value` with those tensors in the place of its own.
    """
    if isinstance(value, torch.Tensor):
        return target if fill(target, value) else value
    if isinstance(value, dict) and isinstance(target, dict):
        value.update(
            {key: fill_tensors(target[key], item) for key, item in value.items() if key in target}
        )
    elif type(value) in (list, tuple) and type(target) is type(value) and len(target) == len(value):
        return type(value)(map(fill_tensors, target, value))
    return value


def prefer(encoded: Any, other: Any, is_preferred: Callable[[Any], bool]) -> Any:
    """`encoded`, with the numbers and texts of `other` in the places where `is_preferred` holds for its own."""
    if isinstance(encoded, tuple | list):
        if type(other) is not type(encoded) or len(other) != len(encoded):
            return other
        return type(encoded)(
            prefer(ours, theirs, is_preferred) for ours, theirs in zip(encoded, other, strict=True)
        )
    return other if is_preferred(encoded) else encoded


def with_texts(encoded: Any, change: Callable[[str], str]) -> Any:
    """`encoded` with each text in it changed, other than a mapping's keys."""
    if isinstance(encoded, str):
        return change(encoded)
    if not isinstance(encoded, tuple):
        return encoded
    parts = list(encoded)
    if parts[0] in _SEQUENCES or parts[0] == "deque":
        parts[1] = [with_texts(item, change) for item in parts[1]]
    elif parts[0] in _MAPPINGS or parts[0] == "default":
        parts[2] = [with_texts(item, change) for item in parts[2]]
    return tuple(parts)


def sample(value: Any) -> int:
    """A number made from a few items of a container that is too large to look at whole. It is 0 for anything else."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return hash(value.flat[:: max(1, value.size // _SAMPLED)].tobytes())
    if is_dense(value) and value.is_contiguous():
        return checksum(value.detach().view(-1)[:: max(1, value.numel() // _SAMPLED)])
    if type(value) in (list, tuple):
        items = value[:: max(1, len(value) // _SAMPLED)]
    elif isinstance(value, dict):
        items = list(itertools.islice(value.values(), _SAMPLED))
    else:
        return 0
    return hash(tuple(repr(item) if type(item) in _SCALARS else id(item) for item in items))


def _leaves(encoded: Any) -> Iterator[Any]:
    if isinstance(encoded, tuple | list):
        yield len(encoded)
        for item in encoded:
            yield from _leaves(item)
    elif isinstance(encoded, torch.Tensor):
        yield encoded.dtype, encoded.shape, checksum(encoded)
    else:
        yield encoded


def digest(encoded: Any) -> str:
    """A short text that is equal for equal values."""
    return hashlib.blake2b(repr(list(_leaves(encoded))).encode(), digest_size=8).hexdigest()


def describe(value: Any) -> str:
    """What can be told of an object without looking inside it."""
    kind = type(value).__name__
    if isinstance(value, enum.Enum):
        return f"{kind}.{value.name}"
    if is_dense(value) or isinstance(value, np.ndarray):
        return f"a {kind} of shape {tuple(value.shape)}"
    if type(value) in (list, tuple, set, dict, deque, defaultdict, OrderedDict, range):
        return f"a {kind} of {len(value):,}"
    return f"a {kind}"
