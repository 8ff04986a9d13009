"""Gathers a sharded parameter on demand, when code uses it outside its unit's `forward`.

A penalty over `self.parameters()` does that, and so does a call of one layer of a block. While the
model runs, each sharded parameter has the class `_OnDemand`, which hands torch's functions the
whole tensor in its place. What they write into that is copied back to the shard.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import is_view, never_traced, shard_of, subclasses_ignored
from trainer_app.compat.torch import edit_count
from trainer_app.distributed import shards
from trainer_app.errors import Failed
from trainer_app.training.parallel.fsdp.bundle import Bundle
from trainer_app.training.parallel.fsdp.derived import DerivedTensors
from trainer_app.training.parallel.fsdp.exchange import Exchange
from trainer_app.training.parallel.fsdp.gradients import (
    Gradients,
    add_to_gradient,
    without_padding,
)
from trainer_app.training.parallel.fsdp.replicas import Replicas
from trainer_app.training.parallel.fsdp.stand_ins import stand_in_for
from trainer_app.training.parallel.fsdp.tensor_trees import map_tensors, tensors_in
from trainer_app.training.parallel.fsdp.unit import Unit

_PROPERTIES_WITH_VALUES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
_METHODS_WITHOUT_VALUES = frozenset(
    {"__delete__", "__len__", "__repr__", "size", "dim", "ndimension"}
    | {"numel", "nelement", "stride", "element_size", "is_floating_point", "is_complex"}
    | {"is_contiguous", "get_device", "data_ptr", "register_hook", "is_inference"}
)


@dataclass(frozen=True)
class _Known:
    """A tensor that can be lent."""

    number: int  # in the exchange
    name: str | None = None  # None for a derived tensor, which gets no gradient
    unit: Unit | None = None  # None also for a replicated parameter
    index: int = 0  # in the unit

    @property
    def in_root(self) -> bool:
        return self.unit is not None and self.unit.is_root


@dataclass
class _Loan:
    """A whole tensor that stands for a parameter."""

    parameter: DTensor
    whole: torch.Tensor
    edits: int  # that the shard has had too


class _OnDemand(DTensor):
    __slots__ = ()
    lender: ClassVar["Lender"]

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with subclasses_ignored():
            return cls.lender.run(func, args, kwargs or {})


class Lender:
    """Lends parameters between `open` and `close`."""

    def __init__(self, exchange: Exchange, gradients: Gradients) -> None:
        self._exchange = exchange
        self._gradients = gradients
        never_traced(_OnDemand)
        self.derived = DerivedTensors(exchange)
        self.replicas = Replicas(self._on_replicas_gradient)
        self._parameters: list[DTensor] = []
        self._lendable: list[DTensor] = []  # those and the derived tensors, while it is open
        self._known: dict[int, _Known] = {}
        self._loans: dict[int, _Loan] = {}

    def add(self, name: str, parameter: DTensor, unit: Unit | None = None, index: int = 0) -> None:
        """Makes one of the model's parameters known."""
        number = self._exchange.add(lambda: Bundle([parameter], None))
        self._known[id(parameter)] = _Known(number, name, unit, index)
        self._parameters.append(parameter)

    def open(self) -> None:
        """Has the parameters, and what was derived from them, act as whole tensors."""
        _OnDemand.lender = self
        self._lendable = list(self._parameters)
        for number, tensor in self.derived.current():
            if id(tensor) not in self._known:
                self._known[id(tensor)] = _Known(number)
                self._lendable.append(tensor)
        for tensor in self._lendable:
            tensor.__class__ = _OnDemand

    def close(self) -> None:
        """Has them be plain DTensors again."""
        for parameter in self._lendable:
            parameter.__class__ = DTensor
        self.keep_changes()
        self._loans.clear()
        for parameter in self._lendable[len(self._parameters) :]:
            del self._known[id(parameter)]
        self._lendable = []

    def keep_changes(self) -> None:
        """Copies into the shards what was written to the lent tensors."""
        for loan in self._loans.values():
            if edit_count(loan.whole) != loan.edits:
                loan.edits = edit_count(loan.whole)
                with subclasses_ignored():
                    own_part = loan.whole.detach()[shards.own_part(loan.parameter)]
                shard_of(loan.parameter).detach().copy_(own_part)

    def shard_to_assign(self, tensor: DTensor, value: torch.Tensor) -> torch.Tensor:
        """Returns this rank's part of the value in `tensor.data = value`."""
        self._loans.pop(id(tensor), None)
        with subclasses_ignored():
            if value.shape != tensor.shape or value.dtype != tensor.dtype:
                raise Failed(
                    "the .data of a sharded tensor was set to one of another shape or dtype.\n"
                    "Make such changes in the module's __init__ or setup(), before it is sharded."
                )
            if (stand_in := self._lasting_stand_in(tensor)) is not None:
                whole = value.full_tensor() if type(value) is DTensor else self._whole(value)
                stand_in.data = whole.detach().to(stand_in.dtype)
            if shards.is_spread(value):
                return shards.local(value.redistribute(placements=tensor.placements)).contiguous()
            part = value.detach()[shards.own_part(tensor)]
            return part.clone(memory_format=torch.contiguous_format)

    def numbered(self) -> Iterator[tuple[int, DTensor]]:
        """Yields each tensor that one rank can gather by itself, with its number."""
        for parameter in self._parameters:
            yield self._known[id(parameter)].number, parameter
        yield from self.derived.current()

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a function of torch, of which some argument is a parameter on demand."""
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
            if name not in _PROPERTIES_WITH_VALUES:
                return function(*args, **kwargs)
        if name in _METHODS_WITHOUT_VALUES:
            return function(*args, **kwargs)
        if name in ("__set__", "requires_grad_"):
            result = function(*args, **kwargs)
            if (stand_in := self._lasting_stand_in(args[0])) is not None:
                stand_in.requires_grad = args[0].requires_grad
            return result
        if name == "__deepcopy__":
            return nn.Parameter(self._whole(args[0]).detach().clone(), args[0].requires_grad)

        tensors = tensors_in([args, kwargs])
        parameters = [each for each in tensors if isinstance(each, _OnDemand)]
        self._refuse_what_would_be_wrong(function, parameters, tensors)
        if any(type(each) is DTensor for each in tensors):  # such as a gradient, or an average
            self.keep_changes()
            for parameter in parameters:
                self._loans.pop(id(parameter), None)
            return function(*args, **kwargs)

        if name == "data":
            function = torch.Tensor.detach  # which, unlike `.data`, counts the edits
        lent_before = set(self._loans)
        args, kwargs = map_tensors([args, kwargs], self._whole)
        result = function(*args, **kwargs)
        self.keep_changes()
        if name not in ("data", "detach"):
            self._end_loans_that_are_done(self._loans.keys() - lent_before, result)
        return result

    def _refuse_what_would_be_wrong(
        self, function: Any, parameters: list[_OnDemand], tensors: list[torch.Tensor]
    ) -> None:
        trained = [self._known[id(each)] for each in parameters if each.requires_grad]
        trained = [known for known in trained if known.name]
        in_units = [known.name for known in trained if known.unit and not known.in_root]
        if function is torch.autograd.grad and in_units:
            raise Failed(
                f"torch.autograd.grad asks for the gradient of {in_units[0]}, which is sharded.\n"
                "Leave its module out of trainer.shard_units, so that it stays gathered for the "
                "whole step, or use trainer.strategy=ddp."
            )
        if trained and torch.is_grad_enabled() and any(type(each) is DTensor for each in tensors):
            raise Failed(
                f"the loss combines {trained[0].name} with a sharded tensor that is neither a "
                "parameter, nor an attribute of the module.\n"
                "Have a hook keep that tensor in an attribute, or in a list or dict that is one."
            )

    def _lasting_stand_in(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Returns the parameter's replica or its gathered weight, which are copied back to it."""
        if not isinstance(tensor, _OnDemand):
            return None
        known = self._known[id(tensor)]
        if known.unit:
            return known.unit.gathered(known.index) if known.unit.is_gathered else None
        return self.replicas.of(tensor) if known.name else None

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, _OnDemand):
            return tensor
        known = self._known[id(tensor)]
        if (stand_in := self._lasting_stand_in(tensor)) is not None:
            return stand_in
        if not shards.is_cut(tensor):
            return shard_of(tensor).detach()
        is_trained = tensor.requires_grad and known.name is not None
        loan = self._loans.get(id(tensor))
        if loan is None or loan.whole.requires_grad != is_trained:
            whole = self.gather(tensor, known.number).requires_grad_(is_trained)
            if is_trained:
                stand_in_for(tensor, whole, partial(self._reduce, tensor))
            loan = self._loans[id(tensor)] = _Loan(tensor, whole, edit_count(whole))
        return loan.whole

    def _end_loans_that_are_done(self, keys: set[int], result: Any) -> None:
        """Lets go of the whole tensors, unless the result may lead back to them."""
        results = tensors_in(result)
        for key in keys:
            whole = self._loans[key].whole
            leads_back = any(x is whole or x.requires_grad or is_view(x) for x in results)
            if not leads_back and not self._known[key].in_root:
                del self._loans[key]

    def gather(self, parameter: DTensor, number: int) -> torch.Tensor:
        """Returns a whole copy of the tensor that has that number."""
        with torch.inference_mode(False), self._exchange.apart_from_streams():
            bundle = Bundle([parameter], None)
            own_row = bundle.own_row()
            rows = own_row.new_empty(bundle.ranks * len(own_row))
            self._exchange.gather(number, rows, own_row, in_backward=False)
            return rows[: parameter.numel()].view(parameter.shape).detach()

    def _reduce(self, parameter: DTensor, whole: torch.Tensor) -> None:
        if whole.grad is None:
            return
        with subclasses_ignored(), self._exchange.apart_from_streams():
            bundle = Bundle([parameter], None)
            columns = {0: bundle.columns_of(0, whole.grad)}
            whole.grad = None
            means = self._exchange.reduce_some(self._known[id(parameter)].number, columns)
            if self._is_open:
                self._gradients.keep(bundle, 0, means[0])
                self._gradients.note_use(parameter)
            else:  # A hook has called `backward`, and nothing will complete its gradients.
                add_to_gradient(parameter, without_padding(parameter, means[0]))

    def _on_replicas_gradient(self, parameter: DTensor, replica: torch.Tensor) -> None:
        if not self._is_open and replica.grad is not None:
            add_to_gradient(parameter, replica.grad.detach())
            replica.grad = None

    @property
    def _is_open(self) -> bool:
        return bool(self._lendable)
