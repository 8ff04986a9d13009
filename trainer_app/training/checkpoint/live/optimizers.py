"""Restores optimizers and schedulers, whatever hooks have done to their parameter groups."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainer_app.compat.torch import SCHEDULER_PROGRESS_KEYS

Groups = list[list[str | None]]
"""The names of the parameters in each group. A parameter that is not the module's has None."""

# The keys of a parameter group that schedulers write.
_SCHEDULED_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")


def group_names(optimizer: Optimizer, module: torch.nn.Module) -> Groups:
    """Returns the names that the parameters in the optimizer's groups have in the module."""
    names_by_id = {id(parameter): name for name, parameter in module.named_parameters()}
    groups = []
    for group in optimizer.param_groups:
        groups.append([names_by_id.get(id(parameter)) for parameter in group["params"]])
    return groups


def regroup(optimizer: Optimizer, module: torch.nn.Module, saved: Groups) -> None:
    """Gives the optimizer the groups that it had, as after a hook that added unfrozen layers.

    It does nothing if any of the saved parameters is not the module's.
    """
    parameters: dict[str | None, torch.nn.Parameter] = dict(module.named_parameters())
    are_all_known = all(name in parameters for names in saved for name in names)
    if not are_all_known or group_names(optimizer, module) == saved:
        return
    del optimizer.param_groups[len(saved) :]
    for number, names in enumerate(saved):
        members = [parameters[name] for name in names]
        if number < len(optimizer.param_groups):
            optimizer.param_groups[number]["params"] = members
        else:
            optimizer.add_param_group({"params": members})


def device_of_state(optimizer: Optimizer) -> torch.device:
    """Returns the device that `load_state_dict` is sure to move the state to, or else the CPU."""
    devices = {each.device for group in optimizer.param_groups for each in group["params"]}
    if type(optimizer).load_state_dict is Optimizer.load_state_dict and len(devices) == 1:
        return devices.pop()
    return torch.device("cpu")


def load(pairs: Sequence[tuple[Optimizer, dict[str, Any]]]) -> None:
    """Loads each optimizer's state dict into the lists and dicts that the optimizer has now.

    `load_state_dict` makes new ones, which would part a wrapper such as SAM from the inner
    optimizer that shares them.
    """
    containers = [_Containers(optimizer) for optimizer, _ in pairs]
    for optimizer, state_dict in pairs:
        optimizer.load_state_dict(state_dict)
    for container in containers:
        container.put_back()


class _Containers:
    """Remembers the objects that are an optimizer's `param_groups`, its groups and its `state`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._group_list = optimizer.param_groups
        self._groups = list(optimizer.param_groups)
        self._state = optimizer.state

    def put_back(self) -> None:
        """Gives the optimizer those objects again, with the content that it has now."""
        optimizer = self._optimizer
        if optimizer.param_groups is not self._group_list:
            for group, loaded_group in zip(self._groups, optimizer.param_groups, strict=True):
                group.update(loaded_group)
            optimizer.param_groups = self._group_list
        if optimizer.state is not self._state:
            self._state.clear()
            self._state.update(optimizer.state)
            optimizer.state = self._state


def settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Returns a copy of the optimizer's groups, without their parameters."""
    groups = []
    for group in optimizer.param_groups:
        groups.append({key: value for key, value in group.items() if key != "params"})
    return copy.deepcopy(groups)


@dataclass(frozen=True)
class _Schedule:
    """A scheduler, and its state dict as the config made it."""

    scheduler: Any
    initial_state: dict[str, Any]

    @property
    def follows_step_count(self) -> bool:
        """Whether the rate depends only on how often the scheduler has stepped."""
        if isinstance(self.scheduler, ReduceLROnPlateau):
            return False
        return isinstance(self.scheduler, LRScheduler)

    @property
    def may_differ_from_loaded(self) -> bool:
        """Whether the config may give another curve than the state that has been loaded does."""
        if "lr_lambdas" in self.initial_state:
            return True  # The constants of a function, such as the run's length, are in no state.
        loaded_state = self.scheduler.state_dict()
        keys = [key for key in self.initial_state if key not in SCHEDULER_PROGRESS_KEYS]
        return not all(loaded_state.get(key) == self.initial_state[key] for key in keys)


class Schedules:
    """Remembers the optimizers' settings and the schedulers' states as the config makes them.

    Make it before any state is loaded.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._settings = [(optimizer, settings(optimizer)) for optimizer in trainer.optimizers]
        self._schedules = [
            _Schedule(config.scheduler, copy.deepcopy(config.scheduler.state_dict()))
            for config in trainer.lr_scheduler_configs
        ]

    def replay(self, trainer: pl.Trainer, other_model: bool) -> None:
        """Runs the config's schedules from their start up to the present step.

        Call it after loading, which has put the old rates and lengths back. With `other_model`,
        the optimizers also take all their settings from the config.
        """
        schedulers_in_use = [config.scheduler for config in trainer.lr_scheduler_configs]
        for optimizer, initial_groups in self._settings:
            schedules = [
                schedule
                for schedule in self._schedules
                if schedule.scheduler.optimizer is optimizer
                and schedule.scheduler in schedulers_in_use
            ]
            if not (other_model or _need_replay(schedules)):
                continue
            if len(initial_groups) != len(optimizer.param_groups):
                continue
            for group, initial_group in zip(optimizer.param_groups, initial_groups, strict=True):
                for key, value in initial_group.items():
                    if other_model or key in _SCHEDULED_KEYS:
                        group[key] = value
            _replay([schedule for schedule in schedules if schedule.follows_step_count])


def _need_replay(schedules: list[_Schedule]) -> bool:
    """Returns whether one optimizer's schedules can all be replayed, and any may have changed."""
    if not all(schedule.follows_step_count for schedule in schedules):
        return False
    return any(schedule.may_differ_from_loaded for schedule in schedules)


def _replay(schedules: list[_Schedule]) -> None:
    """Resets the schedulers, and steps them in turn as often as each had stepped."""
    step_counts = [schedule.scheduler.last_epoch for schedule in schedules]
    for schedule in schedules:
        schedule.scheduler.load_state_dict(schedule.initial_state)
    for step in range(max(step_counts, default=0)):
        for schedule, step_count in zip(schedules, step_counts, strict=True):
            if step < step_count:
                schedule.scheduler.step()
