"""Makes marks: short strings by which a change in an attribute's value is noticed."""

import enum
import hashlib
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from trainer_app.config.attribute_dict import AttributeDict
from trainer_app.distributed import shards
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.checkpoint.live import values

_SAMPLED_ITEMS = 256


def of_plain_value(encoded: Any, with_own_rows: bool = True) -> str:
    """Returns the mark of an encoded value. Equal values have equal marks, in any process.

    Of a spread tensor it covers this rank's rows. Without those, the ranks can compare it.
    """
    text = repr(list(_flatten(encoded, with_own_rows)))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def of_object(value: Any, is_large: bool = False) -> str:
    """Returns the mark of a value that cannot be encoded. It means nothing to another process.

    The mark changes when the object is replaced or resized. If the value `is_large`, which means
    past the encoder's limits, it also changes with a few of its items. That of an OmegaConf
    container changes with any.
    """
    content = ""
    if is_large:
        content = str(_hash_of_some_items(value))
    elif OmegaConf.is_config(value):
        content = str(hash(repr(value)))
    return f"{id(value)} {describe(value)} {content}"


def describe(value: Any) -> str:
    """Returns what can be told of an object without looking inside it, such as "a list of 3".

    Checkpoints store this text, and a resume compares it.
    """
    type_name = type(value).__name__
    if type(value) is AttributeDict:  # which was a plain dict in an earlier release
        return f"a dict of {len(value):,}"
    if isinstance(value, enum.Enum):
        return f"{type_name}.{value.name}"
    if shards.is_spread(value):  # It must read the same under either strategy.
        type_name = "Parameter" if isinstance(value, torch.nn.Parameter) else "Tensor"
    if values.is_dense(value) or isinstance(value, np.ndarray):
        return f"a {type_name} of shape {tuple(value.shape)}"
    if type(value) in (list, tuple, set, dict, deque, defaultdict, OrderedDict, range):
        return f"a {type_name} of {len(value):,}"
    return f"a {type_name}"


def _flatten(encoded: Any, with_own_rows: bool) -> Iterator[Any]:
    """Yields the lengths and the leaves of an encoded value, with a checksum for each tensor."""
    if isinstance(encoded, tuple | list):
        yield len(encoded)
        for item in encoded:
            yield from _flatten(item, with_own_rows)
    elif shards.is_spread(encoded) and not with_own_rows:
        yield encoded.dtype, encoded.shape
    elif isinstance(encoded, torch.Tensor):
        yield encoded.dtype, encoded.shape, checksum(encoded)
    else:
        yield encoded


def _hash_of_some_items(value: Any) -> int:
    """Hashes a few items of a container that is too large to read whole. Anything else gives 0."""
    if type(value) is np.ndarray and values.is_numeric(value):
        return hash(value.flat[:: _stride(value.size)].tobytes())
    if shards.is_spread(value):
        value = shards.local(value)
    if values.is_dense(value) and value.is_contiguous():
        return checksum(value.detach().view(-1)[:: _stride(value.numel())])
    if type(value) in (list, tuple):
        items = value[:: _stride(len(value))]
    elif isinstance(value, dict):
        items = itertools.islice(value.values(), _SAMPLED_ITEMS)
    else:
        return 0
    return hash(tuple(map(_repr_or_id, items)))


def _stride(length: int) -> int:
    return max(1, length // _SAMPLED_ITEMS)


def _repr_or_id(item: Any) -> str | int:
    if type(item) in values.SCALAR_TYPES:
        return repr(item)
    return id(item)
