"""Knows where a run's state is, and follows how it changes from the start on."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from torch.optim import Optimizer
from torchmetrics import Metric

from trainer_app.compat.torch import ignored_by_ddp
from trainer_app.distributed.group import Group
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.checkpoint.live import metrics, optimizers, values
from trainer_app.training.checkpoint.live.across_ranks import AcrossRanks
from trainer_app.training.checkpoint.live.attributes import Attributes
from trainer_app.training.checkpoint.live.moments import MomentRecorder, Moments
from trainer_app.training.checkpoint.state import LiveEntry
from trainer_app.training.project import Project
from trainer_app.training.seeding import Seeder
from trainer_app.training.user_hooks import UserHooks


class LiveState:
    """The state of the user's objects, as it is now and as it was when the run began."""

    def __init__(
        self, project: Project, user_hooks: UserHooks, seeder: Seeder, group: Group
    ) -> None:
        self._project = project
        self._module = project.module
        self._user_hooks = user_hooks
        self._first_checksums: dict[str, int] | None = None
        self.ranks = AcrossRanks(group, self._module)
        self.attributes = Attributes(self._roots, self._weight_addresses, group.device.torch_device)
        self.moments = Moments(self._module, self.attributes, self.ranks)
        self.loader_observer = MomentRecorder(project, self.attributes, self.moments, seeder)
        # For each object that an epoch's start hooks have made, the last epoch in which they did.
        self.made_in: dict[str, int] = {}
        # For those epochs and the present one, the step and the optimizers' groups before them.
        self.epoch_starts: dict[int, dict[str, Any]] = {}
        self.trained: set[str] = set()  # the parameters that are known to have changed in the run

    @property
    def _trainer(self) -> pl.Trainer:
        return self._module.trainer

    # Where the state is

    def _roots(self) -> dict[str, Any]:
        """Returns the objects from which all state can be reached, by their names in messages."""
        trainer = self._trainer
        roots: dict[str, Any] = {"model": self._module}
        for name, callback in self._callbacks_by_name().items():
            roots[f"callbacks.{name}"] = callback
        for number, optimizer in enumerate(trainer.optimizers):
            roots[f"optimizers.{number}"] = optimizer
        for number, config in enumerate(trainer.lr_scheduler_configs):
            roots[f"schedulers.{number}"] = config.scheduler
        roots["trainer"] = trainer
        if self._project.has_own_loaders and self._project.datamodule:
            roots["data.module"] = self._project.datamodule
        return roots | self.loader_observer.data_in_use

    def _callbacks_by_name(self) -> dict[str, pl.Callback]:
        """Names a callback by its key in the config, and one of the module's own by its class."""
        keys = {id(callback): key for key, callback in self._project.callbacks.items()}
        times_seen = Counter[str]()
        named = {}
        for callback in self._user_hooks.callbacks():
            name = keys.get(id(callback), type(callback).__name__)
            times_seen[name] += 1
            if times_seen[name] > 1:
                name += f"#{times_seen[name]}"
            named[name] = callback
        return named

    def _weight_addresses(self) -> set[int]:
        """Returns the addresses of the tensors that need not be saved again as attributes.

        Those are the state dict's, and frozen parameters. But each rank has its own version of
        what DDP ignores, and the state dict holds only rank 0's.
        """
        tensors = self._module.state_dict()
        for name, parameter in self._module.named_parameters():
            if not parameter.requires_grad:
                tensors[name] = parameter
        ignored = ignored_by_ddp(self._module)
        self.attributes.touched.update(f"model.{name}" for name in ignored)
        addresses = {
            values.address(tensor)
            for name, tensor in tensors.items()
            if name not in ignored and values.is_dense(tensor)
        }
        return addresses - {0}

    def torchmetrics(self) -> dict[str, Metric]:
        """Returns the torchmetrics of the module and the callbacks, by their paths."""
        return metrics.find(self._module, self.attributes.owners())

    def inner_optimizers(self) -> dict[str, Optimizer]:
        """Returns the optimizers that Lightning does not save: a wrapper's, or a callback's."""
        return {
            owner.path: owner.item
            for owner in self.attributes.owners()
            if isinstance(owner.item, Optimizer) and owner.item not in self._trainer.optimizers
        }

    def own_optimizer_states(self) -> dict[str, dict[str, Any]]:
        """Returns the optimizers' states of the parameters that DDP ignores."""
        ignored = ignored_by_ddp(self._module)
        return {
            name: optimizer.state[parameter]
            for name, parameter in self._module.named_parameters()
            for optimizer in self._trainer.optimizers
            if name in ignored and parameter in optimizer.state
        }

    def optimizer_groups(self) -> list[optimizers.Groups]:
        """Returns the names of the parameters in each group of each optimizer."""
        return [optimizers.group_names(each, self._module) for each in self._trainer.optimizers]

    def folder_names(self) -> list[str]:
        """Returns the run folder as the user's code may have stored it: absolute, and as given."""
        folder = self._trainer.default_root_dir
        return [os.path.abspath(folder), folder]

    # How it changes

    def note_first_values(self) -> None:
        """Notes the attributes before the start hooks, and the weights if a hook may swap them."""
        self.attributes.note_first_values()
        if self._user_hooks.has("on_save_checkpoint") or self._user_hooks.has("on_train_end"):
            parameters = self._dense_parameters()
            self._first_checksums = {name: checksum(p) for name, p in parameters.items()}

    @contextmanager
    def watching_epoch_start(self) -> Iterator[None]:
        """Notes what `on_train_epoch_start` changes, and what it takes to run it again."""
        if not self._user_hooks.has("on_train_epoch_start"):
            yield
            return
        epoch = self._trainer.current_epoch
        start = {"step": self._trainer.global_step, "groups": self.optimizer_groups()}
        with self.attributes.watching_hooks() as made:
            yield
        self.made_in |= dict.fromkeys(made, epoch)
        for earlier in self.epoch_starts.keys() - self.made_in.values():
            del self.epoch_starts[earlier]
        self.epoch_starts[epoch] = start

    def continue_from(self, live: LiveEntry) -> None:
        """Takes over what the saved run had found out about its state."""
        self.made_in |= live.get("made_in", {})
        self.epoch_starts |= live.get("epoch_starts", {})
        self.trained.update(live.get("trained", []))

    def untrained(self) -> set[str]:
        """Returns the names of the parameters that are still as the module was built or loaded.

        Every rank calls it.
        """
        parameters = self._dense_parameters()
        for name, parameter in parameters.items():
            if name not in self.trained and self._may_have_changed(name, parameter):
                self.trained.add(name)
        self.trained = self.ranks.union(self.trained)
        return parameters.keys() - self.trained

    def _may_have_changed(self, name: str, parameter: torch.Tensor) -> bool:
        if any(parameter in optimizer.state for optimizer in self._trainer.optimizers):
            return True
        if self._first_checksums is None:
            return parameter.requires_grad
        return checksum(parameter) != self._first_checksums.get(name)

    def _dense_parameters(self) -> dict[str, torch.Tensor]:
        parameters = self._module.named_parameters(remove_duplicate=False)
        return {name: parameter for name, parameter in parameters if values.is_dense(parameter)}
