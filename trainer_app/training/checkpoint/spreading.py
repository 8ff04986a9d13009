"""Takes saved tensors out of their file for a sharded run: whole, or only this rank's rows.

Whatever was derived from a parameter must be spread as that parameter now is, or the user's code
could not compute with the two. A sharded run has recorded which tensors those are. For any other,
a tensor's place in the run, its name and its shape have to tell.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainer_app.distributed import shards
from trainer_app.training.checkpoint import pieces, snapshot
from trainer_app.training.checkpoint.live import values
from trainer_app.training.checkpoint.live.attributes import Entries
from trainer_app.training.checkpoint.live.slots import SMALL, Slots
from trainer_app.training.checkpoint.sharded.stored_tensor import StoredTensor

# The numbers that torch's optimizers keep for each parameter, whatever its shape.
_COUNTERS = ("step", "mu_product", "eta", "mu")

_Choices = dict[int, bool]  # by the id of each tensor that is to be spread: whether it is cut


def was_spread(tensor: torch.Tensor) -> bool:
    """Returns whether a checkpoint's tensor was spread when it was saved."""
    return isinstance(tensor, StoredTensor) and tensor.was_spread


class Spreader:
    """Each method returns a copy that holds nothing of the file. None of them sends anything.

    `was_sharded` says that the saved run was, so that what it saved whole stays whole.
    """

    def __init__(self, module: nn.Module, was_sharded: bool) -> None:
        self._module = module
        self._was_sharded = was_sharded

    @property
    def is_sharded(self) -> bool:
        """Whether the module is, which it is not on one rank."""
        return shards.is_sharded(self._module)

    def value(self, saved: Any, present: Any) -> Any:
        """Copies nested dicts and lists. `present` is what the run now has in their place."""
        choices: _Choices = {}
        if self.is_sharded:
            choices = dict(self._choose(_Weights(self._module), saved, present, name=None))
        return self._copy(saved, choices)

    def attributes(self, entries: Entries, now: Slots) -> Entries:
        """Copies the entries of attributes."""
        choices: _Choices = {}
        if self.is_sharded:
            weights = _Weights(self._module)
            for path, entry in entries.items():
                saved = values.outline(entry.get("value"))
                present = values.outline(now[path].encoded) if path in now else None
                choices.update(self._choose(weights, saved, present, entry["key"]))
        copied: Entries = self._copy(entries, choices)
        return copied

    def optimizer_state(self, saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
        """Copies an optimizer's state dict. Each moment is spread as its parameter is."""
        others = {key: value for key, value in saved.items() if key != "state"}
        choices = dict(self._choose(_Weights(self._module), others, present=None, name=None))
        keys = [key for group in saved.get("param_groups", []) for key in group["params"]]
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for key, parameter in zip(keys, parameters, strict=False):
            if shards.is_spread(parameter):
                choices.update(self._choose_moments(saved.get("state", {}).get(key, {}), parameter))
        copied: dict[str, Any] = self._copy(saved, choices)
        return copied

    # Which tensors are spread

    def _choose_moments(
        self, state: dict[str, Any], parameter: torch.Tensor
    ) -> Iterator[tuple[int, bool]]:
        for name, value in state.items():
            for tensor in snapshot.tensors(value):
                if self._was_sharded:
                    is_derived = was_spread(tensor)
                else:
                    is_derived = tensor.dim() == parameter.dim() and name not in _COUNTERS
                if is_derived:
                    has_its_rows = tensor.shape[:1] == parameter.shape[:1]
                    yield id(tensor), shards.is_cut(parameter) and has_its_rows

    def _choose(
        self, weights: "_Weights", saved: Any, present: Any, name: Any, among_derived: bool = False
    ) -> Iterator[tuple[int, bool]]:
        """Yields the choices for a value. `name` is the nearest key above it that is a text."""
        if isinstance(saved, torch.Tensor):
            model = self._model_for(weights, saved, present, name, among_derived)
            if shards.is_spread(model):
                yield id(saved), shards.is_cut(model)
            elif was_spread(saved):
                yield id(saved), saved.numel() * saved.element_size() > SMALL
            return
        items = _items(saved)
        present_items = _items(present) or weights.in_order_of(items)
        among_derived = weights.has_matrix_like(list(items.values()))
        for key, item in items.items():
            inner_name = key if isinstance(key, str) else name
            yield from self._choose(
                weights, item, present_items.get(key), inner_name, among_derived
            )

    def _model_for(
        self, weights: "_Weights", saved: torch.Tensor, present: Any, name: Any, among_derived: bool
    ) -> torch.Tensor | None:
        """Returns the tensor of the run that a saved one is to be like, if there is one."""
        if self._was_sharded and not was_spread(saved):
            return None
        if isinstance(present, torch.Tensor) and present.shape == saved.shape:
            return present
        namesake = weights.by_name.get((_last_part(name), saved.shape))
        if namesake is not None:
            return namesake
        # A lone vector of a bias's length is more often a count for each class than a copy.
        looks_derived = saved.is_floating_point() and (among_derived or saved.dim() > 1)
        if was_spread(saved) or looks_derived:
            return weights.by_shape.get(saved.shape)
        return None

    # Copying

    def _copy(self, saved: Any, choices: _Choices) -> Any:
        copies: dict[int, torch.Tensor] = {}  # Tied tensors stay so.
        parameter = next(filter(shards.is_spread, self._module.parameters()), None)

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            if not pieces.is_ordinary(tensor) and not isinstance(tensor, StoredTensor):
                return tensor.clone()
            if id(tensor) in copies:
                return copies[id(tensor)]
            if id(tensor) in choices:
                target = _empty_spread(tensor, parameter, cut=choices[id(tensor)])
                copies[id(tensor)] = pieces.copy_into(target, tensor)
            elif isinstance(tensor, StoredTensor):
                copies[id(tensor)] = tensor.read()
            else:
                copies[id(tensor)] = pieces.copy_into(torch.empty_like(tensor), tensor)
            return copies[id(tensor)]

        return snapshot.map_tensors(saved, copy_tensor)


class _Weights:
    """The module's parameters and buffers, by what a tensor derived from one shares with it."""

    def __init__(self, module: nn.Module) -> None:
        state = module.state_dict(keep_vars=True)
        tensors = {name: value for name, value in state.items() if values.is_dense(value)}
        parameters = list(module.parameters())
        trainable = [each for each in parameters if each.requires_grad]
        self.by_name = {(_last_part(name), each.shape): each for name, each in tensors.items()}
        self.by_shape = {each.shape: each for each in parameters}
        self._orders = [list(tensors.values()), parameters, trainable]

    def in_order_of(self, items: dict[Any, Any]) -> dict[Any, torch.Tensor]:
        """Returns the weights under the items' keys, if the items have their shapes in order."""
        for order in self._orders:
            if len(order) == len(items) > 1:
                shapes = [getattr(item, "shape", None) for item in items.values()]
                if shapes == [each.shape for each in order]:
                    return dict(zip(items, order, strict=True))
        return {}

    def has_matrix_like(self, items: list[Any]) -> bool:
        """Returns whether all items have shapes of parameters, and one has several dimensions."""
        are_alike = all(isinstance(t, torch.Tensor) and t.shape in self.by_shape for t in items)
        return are_alike and any(tensor.dim() > 1 for tensor in items)


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {}


def _last_part(name: Any) -> str:
    return str(name).rpartition(".")[2]


def _empty_spread(saved: torch.Tensor, parameter: Any, cut: bool) -> torch.Tensor:
    """Returns a tensor of the saved one's shape and dtype, on the ranks that share a parameter."""
    mesh = parameter.device_mesh
    shape = list(saved.shape)
    if cut:
        rows = shards.own_rows(len(saved), mesh)
        shape[0] = rows.stop - rows.start
    part = torch.empty(shape, dtype=saved.dtype, device=parameter.device)
    return shards.spread(part, saved.shape, mesh, cut)
