"""Knows where a run's state is, and follows how it changes from the start on."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
import torch
from torch.optim import Optimizer

from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.checkpoint.live import optimizers, values
from trainer_app.training.checkpoint.live.attributes import Attributes
from trainer_app.training.checkpoint.live.moments import LoaderBuilder, Moments
from trainer_app.training.private import ignored_by_ddp
from trainer_app.training.session import Session


class LiveState:
    def __init__(self, session: Session) -> None:
        self.session, self.module = session, session.module
        self.attributes = Attributes(
            self._roots, self._weight_addresses, session.group.device.torch_device
        )
        self.moments = Moments(self.module, self.attributes)
        session.loaders.builder = LoaderBuilder(session, self.attributes, self.moments)
        # For each object that an epoch's start hooks have made, the last epoch in which they did.
        self.made_in: dict[str, int] = {}
        self.epoch_starts: dict[
            int, dict[str, Any]
        ] = {}  # the step, and the optimizers' groups, before those hooks
        self.trained: set[str] = set()  # the parameters that are known to have changed in the run
        self._first_checksums: dict[str, int] | None = None

    @property
    def trainer(self) -> pl.Trainer:
        return self.module.trainer

    def _roots(self) -> dict[str, Any]:
        """The objects from which all state can be reached, by the names that messages use."""
        session, trainer = self.session, self.trainer
        roots: dict[str, Any] = {"model": self.module}
        keys = [key for key, node in session.config.callbacks.items() if node]
        names = {id(callback): key for key, callback in zip(keys, session.callbacks, strict=False)}
        seen = Counter[str]()
        for callback in session.users_callbacks():
            name = names.get(id(callback), type(callback).__name__)
            seen[name] += 1
            if seen[name] > 1:
                name += f"#{seen[name]}"
            roots[f"callbacks.{name}"] = callback
        roots |= {f"optimizers.{number}": each for number, each in enumerate(trainer.optimizers)}
        roots |= {
            f"schedulers.{number}": each.scheduler
            for number, each in enumerate(trainer.lr_scheduler_configs)
        }
        roots["trainer"] = trainer
        if session.loaders.own and session.datamodule:
            roots["data.module"] = session.datamodule
        return roots | session.loaders.in_use

    def _weight_addresses(self) -> set[int]:
        """Where the tensors are that need no saving as attributes: those of the state dict, and frozen parameters."""
        tensors = self.module.state_dict()
        tensors.update(
            (name, each) for name, each in self.module.named_parameters() if not each.requires_grad
        )
        ignored = ignored_by_ddp(
            self.module
        )  # each rank has its own of those, and the state dict has rank 0's
        self.attributes.touched.update(f"model.{name}" for name in ignored)
        kept = [
            tensor
            for name, tensor in tensors.items()
            if name not in ignored and values.is_dense(tensor)
        ]
        return {values.address(tensor) for tensor in kept} - {0}

    def inner_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers that Lightning does not save: one inside a wrapper, or a callback's own."""
        found = {
            each.path: each.item
            for each in self.attributes.owners()
            if isinstance(each.item, Optimizer)
        }
        return {path: each for path, each in found.items() if each not in self.trainer.optimizers}

    def own_optimizer_states(self) -> dict[str, dict[str, Any]]:
        """The optimizers' states of the parameters that DDP ignores."""
        ignored = ignored_by_ddp(self.module)
        return {
            name: optimizer.state[parameter]
            for name, parameter in self.module.named_parameters()
            for optimizer in self.trainer.optimizers
            if name in ignored and parameter in optimizer.state
        }

    def note_first_values(self) -> None:
        """Call it before the start hooks. Weights are noted only where a hook may drop or replace them."""
        self.attributes.note_first_values()
        if self.session.hooked("on_save_checkpoint") or self.session.hooked("on_train_end"):
            self._first_checksums = {
                name: checksum(each) for name, each in self._parameters().items()
            }

    def _parameters(self) -> dict[str, torch.Tensor]:
        named = self.module.named_parameters(remove_duplicate=False)
        return {name: each for name, each in named if values.is_dense(each)}

    def groups(self) -> list[optimizers.Groups]:
        return [
            optimizers.group_names(optimizer, self.module) for optimizer in self.trainer.optimizers
        ]

    @contextmanager
    def watching_epoch_start(self) -> Iterator[None]:
        """Around `on_train_epoch_start`: notes what it changes, and what it takes to run it again."""
        if not self.session.hooked("on_train_epoch_start"):
            yield
            return
        epoch = self.trainer.current_epoch
        before = {"step": self.trainer.global_step, "groups": self.groups()}
        with self.attributes.watching_hooks() as made:
            yield
        self.made_in |= dict.fromkeys(made, epoch)
        needed = set(self.made_in.values())
        self.epoch_starts = {
            number: start for number, start in self.epoch_starts.items() if number in needed
        }
        self.epoch_starts[epoch] = before

    def untrained(self) -> set[str]:
        """The names of the parameters that are as the module was built or loaded."""
        parameters, first = self._parameters(), self._first_checksums
        for name, parameter in parameters.items():
            if name in self.trained:
                continue
            may_have_changed = (
                parameter.requires_grad if first is None else checksum(parameter) != first.get(name)
            )
            if may_have_changed or any(
                parameter in optimizer.state for optimizer in self.trainer.optimizers
            ):
                self.trained.add(name)
        return parameters.keys() - self.trained

    def folder_names(self) -> list[str]:
        """The run's folder as the user's code may have stored it: absolute, and as it was given."""
        folder = self.trainer.default_root_dir
        return [os.path.abspath(folder), folder]
