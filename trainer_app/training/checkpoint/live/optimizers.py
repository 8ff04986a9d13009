"""Restores optimizers and schedulers, whatever hooks have done to their parameter groups."""

import copy
from collections.abc import Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Groups = list[
    list[str | None]
]  # the names of each group's parameters; None for one that is not the module's
_SET_BY_SCHEDULERS = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
_MOVING = ("last_epoch", "_step_count", "_last_lr")


def group_names(optimizer: Optimizer, module: torch.nn.Module) -> Groups:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    return [
        [names.get(id(parameter)) for parameter in group["params"]]
        for group in optimizer.param_groups
    ]


def regroup(optimizer: Optimizer, module: torch.nn.Module, saved: Groups) -> None:
    """Gives the optimizer the groups that it had, as after a hook that added unfrozen layers to it."""
    parameters = dict(module.named_parameters())
    are_known = all(name in parameters for names in saved for name in names)
    if not are_known or group_names(optimizer, module) == saved:
        return
    groups = optimizer.param_groups
    del groups[len(saved) :]
    for group, names in zip(groups, saved, strict=False):
        group["params"] = [parameters[name or ""] for name in names]
    for names in saved[len(groups) :]:
        optimizer.add_param_group({"params": [parameters[name or ""] for name in names]})


def load(pairs: Sequence[tuple[Optimizer, dict[str, Any]]]) -> None:
    """Loads each optimizer's state into the containers that it has.

    `load_state_dict` makes new ones, which would part a wrapper such as SAM from the optimizer that shares them.
    """
    containers = [
        (optimizer.param_groups, list(optimizer.param_groups), optimizer.state)
        for optimizer, _ in pairs
    ]
    for optimizer, saved in pairs:
        optimizer.load_state_dict(saved)
    for (optimizer, _), (group_list, groups, state) in zip(pairs, containers, strict=True):
        if optimizer.param_groups is not group_list:
            for group, loaded in zip(groups, optimizer.param_groups, strict=True):
                group.update(loaded)
            optimizer.param_groups = group_list
        if optimizer.state is not state:
            state.clear()
            state.update(optimizer.state)
            optimizer.state = state


def settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A copy of its groups, without their parameters."""
    groups = [
        {key: value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]
    return copy.deepcopy(groups)


class Schedules:
    """The optimizers' settings and the schedulers as the config makes them, before any state is loaded."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._groups = [(optimizer, settings(optimizer)) for optimizer in trainer.optimizers]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._schedulers = [
            (scheduler, copy.deepcopy(scheduler.state_dict())) for scheduler in schedulers
        ]

    def run_up(self, trainer: pl.Trainer, other_model: bool) -> None:
        """Loading put the old rates and lengths back. This runs the new schedule up to the present step instead.

        With `other_model`, the optimizers also take their new settings.
        """
        in_use = [config.scheduler for config in trainer.lr_scheduler_configs]
        for optimizer, groups in self._groups:
            own = [
                (each, fresh)
                for each, fresh in self._schedulers
                if each.optimizer is optimizer and each in in_use
            ]
            by_count = [
                (each, fresh, each.last_epoch) for each, fresh in own if _follows_the_count(each)
            ]
            reshaped = len(by_count) == len(own) and not all(
                _has_same_shape(each, fresh) for each, fresh in own
            )
            if not (other_model or reshaped) or len(groups) != len(optimizer.param_groups):
                continue
            for group, fresh_group in zip(optimizer.param_groups, groups, strict=True):
                keys = fresh_group if other_model else fresh_group.keys() & _SET_BY_SCHEDULERS
                group.update({key: fresh_group[key] for key in keys})
            for scheduler, fresh, _ in by_count:
                scheduler.load_state_dict(fresh)
            for step in range(max((done for _, _, done in by_count), default=0)):
                for scheduler, _, done in by_count:
                    if step < done:
                        scheduler.step()


def _follows_the_count(scheduler: Any) -> bool:
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def _has_same_shape(scheduler: Any, fresh: dict[str, Any]) -> bool:
    """Whether the length plays no part in it. A function's constants are not in its state, so it may."""
    if "lr_lambdas" in fresh:
        return False
    saved = scheduler.state_dict()
    return all(saved.get(key) == value for key, value in fresh.items() if key not in _MOVING)
