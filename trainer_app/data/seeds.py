"""Seeds by name. Randomness that is seeded from where it is drawn needs no state in a checkpoint."""

import functools
import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

_WIRE = 0x9E3779B1  # no seed that a data set would choose itself
_UNTRIPPED = random.Random(_WIRE).random(), np.random.RandomState(_WIRE).random()


def derive(*names: object) -> int:
    """64 bits that depend on the names alone, in any process and release."""
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), "little")


@functools.lru_cache(maxsize=8)
def series(*names: object) -> Callable[[object], int]:
    """`derive` with these names and one more, at half the cost."""
    start = hashlib.blake2b(repr((*names, 0))[:-2].encode(), digest_size=8)

    def of(last: object) -> int:
        state = start.copy()
        state.update(f"{last!r})".encode())
        return int.from_bytes(state.digest(), "little")

    return of


def seed_slow_streams(number: int) -> None:
    random.seed(number)
    np.random.seed(number % 2**32)


def seed_host(number: int) -> None:
    """Python's, NumPy's and torch's CPU streams. torch.manual_seed would also visit every device, at 10× the cost."""
    seed_slow_streams(number)
    torch.default_generator.manual_seed(number)


def set_tripwire() -> None:
    """Puts Python's and NumPy's streams at a known place. This and `tripped` cost far less than `slow_streams`."""
    seed_slow_streams(_WIRE)


def tripped() -> bool:
    """Whether either stream has been used since `set_tripwire`. Ask once."""
    return (random.random(), np.random.random()) != _UNTRIPPED


def slow_streams() -> object:
    """Where Python's and NumPy's streams stand, for comparing."""
    _, keys, *place = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), place


def seed_all(number: int, device: torch.device) -> None:
    seed_host(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)


@contextmanager
def preserved() -> Iterator[None]:
    """Leaves the host's streams as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
