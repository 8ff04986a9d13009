"""Derives seeds from names, and seeds the global random generators with them.

Randomness that is seeded from the place where it is drawn, such as (seed, split, epoch, sample),
needs no state in a checkpoint.
"""

import functools
import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

# The seed with which draws are detected. It is none that a data set would choose itself.
_DETECTION_SEED = 0x9E3779B1
_FIRST_DRAWS = (
    random.Random(_DETECTION_SEED).random(),
    np.random.RandomState(_DETECTION_SEED).random(),
)


def derive(*names: object) -> int:
    """Returns a seed of 64 bits that depends on the names alone, in any process and release."""
    hashed = hashlib.blake2b(repr(names).encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), "little")


@functools.lru_cache(maxsize=8)
def series(*names: object) -> Callable[[object], int]:
    """Returns a function that maps `last_name` to `derive(*names, last_name)`, at half the cost.

    The text of the first names is hashed only once.
    """
    prefix = repr((*names, 0)).removesuffix("0)")
    hashed_prefix = hashlib.blake2b(prefix.encode(), digest_size=8)

    def derive_with(last_name: object) -> int:
        hashed = hashed_prefix.copy()
        hashed.update(f"{last_name!r})".encode())
        return int.from_bytes(hashed.digest(), "little")

    return derive_with


def seed_python_and_numpy(number: int) -> None:
    """Seeds Python's and NumPy's global generators, which take far longer to seed than torch's."""
    random.seed(number)
    np.random.seed(number % 2**32)


def python_and_numpy_state() -> object:
    """Returns the state of Python's and NumPy's global generators, in a form that `==` compares."""
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def start_detecting_draws() -> None:
    """Puts Python's and NumPy's global generators in a known state, for `detected_draws`.

    The two calls together cost far less than comparing `python_and_numpy_state`.
    """
    seed_python_and_numpy(_DETECTION_SEED)


def detected_draws() -> bool:
    """Returns whether Python's or NumPy's generator has been used since `start_detecting_draws`.

    It draws from both to find out, so it can be asked only once.
    """
    return (random.random(), np.random.random()) != _FIRST_DRAWS


def seed_host(number: int) -> None:
    """Seeds the global generators of Python, of NumPy, and of torch on the CPU.

    `torch.manual_seed` would also visit every device, at 10 times the cost.
    """
    seed_python_and_numpy(number)
    torch.default_generator.manual_seed(number)


@contextmanager
def preserved() -> Iterator[None]:
    """Puts the generators that `seed_host` seeds back on exit, as they were on entry."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
