"""Runs forward and backward passes of a model whose parameters are sharded."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from trainer_app.compat import fsdp as compat
from trainer_app.compat.patching import replaced
from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.training.parallel.fsdp import draws, reductions, rows, scratch, units
from trainer_app.training.parallel.fsdp.access import Access, run_in_unit, watch_calls
from trainer_app.training.parallel.fsdp.exchange import Exchange
from trainer_app.training.parallel.fsdp.gradients import Gradients
from trainer_app.training.parallel.fsdp.lending import Lender
from trainer_app.training.parallel.fsdp.places import places_by_id
from trainer_app.training.parallel.fsdp.plan import ShardingPlan
from trainer_app.training.parallel.fsdp.unit import Unit
from trainer_app.training.parallel.fsdp.units import ROOT
from trainer_app.training.parallel.fsdp.whole_values import WholeValues

T = TypeVar("T")


class ShardedModel:
    """Puts the model under FSDP2, until `remove`. `copies` are sharded copies of it."""

    def __init__(
        self,
        model: nn.Module,
        copies: list[nn.Module],
        plan: ShardingPlan,
        mesh: DeviceMesh,
        group: Group,
    ) -> None:
        self.parameters: dict[str, Any] = dict(model.named_parameters())
        self._model = model
        self.gradients = Gradients(self.parameters, group)
        self.exchange = Exchange(group, mesh.get_group(), self.gradients.keep)
        self._lender = Lender(self.exchange, self.gradients)
        self._undo = ExitStack()

        places = places_by_id(model)
        owners = units.owners(model, plan.unit_paths)
        members: dict[str, dict[str, Any]] = {path: {} for path in [ROOT, *plan.unit_paths]}
        for name, parameter in self.parameters.items():
            if shards.is_cut(parameter):
                members[owners[name]][name] = parameter
        self.units = {
            path: Unit(cut, places, plan.gathered_dtypes.get(path), self.exchange, self.gradients)
            for path, cut in members.items()
            if cut or path == ROOT
        }
        replicated = [each for each in self.parameters.values() if not shards.is_cut(each)]
        self.access = Access(list(self.units.values()), replicated, places, self._lender)

        self._apply_fsdp(model, mesh)
        self._allow_lending(model, copies)
        self._mend_dtensors()
        if not group.device.is_accelerator:
            scratch.hand_back_whole_weights(self.parameters.values())
        self._undo.enter_context(group.serving(self.exchange.settle))

    def _apply_fsdp(self, model: nn.Module, mesh: DeviceMesh) -> None:
        inner = {path: unit for path, unit in self.units.items() if path != ROOT}
        for path, unit in inner.items():
            unit.apply_fsdp(mesh)
            run_in_unit(model.get_submodule(path), unit, self.access, self._undo)
        root = self.units[ROOT]
        root.apply_fsdp(mesh, list(inner.values()))
        # FSDP2 takes the first unit that runs for the root. And it makes the gathered parameters
        # at their first use, which must not be in some hook's inference mode.
        self.exchange.is_alone = True
        with torch.no_grad():
            for unit in root, *inner.values():
                unit.holder(lambda: None)
                unit.release()
        self.exchange.is_alone = False

    def _allow_lending(self, model: nn.Module, copies: list[nn.Module]) -> None:
        for unit in self.units.values():
            for index, name in enumerate(unit.names):
                self._lender.add(name, self.parameters[name], unit, index)
        for name, parameter in self.parameters.items():
            if not shards.is_cut(parameter):
                self._lender.add(name, parameter)
        for each in model, *copies:
            watch_calls(each, self.access, self._undo)
        for each in copies:
            for module in each.modules():
                self._lender.derived.add_parameters(module, list(compat.own_parameters(module)))

    def _mend_dtensors(self) -> None:
        """Patches what the user's hooks do with DTensors, and torch gets wrong without an error."""
        whole = WholeValues(self._lender, self.exchange)
        self._undo.enter_context(compat.data_assignable(self._lender.shard_to_assign))
        self._undo.enter_context(compat.numbers_taken_from(whole.of))
        self._undo.enter_context(compat.pickled_as(whole.to_pickle))
        self._undo.enter_context(compat.grad_norm_on_shards())
        self._undo.enter_context(compat.operators_run_by(draws.draw, draws.OPERATORS))
        reduce = partial(reductions.reduce, self.exchange.meet)
        self._undo.enter_context(compat.operators_run_by(reduce, reductions.OPERATORS))
        on_whole = partial(reductions.on_whole, whole.of)
        self._undo.enter_context(compat.operators_run_by(on_whole, reductions.LOSSES))
        rows.patch_methods(whole.of, self._undo)

    def settle_before(self, owner: object, name: str) -> None:
        """Has that method, which runs torch's collectives, first wait for all ranks."""
        method = getattr(owner, name)

        def settle_and_call(*args: Any, **kwargs: Any) -> Any:
            self.exchange.settle()
            return method(*args, **kwargs)

        self._undo.enter_context(replaced(owner, name, settle_and_call))

    def remove(self) -> None:
        """Takes FSDP2 and our hooks away. The parameters stay sharded."""
        self.access.release_units()
        self._undo.close()

    def forward(self, function: Callable[[], T]) -> T:
        """Runs a function that calls the model, with the root gathered throughout."""
        self._begin_forward()
        with self.access.opened(shows_replicas=True):
            output: T = self.units[ROOT].call(function, (), {})
        return output

    def manual_step(self, function: Callable[[], T]) -> T:
        """Runs a function that also calls `backward` and updates weights.

        The root's parameters are gathered on demand, so that it finds their `.grad` in the module.
        """
        self._begin_forward()
        with self.access.opened(shows_replicas=False), self._interrupted_by_updates():
            output = function()
        self.access.release_units()
        return output

    @contextmanager
    def _interrupted_by_updates(self) -> Iterator[None]:
        """Gives shards also to an optimizer whose `step` is not called through Lightning."""
        updates: list[ExitStack] = []

        def before(optimizer: Optimizer, *_: Any) -> None:
            updates.append(stack.enter_context(ExitStack()))
            tensors = [each for group in optimizer.param_groups for each in group["params"]]
            if any(map(shards.is_spread, tensors)):
                updates[-1].enter_context(self.between_forward_passes())

        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(before))
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: updates.pop().close()))
            yield

    def _begin_forward(self) -> None:
        self.access.release_units()
        for unit in self.units.values():
            unit.begin_forward()

    def backward(self, run_backward: Callable[[], None], shows_replicas: bool) -> None:
        """Runs a backward pass, and adds the mean over the ranks that share shards to `.grad`."""
        for unit in self.units.values():
            unit.begin_backward()
        with self.access.opened(shows_replicas):  # Activation checkpointing calls modules again.
            run_backward()
        self.finish_gradients()

    def finish_gradients(self) -> bool:
        """Waits for all ranks' backward passes, and completes `.grad`. Returns whether any ran."""
        for unit in self.units.values():
            unit.reduce_leftovers()
        self.access.release_units()
        self.exchange.settle()
        return self.gradients.finish(self._lender.replicas.take_gradients(), self.exchange.is_alone)

    @contextmanager
    def between_forward_passes(self) -> Iterator[None]:
        """Interrupts a manual step, for its backward pass or its update."""
        with self.access.closed():
            yield
        if self.access.is_open:
            self._begin_forward()

    def find_derived_tensors(self) -> None:
        """Looks for what hooks have made of the shards. Every rank calls it at the same point."""
        self._lender.derived.find_attributes(self._model)

    def forget_gradients(self) -> None:
        """Drops what a hook's or an evaluation's own backward pass has left half done."""
        self.gradients.forget()
        self._lender.replicas.take_gradients()
