"""Decides when the user's code sees whole weights: in the passes, and in any call of a module.

At all other times, as in hooks and in the optimizer, the parameters are their shards.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import own_parameters
from trainer_app.training.parallel.fsdp.lending import Lender
from trainer_app.training.parallel.fsdp.places import Place, show
from trainer_app.training.parallel.fsdp.unit import Unit


class Access:
    """While it is open, each parameter is gathered, or is gathered as soon as it is used."""

    def __init__(
        self,
        units: Sequence[Unit],
        replicated: Sequence[DTensor],
        places: Mapping[int, list[Place]],
        lender: Lender,
    ) -> None:
        self.lender = lender
        self.is_open = False
        self._units = units
        self._replicated = replicated
        self._places = places
        self._shows_replicas = False
        self._calls_under_way = 0  # of modules, outside a pass

    @contextmanager
    def opened(self, shows_replicas: bool) -> Iterator[None]:
        """Opens it for a block. Replicas that are not shown are lent, and keep their `.grad`."""
        if self.is_open:
            yield
            return
        self._open(shows_replicas)
        try:
            yield
        finally:
            self._close()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """Closes it for a block, such as an update in the middle of a manual step."""
        if not self.is_open:
            yield
            return
        self._close()
        try:
            yield
        finally:
            self._open(self._shows_replicas)

    def release_units(self) -> None:
        """Frees all gathered weights. They would be stale once a shard changes."""
        for unit in self._units:
            unit.release()

    def enter_module(self) -> None:
        """Opens it when a hook calls a module, as one does to log a sample."""
        if not self.is_open:
            self._open(shows_replicas=False)
            self._calls_under_way = 1
        elif self._calls_under_way:
            self._calls_under_way += 1

    def leave_module(self) -> None:
        """Closes it when that call returns."""
        if self._calls_under_way:
            self._calls_under_way -= 1
            if not self._calls_under_way:
                self._close()

    def _open(self, shows_replicas: bool) -> None:
        self.is_open = True
        self._shows_replicas = shows_replicas
        for unit in self._units:
            unit.follow_moved_shards()
            unit.set_access(True)
        if shows_replicas:
            for parameter in self._replicated:
                show(self._places[id(parameter)], self.lender.replicas.of(parameter))
        self.lender.open()

    def _close(self) -> None:
        self.lender.close()
        for unit in self._units:
            unit.set_access(False)
        if self._shows_replicas:
            for parameter in self._replicated:
                self.lender.replicas.keep_changes(parameter)
                show(self._places[id(parameter)], parameter)
        self.is_open = False


class _Addition:
    """Something that sharding puts into the user's modules."""


def is_addition(value: Any) -> bool:
    """Returns whether an attribute or a hook of a module is ours, and not the user's."""
    return isinstance(value, _Addition)


def watch_calls(model: nn.Module, access: Access, undo: ExitStack) -> None:
    """Hooks each module that has parameters in it. Copies of the model inherit the hooks."""
    for module in model.modules():
        if next(module.parameters(), None) is not None:
            before = _BeforeCall(access, id(module), list(own_parameters(module)))
            undo.enter_context(module.register_forward_pre_hook(before, prepend=True))
            undo.enter_context(module.register_forward_hook(_AfterCall(access), always_call=True))


def run_in_unit(module: nn.Module, unit: Unit, access: Access, undo: ExitStack) -> None:
    """Has the module's `forward` run inside the unit."""
    attributes = vars(module)
    if "forward" in attributes:
        undo.callback(attributes.__setitem__, "forward", attributes["forward"])
    else:
        undo.callback(attributes.pop, "forward", None)
    attributes["forward"] = _UnitForward(module.forward, unit, access)


class _BeforeCall(_Addition):
    def __init__(self, access: Access, module_id: int, names: list[str]) -> None:
        self._access = access
        self._module_id = module_id
        self._names = names  # of the module's own parameters

    def __call__(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._access.enter_module()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_BeforeCall":
        """Runs as the module is copied. A copy that is made in a pass is whole, and not sharded."""
        copied_module = memo.get(self._module_id)
        if copied_module is None:
            return self
        if not self._access.is_open:
            self._access.lender.derived.add_parameters(copied_module, self._names)
        return _BeforeCall(self._access, id(copied_module), self._names)

    def __reduce__(self) -> Any:
        return functools.partial, (_no_hook,)


class _AfterCall(_Addition):
    def __init__(self, access: Access) -> None:
        self._access = access

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._access.leave_module()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_AfterCall":
        return self

    def __reduce__(self) -> Any:
        return functools.partial, (_no_hook,)


def _no_hook(*args: Any) -> None:
    """Stands for one of our hooks in a pickled module."""


class _UnitForward(_Addition):
    def __init__(self, forward: Callable[..., Any], unit: Unit, access: Access) -> None:
        self.__wrapped__ = forward  # where `inspect.signature` looks
        self.__name__ = "forward"
        self._unit = unit
        self._access = access

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._begin()
        try:
            return self._unit.call(self.__wrapped__, args, kwargs)
        finally:
            self._end()

    @torch.compiler.disable
    def _begin(self) -> None:
        self._access.enter_module()
        self._access.lender.keep_changes()

    @torch.compiler.disable
    def _end(self) -> None:
        self._access.leave_module()

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """Gives a copy of the module its own `forward`. Its parameters are gathered on demand."""
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__,)
