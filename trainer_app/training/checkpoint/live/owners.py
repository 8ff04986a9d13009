"""Finds the objects that hold a run's state, and lists their attributes.

The search starts from roots, such as the module, the callbacks and the data sets. An object that
it looks inside is called an owner.
"""

import enum
import inspect
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities import AttributeDict  # the class of `hparams`
from pytorch_lightning.core.optimizer import LightningOptimizer
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler
from torchmetrics import Metric, MetricCollection, SumMetric

from trainer_app.compat.lightning_patches import HYPERPARAMETER_ATTRIBUTES
from trainer_app.compat.torch import RNN_WEIGHT_ATTRIBUTES, hooks_of
from trainer_app.training.parallel.fsdp.access import is_addition

# How the paths of the roots that are data begin.
DATA_ROOTS = ("data.", "train_", "val_")
# A list or a dict with more items than this is not searched for owners.
_MAX_SEARCHED_ITEMS = 1000
# The only attributes of the Trainer that are tracked: the settings that hooks adjust.
_TRAINER_SETTINGS = ("gradient_clip_val", "check_val_every_n_epoch", "limit_val_batches")
_OWNER_TYPES = (
    pl.Trainer,
    nn.Module,
    torch.optim.Optimizer,
    DataLoader,
    Dataset,
    Sampler,
    SimpleNamespace,
    AttributeDict,
)
_NEVER_OWNER_TYPES = (
    type,
    ModuleType,
    LightningOptimizer,
    torch.Tensor,
    tuple,  # A named tuple cannot be assigned to.
    enum.Enum,  # Its members are constant.
    IterableDataset,  # A resume reads it again up to its position, from its first state.
    # Lightning's own callbacks save what they need.
    pl.callbacks.Checkpoint,
    pl.callbacks.ProgressBar,
    pl.callbacks.Timer,
)
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)


@dataclass(frozen=True)
class Owner:
    """An object whose attributes are tracked.

    Attributes:
        path: How it is reached from a root, such as "model.encoder" or "callbacks.ema.shadow".
        item: The object itself.
        attributes: Its tracked attributes by name.
        is_data: Whether it is a data module, a data set or a sampler, or was reached through one.
    """

    path: str
    item: Any
    attributes: dict[str, Any]
    is_data: bool


def walk(roots: dict[str, Any]) -> list[Owner]:
    """Returns each owner that can be reached from the roots, which are given by their paths.

    An owner comes once, under its shortest path from the first root that reaches it.
    """
    owners: dict[int, Owner] = {}
    for root_path, root in roots.items():
        queue = deque([(root_path, root, root_path.startswith(DATA_ROOTS))])
        while queue:
            path, item, is_inside_data = queue.popleft()
            if id(item) in owners or not _holds_state(item):
                continue
            is_data = is_inside_data or isinstance(item, Dataset | Sampler)
            owner = Owner(path, item, _attributes(item), is_data)
            owners[id(item)] = owner
            for child_path, child in _children(owner):
                queue.append((child_path, child, is_data))
    return list(owners.values())


def _children(owner: Owner) -> Iterator[tuple[str, Any]]:
    """Yields the path and value of each attribute, and of the items of a short list or dict."""
    for name, value in owner.attributes.items():
        path = f"{owner.path}.{name}"
        yield path, value
        for key, item in _items_to_search(value):
            is_sample = owner.is_data and not isinstance(item, Dataset | Sampler)
            if isinstance(key, int | str) and not is_sample:
                yield f"{path}.{key}", item


def _items_to_search(value: Any) -> Iterable[tuple[Any, Any]]:
    if not isinstance(value, list | tuple | dict) or len(value) > _MAX_SEARCHED_ITEMS:
        return ()
    if isinstance(value, dict):
        return value.items()
    return enumerate(value)


# Which objects are owners


def _holds_state(item: Any) -> bool:
    """Returns whether to look inside an object.

    The inner state of a library's object, such as a connection, is not for a resume to restore.
    """
    cls: type = type(item)
    has_attributes = cls.__dictoffset__ != 0 or hasattr(cls, "__slots__")
    if not has_attributes or isinstance(item, _NEVER_OWNER_TYPES):
        return False
    if isinstance(item, pl.Callback):
        return not cls.__module__.startswith("pytorch_lightning.")
    return isinstance(item, _OWNER_TYPES) or hasattr(cls, "state_dict") or _is_user_class(cls)


@cache
def _is_user_class(cls: type) -> bool:
    """Returns whether a class is of the user's project, and not of this or an installed package."""
    if cls.__module__.partition(".")[0] == "trainer_app":
        return False
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return file is not None and not file.startswith(_LIBRARY_FOLDERS)


# Which of their attributes are tracked


def _attributes(item: Any) -> dict[str, Any]:
    """Returns an owner's tracked attributes by name."""
    if isinstance(item, pl.Trainer):
        return {name: getattr(item, name) for name in _TRAINER_SETTINGS}
    if isinstance(item, AttributeDict):
        return {name: value for name, value in item.items() if isinstance(name, str)}
    cls: type = type(item)
    if isinstance(item, DataLoader) and not (hasattr(cls, "state_dict") or _is_user_class(cls)):
        return {"collate_fn": item.collate_fn}  # Its data set and samplers are roots.
    attributes = _without(_instance_attributes(item), _framework_names(cls))
    if isinstance(item, pl.LightningModule | pl.LightningDataModule):
        attributes["hparams"] = item.hparams  # Lightning makes it at its first use.
    if isinstance(item, Metric):
        attributes = _without(attributes, item.metric_state)
    if isinstance(item, nn.Module):
        attributes = _with_module_members(attributes, item)
    return attributes


def _with_module_members(attributes: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """Returns the attributes with a module's own parameters, buffers, children and hooks added."""
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters(recurse=False))
    tensors.update(module.named_buffers(recurse=False))
    # Pruning, weight_norm and spectral_norm compute `weight` from `weight_orig` or `weight_g` at
    # each forward pass, so it is no state.
    computed = {name.rpartition("_")[0] for name in tensors if name.endswith(("_orig", "_g"))}
    added_by_sharding = {name for name, value in attributes.items() if is_addition(value)}
    attributes = _without(attributes, computed | added_by_sharding)
    attributes.update(tensors)
    attributes.update(module.named_children())
    hooks = sum(not is_addition(hook) for hook in hooks_of(module))
    if hooks:
        attributes["(hooks)"] = _placeholder_of_length(hooks)
    return attributes


def _without(attributes: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in names}


@cache
def _placeholder_of_length(length: int) -> range:
    """Returns an object that stands for so many things which no checkpoint can hold.

    It is the same object for the same length, so its mark changes only when their number does.
    """
    return range(length)


def _instance_attributes(item: Any) -> dict[str, Any]:
    """Returns the attributes in an object's `__slots__` and `__dict__`, without its own methods.

    Lightning leaves a method there after it has redirected it for a while.
    """
    cls: type = type(item)
    attributes = {name: getattr(item, name) for name in _slot_names(cls) if hasattr(item, name)}
    attributes.update(getattr(item, "__dict__", {}))
    return {
        name: value
        for name, value in attributes.items()
        if not (inspect.ismethod(value) and value.__name__ == name)
    }


@cache
def _slot_names(cls: type) -> list[str]:
    """Returns the names in the `__slots__` of a class and of its bases."""
    names = []
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if not name.startswith("__") and inspect.ismemberdescriptor(member):
                names.append(name)
    return names


@cache
def _framework_names(cls: type) -> frozenset[str]:
    """Returns the attributes that instances get from a library's base class, which manages them.

    They are read off a bare instance of that class. A module's `training` flag stays tracked.
    """
    names = set(HYPERPARAMETER_ATTRIBUTES)
    if issubclass(cls, nn.Module):
        names |= vars(nn.Module()).keys() - {"training"}
    if issubclass(cls, pl.LightningModule):
        names |= vars(pl.LightningModule()).keys() - {"training"}
    if issubclass(cls, pl.LightningDataModule):
        names |= vars(pl.LightningDataModule()).keys()
    if issubclass(cls, nn.RNNBase):
        names |= RNN_WEIGHT_ATTRIBUTES
    if issubclass(cls, Metric):
        bare_metric = SumMetric()
        names |= vars(bare_metric).keys() - bare_metric.metric_state.keys() - {"training"}
    if issubclass(cls, MetricCollection):
        names |= vars(MetricCollection([SumMetric()])).keys()
    if issubclass(cls, torch.optim.Optimizer):
        names |= vars(torch.optim.SGD([torch.zeros(1)])).keys()
    return frozenset(names)
