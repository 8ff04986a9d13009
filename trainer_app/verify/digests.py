"""Hashes samples and state. Equal content gives an equal digest in any process."""

import hashlib
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from trainer_app.data.stream import pack
from trainer_app.distributed import shards

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
_DEEPEST_PART = 4


def digest(value: Any) -> str:
    """Returns a short hash of the value's content."""
    hasher = hashlib.blake2b(digest_size=8)
    for piece in _serialize(value):
        hasher.update(piece)
    return hasher.hexdigest()


def digests_by_part(value: Any, name: str, depth: int = _DEEPEST_PART) -> dict[str, str]:
    """Returns the digest of each tensor or other part of a batch, by names such as `batch[0]`.

    A tensor's digest comes after its shape and a space.
    """
    if isinstance(value, torch.Tensor | np.ndarray) and not getattr(value, "is_nested", False):
        return {name: f"{list(value.shape)} {digest(value)}"}
    parts = _parts(value)
    if not parts or depth == 0:
        return {name: digest(value)}
    digests: dict[str, str] = {}
    for suffix, part in parts.items():
        digests |= digests_by_part(part, name + suffix, depth - 1)
    return digests


def _parts(value: Any) -> dict[str, Any]:
    """Returns the items or the attributes of a value, by what follows its name in Python."""
    if isinstance(value, Mapping):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, list | tuple):
        return {f"[{index}]": item for index, item in enumerate(value)}
    if callable(value):
        return {}
    return {f".{name}": item for name, item in getattr(value, "__dict__", {}).items()}


def _serialize(value: Any) -> Iterator[bytes]:
    """Yields the value's content as bytes.

    Containers are walked, because a pickle of one also records which of its items are the same
    object.
    """
    if is_lazy(value):
        yield b"lazy"
    elif isinstance(value, torch.Tensor):
        yield pack(shards.local(value).cpu().to_dense().as_subclass(torch.Tensor))
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, SCALARS):
        yield f"{value!r},".encode()
    elif isinstance(value, set | frozenset):
        yield from _serialize(sorted(digest(item) for item in value))
    elif isinstance(value, Mapping):
        yield from _serialize(list(value.items()))
    elif isinstance(value, list | tuple | deque):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from _serialize(item)
    elif isinstance(value, GENERATORS):
        yield from _serialize(_generator_state(value))
    else:
        with suppress(Exception):  # what cannot be pickled is not compared
            yield pack(value)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()
