"""Seeds the random generators by what is about to run, such as ("step", 12, 3).

So the draws are the same after a resume, and a checkpoint needs no random state.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from trainer_app.data import seeds
from trainer_app.distributed.device import Device


class Seeder:
    """Seeds Python, NumPy and torch, on the host and on this rank's device."""

    def __init__(self, run_seed: int, device: Device) -> None:
        self._run_seed = run_seed
        self._device = device

    def seed(self, *names: object) -> int:
        """Seeds with a number that depends on the run's seed and these names alone. Returns it."""
        number = seeds.derive(self._run_seed, *names)
        self.seed_with(number)
        return number

    def seed_with(self, number: int) -> None:
        """Seeds with that very number."""
        seeds.seed_host(number)
        self._device.seed(number)

    def seed_device(self, *names: object) -> None:
        """As `seed`, but leaves the host's generators alone."""
        if self._device.is_accelerator:
            self._device.seed(seeds.derive(self._run_seed, *names))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Puts all the generators back on exit, as they were on entry."""
        device_state = self._device.random_state()
        try:
            with seeds.preserved():
                yield
        finally:
            self._device.set_random_state(device_state)
