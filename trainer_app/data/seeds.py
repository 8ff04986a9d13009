"""Seeds by name. Randomness that is seeded from where it is drawn needs no state in a checkpoint."""

import hashlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*names: object) -> int:
    """64 bits that depend on the names alone, in any process and release."""
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), "little")


def _seed_slow_streams(number: int) -> None:
    random.seed(number)
    np.random.seed(number % 2**32)


def seed_host(number: int) -> None:
    """Python's, NumPy's and torch's CPU streams. torch.manual_seed would also visit every device, at 10× the cost."""
    _seed_slow_streams(number)
    torch.default_generator.manual_seed(number)


def tripwire(number: int) -> Callable[[], bool]:
    """Seeds Python's and NumPy's streams. What it returns tells, once, whether either has been used since.

    Seeding twice costs a sixth of what `slow_streams` does.
    """
    _seed_slow_streams(number)
    first = random.random(), np.random.random()
    _seed_slow_streams(number)
    return lambda: (random.random(), np.random.random()) != first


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
