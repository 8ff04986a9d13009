"""Hashes samples and state. Equal content gives an equal digest in any process."""

import hashlib
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from trainer_app.data.stream import pack

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)


def digest(value: Any) -> str:
    """Returns a short hash of the value's content."""
    hasher = hashlib.blake2b(digest_size=8)
    for piece in _serialize(value):
        hasher.update(piece)
    return hasher.hexdigest()


def _serialize(value: Any) -> Iterator[bytes]:
    """Yields the value's content as bytes.

    Containers are walked, because a pickle of one also records which of its items are the same
    object.
    """
    if isinstance(value, torch.Tensor):
        yield pack(value.detach().cpu().to_dense().as_subclass(torch.Tensor))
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
