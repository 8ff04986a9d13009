"""The user's objects: the module, the data module and the callbacks."""

from dataclasses import dataclass, replace

import pytorch_lightning as pl
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app import given
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.training import instantiate
from trainer_app.training.building.builder import Builder
from trainer_app.training.seeding import Seeder


def has_global_loss(module: pl.LightningModule) -> bool:
    """Returns whether the module has `encode_step` and `loss_step` in place of `training_step`."""
    has_both = hasattr(module, "encode_step") and hasattr(module, "loss_step")
    return has_both and type(module).training_step is pl.LightningModule.training_step


def forward_method(module: pl.LightningModule) -> str:
    """Returns the name of the method that gets each training microbatch."""
    if has_global_loss(module):
        return "encode_step"
    return "training_step"


@dataclass(frozen=True)
class Project:
    """What the config's `model`, `data` and `callbacks` describe, built on one rank."""

    module: pl.LightningModule
    datamodule: pl.LightningDataModule | None  # None where the module brings its own loaders
    callbacks: dict[str, pl.Callback]  # by their keys in the config

    @classmethod
    def build(cls, config: Config, seeder: Seeder, builder: Builder | None = None) -> "Project":
        """Instantiates all three. A builder keeps the module's weights out of memory."""
        instantiate.import_modules(config)
        given.receive()
        if config.command != "train":  # a run's weights can be used without its given callbacks
            nodes = config.callbacks.items()
            kept = {key: node for key, node in nodes if node and not given.is_left_out(node)}
            config = replace(config, callbacks=kept)
        datamodule = instantiate.datamodule(config, seeder)
        if builder:
            module = instantiate.model(config, datamodule, seeder, builder.watching)
            builder.note_parameters(module)
        else:
            module = instantiate.model(config, datamodule, seeder)
        keys = [key for key, node in config.callbacks.items() if node]
        callbacks = dict(zip(keys, instantiate.callbacks(config, datamodule), strict=True))
        return cls(module, datamodule, callbacks)

    @property
    def data_owner(self) -> pl.LightningModule | pl.LightningDataModule:
        """The object that has `train_dataloader` and its like."""
        return self.datamodule or self.module

    @property
    def has_own_loaders(self) -> bool:
        """False where we make the loaders ourselves, from the data.*_dataset keys."""
        return not isinstance(self.datamodule, instantiate.Datasets)

    def require_method(self, config: Config, method: str, *alternatives: str) -> None:
        """Refuses a module that has neither the method nor one of the alternatives."""
        if not any(is_overridden(name, self.module) for name in (method, *alternatives)):
            name = f"model._target_={config.model['_target_']}"
            if config.model["_target_"] == given.TARGET:
                name = f"the given {type(self.module).__name__}"
            raise Refused(f"{name} has no {method}().\nAdd one.")

    def has_data(self, split: str) -> bool:
        """Returns whether there is a loader for the split."""
        return is_overridden(f"{split}_dataloader", self.data_owner)

    def require_data(self, config: Config, split: str) -> None:
        """Refuses a project that has no loader for the split."""
        if self.has_data(split):
            return
        if config.data.module:
            raise Refused(
                f"data.module has no {split}_dataloader().\nAdd one, or choose another split."
            )
        raise Refused(
            f"data.{split}_dataset is not set.\nGive it: +data.{split}_dataset._target_=my.Dataset."
        )
