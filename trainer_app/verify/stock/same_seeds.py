"""Makes the user's code draw the same random numbers under our loop as under Lightning's.

The two loops call that code in different orders, and Lightning seeds none of it. So each part of
it is seeded here as it begins, by a name that is the same on both sides.
"""

import functools
import inspect
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from trainer_app.data.generators import HeldGenerators
from trainer_app.training.project import Project
from trainer_app.training.seeding import Seeder
from trainer_app.verify import probes
from trainer_app.verify.stock.seeded_data import DataSeeder, seeded
from trainer_app.verify.stock.trace import SideTask


class SameSeeds(pl.Callback):
    """Seeds the hooks and the data. It must be ahead of the user's callbacks.

    The observer knows where a step stands, so it calls `seed` for the hooks inside one.
    """

    def __init__(self, project: Project, seeder: Seeder, run_seed: int, task: SideTask) -> None:
        self._seeder = seeder
        self._has_fixed_microbatches = task.is_fixed
        self._generators_of_module = HeldGenerators([])
        self.data = DataSeeder(
            run_seed, task.steps * task.accumulation, task.batch_size, Path(task.train.folder)
        )
        if project.datamodule:
            probes.watch_method(project.datamodule, "setup", lambda *_, **__: self.seed("setup"))
        make_loader = project.data_owner.train_dataloader
        data_seeder = self.data

        @functools.wraps(make_loader)
        def make_seeded_loader(*args: Any, **kwargs: Any) -> Any:
            with seeded((run_seed, "loader")):
                return data_seeder.attach(make_loader(*args, **kwargs))

        project.data_owner.train_dataloader = make_seeded_loader  # type: ignore[method-assign]

    def seed(self, *names: object) -> None:
        """Seeds the global generators, and the module's own where our loop seeds those."""
        self._generators_of_module.seed(self._seeder.seed(*names))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._has_fixed_microbatches:
            # The functions that each side has put on the module lead to other objects.
            values = [each for each in vars(pl_module).values() if not inspect.isfunction(each)]
            self._generators_of_module = HeldGenerators.of(*values)
        self._seed_hook(trainer)

    def _seed_hook(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self.seed("hook", trainer.current_epoch)

    setup = on_fit_start = on_train_epoch_start = on_train_epoch_end = _seed_hook
    on_validation_batch_start = on_validation_epoch_end = _seed_hook
