"""Finds the objects that hold a run's state, and their attributes, from the module, the callbacks and the data."""

import enum
import inspect
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.core.optimizer import LightningOptimizer
from pytorch_lightning.utilities import AttributeDict
from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler
from torchmetrics import Metric, MetricCollection, SumMetric

from trainer_app.compat.torch import hook_count

DATA_ROOTS = ("data.", "train_", "val_")  # how the names of the roots that are data begin
_LONGEST = 1000  # items of a list or a dict in which to look for objects
_TRAINER_SETTINGS = (
    "gradient_clip_val",
    "check_val_every_n_epoch",
    "limit_val_batches",
)  # that hooks adjust
_HOLD_STATE = (
    pl.Trainer,
    nn.Module,
    torch.optim.Optimizer,
    Dataset,
    Sampler,
    SimpleNamespace,
    AttributeDict,
)
# Lightning's own callbacks save what they need. An iterable is read again up to its position, from its first state.
_NEVER = (
    type,
    ModuleType,
    LightningOptimizer,
    IterableDataset,
    pl.callbacks.Checkpoint,
    pl.callbacks.ProgressBar,
    pl.callbacks.Timer,
)
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


@dataclass(frozen=True)
class Owner:
    path: str  # such as model.encoder, or callbacks.ema.shadow
    item: Any
    attributes: dict[str, Any]
    is_data: bool  # it is a data set or a sampler, or was reached through one


@cache
def _is_the_users(kind: type) -> bool:
    """Whether the class is part of the user's project, and not of an installed library or of ours."""
    if kind.__module__.partition(".")[0] == "trainer_app":
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is not None and not file.startswith(_LIBRARIES)


def _holds_state(item: Any) -> bool:
    """Whether to look inside an object. A library's inner state, such as a connection's, is not ours to restore."""
    kind: type = type(item)
    if not (kind.__dictoffset__ or hasattr(kind, "__slots__")) or isinstance(
        item, (*_NEVER, torch.Tensor)
    ):
        return False
    if isinstance(
        item, tuple | enum.Enum
    ):  # a named tuple cannot be assigned to, and an enum's members are constant
        return False
    if isinstance(item, pl.Callback):
        return not kind.__module__.startswith("pytorch_lightning.")
    return isinstance(item, _HOLD_STATE) or hasattr(kind, "state_dict") or _is_the_users(kind)


@cache
def _framework_names(kind: type) -> frozenset[str]:
    """The attributes that instances get from their base class, which manages them itself."""
    names = {"_hparams", "_hparams_initial", "_hparams_name"}
    if issubclass(kind, nn.Module):
        names |= vars(nn.Module()).keys() - {"training"}
    if issubclass(kind, pl.LightningModule):
        names |= vars(pl.LightningModule()).keys() - {"training"}
    if issubclass(kind, pl.LightningDataModule):
        names |= vars(pl.LightningDataModule()).keys()
    if issubclass(kind, nn.RNNBase):
        names |= {"_flat_weights", "_flat_weight_refs"}
    if issubclass(kind, Metric):
        bare = SumMetric()
        names |= vars(bare).keys() - bare.metric_state.keys() - {"training"}
    if issubclass(kind, MetricCollection):
        names |= vars(MetricCollection([SumMetric()])).keys()
    if issubclass(kind, torch.optim.Optimizer):
        names |= vars(torch.optim.SGD([torch.zeros(1)])).keys()
    return frozenset(names)


@cache
def _slot_names(kind: type) -> list[str]:
    members = [
        (name, each)
        for base in kind.__mro__
        for name, each in vars(base).items()
        if not name.startswith("__")
    ]
    return [name for name, each in members if inspect.ismemberdescriptor(each)]


@cache
def _count(number: int) -> range:
    """Stands for so many things that no checkpoint can hold. It is the same object for the same number."""
    return range(number)


def _instance_attributes(item: Any) -> dict[str, Any]:
    """Those in its dict or its slots, less its own methods, which Lightning leaves there after redirecting one."""
    kind: type = type(item)
    found = {name: getattr(item, name) for name in _slot_names(kind) if hasattr(item, name)}
    found |= getattr(item, "__dict__", {})
    return {
        name: value
        for name, value in found.items()
        if not (inspect.ismethod(value) and value.__name__ == name)
    }


def _attributes(item: Any) -> dict[str, Any]:
    if isinstance(item, pl.Trainer):
        return {name: getattr(item, name) for name in _TRAINER_SETTINGS}
    if isinstance(item, AttributeDict):
        return {name: value for name, value in item.items() if isinstance(name, str)}
    kind: type = type(item)
    hidden = _framework_names(kind)
    found = {
        name: value for name, value in _instance_attributes(item).items() if name not in hidden
    }
    if isinstance(item, pl.LightningModule | pl.LightningDataModule):
        found["hparams"] = item.hparams  # made at its first use
    if isinstance(item, Metric):
        found = {name: value for name, value in found.items() if name not in item.metric_state}
    if isinstance(item, nn.Module):
        tensors = dict(item.named_parameters(recurse=False)) | dict(
            item.named_buffers(recurse=False)
        )
        # Pruning, weight_norm and spectral_norm compute such a tensor from the parameters at each forward pass.
        computed = {name.rpartition("_")[0] for name in tensors if name.endswith(("_orig", "_g"))}
        found = {name: value for name, value in found.items() if name not in computed}
        found |= tensors | dict(item.named_children())
        if hooks := hook_count(item):
            found["(hooks)"] = _count(hooks)
    return found


def _members(path: str, value: Any, is_data: bool) -> Iterator[tuple[str, Any]]:
    """The value itself, and the items of a short list or dict, each with its path."""
    yield path, value
    if isinstance(value, list | tuple | dict) and len(value) <= _LONGEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            is_sample = is_data and not isinstance(item, Dataset | Sampler)
            if isinstance(key, int | str) and not is_sample:
                yield f"{path}.{key}", item


def walk(roots: dict[str, Any]) -> list[Owner]:
    """Each object that can be reached from the roots, once: under its shortest path from the first root that has it."""
    found: dict[int, Owner] = {}
    for root_path, root in roots.items():
        waiting = deque([(root_path, root, root_path.startswith(DATA_ROOTS))])
        while waiting:
            path, item, is_data = waiting.popleft()
            if id(item) in found or not _holds_state(item):
                continue
            is_data = is_data or isinstance(item, Dataset | Sampler)
            owner = found[id(item)] = Owner(path, item, _attributes(item), is_data)
            for name, value in owner.attributes.items():
                waiting.extend(
                    (*member, is_data) for member in _members(f"{path}.{name}", value, is_data)
                )
    return list(found.values())
