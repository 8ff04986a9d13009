"""One unit under FSDP2.

`fully_shard` is not applied to the user's module, whose class and hooks it would change, and which
could then not be copied. It is applied to a holder that has the same parameters. The module's
`forward` runs inside the holder's, and the gathered weights are shown in the module meanwhile.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import shard_of
from trainer_app.compat.torch import copy_all
from trainer_app.distributed import shards
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.parallel.fsdp import inputs, outputs, scratch
from trainer_app.training.parallel.fsdp.bundle import Bundle
from trainer_app.training.parallel.fsdp.exchange import Exchange
from trainer_app.training.parallel.fsdp.gradients import Gradients
from trainer_app.training.parallel.fsdp.holder import Collective, Holder
from trainer_app.training.parallel.fsdp.places import Place, show
from trainer_app.training.parallel.fsdp.stand_ins import keep_freezing, stand_in_for


class Unit:
    """Sharded parameters that are gathered together. The root may have none."""

    def __init__(
        self,
        parameters: Mapping[str, DTensor],
        places: Mapping[int, list[Place]],
        gathered_dtype: torch.dtype | None,
        exchange: Exchange,
        gradients: Gradients,
    ) -> None:
        self.names = list(parameters)
        self.parameters = list(parameters.values())
        self.holder: Any = Holder()
        self.is_gathered = False
        self.in_backward = False
        self.checksums: dict[str, int] | None = None  # if a dict, a forward pass fills it
        self._places = [places[id(parameter)] for parameter in self.parameters]
        self._own_parts = [shards.own_part(parameter) for parameter in self.parameters]
        self._gathered_dtype = gathered_dtype
        self._device_type = next((each.device.type for each in self.parameters), "cpu")
        self._exchange = exchange
        self._gradients = gradients
        self._access_is_open = False
        self._calls_under_way = 0
        self.is_root = False
        self._gathered: dict[int, torch.Tensor] = {}  # FSDP2 makes each once, and refills it
        self._memory: dict[int, torch.Tensor] = {}  # what it refills
        self._with_gradient: set[int] = set()
        self._addresses: list[int] = []
        if self.parameters:
            self._bundle = Bundle(self.parameters, gathered_dtype)
            self._number = exchange.add(lambda: self._bundle)

    @property
    def gathered_bytes(self) -> int:
        """The size of the whole weights, each padded to a multiple of the ranks in its rows."""
        return self._bundle.nbytes if self.parameters else 0

    def apply_fsdp(self, mesh: Any, inner: Sequence["Unit"] | None = None) -> None:
        """Hands the parameters to FSDP2. The root comes last, and gets the `inner` units."""
        self.is_root = inner is not None
        holder = self.holder
        holder.inner = nn.ModuleList([unit.holder for unit in inner or []])
        for index, parameter in enumerate(self.parameters):
            empty = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            setattr(holder, str(index), nn.Parameter(empty, parameter.requires_grad))
        policy = fsdp.MixedPrecisionPolicy()
        if self._gathered_dtype:
            policy = fsdp.MixedPrecisionPolicy(
                self._gathered_dtype, self._bundle.dtype, cast_forward_inputs=False
            )
        fsdp.fully_shard(
            holder, mesh=mesh, mp_policy=policy, reshard_after_forward=not self.is_root
        )
        if not self.parameters:
            return
        for index, parameter in enumerate(self.parameters):
            setattr(holder, str(index), parameter)
        if not self.is_root:
            blocks = self._exchange.scratch
            blocks.block_bytes = max(blocks.block_bytes, self._bundle.nbytes)
        holder.on_swap = self._on_swap
        holder.set_custom_all_gather(Collective(self._gather, self._exchange.scratch.empty))
        holder.set_custom_reduce_scatter(Collective(self._reduce, self._empty_for_reduce))
        holder.set_gradient_divide_factor(1)  # since the exchange takes the mean
        holder.set_force_sum_reduction_for_comms(True)
        self.follow_moved_shards()

    # Running

    @torch.compiler.disable(recursive=False)
    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs the function with the weights gathered."""
        if self._gathered_dtype and not torch.is_autocast_enabled(self._device_type):
            return function(*args, **kwargs)  # It needs them unrounded, and gets them on demand.
        self._begin_call()
        try:
            tensors = inputs.needing_gradients((args, kwargs))
            return self.holder(partial(self._run, function, (args, kwargs), tensors), *tensors)
        finally:
            self._end_call()

    @torch.compiler.disable
    def _begin_call(self) -> None:
        self._calls_under_way += 1
        if not self.is_gathered:
            self.follow_moved_shards()  # A step may have set `.data`, as for a teacher's average.
            self._make_room()
        if self.is_gathered and not self.in_backward:
            self._stay_gathered()  # A graph of gradients, from autograd.grad, holds the weights.
            self._show()

    @torch.compiler.disable
    def _end_call(self) -> None:
        self._calls_under_way -= 1
        if self.is_gathered and not self.in_backward:
            self._show()

    @torch.compiler.disable(recursive=False)
    def _run(self, function: Any, arguments: Any, tensors: Any, *hooked: torch.Tensor) -> Any:
        args, kwargs = inputs.exchanged(arguments, tensors, hooked)
        output = function(*args, **kwargs)
        inputs.exchanged((args, kwargs), hooked, tensors)
        return self._after_forward(output)

    @torch.compiler.disable
    def _after_forward(self, output: Any) -> Any:
        if not self.in_backward:
            self._keep_changes()
        if self.is_root or not torch.is_grad_enabled():
            return output
        if outputs.may_hide_tensors(output):  # FSDP2 would not learn that it is to gather again.
            self._stay_gathered()
        return outputs.through_last_node(output, before_backward=self._make_room)

    def _stay_gathered(self) -> None:
        self.holder.set_reshard_after_forward(False, recurse=False)

    def begin_forward(self) -> None:
        """Has the weights stay after a backward pass inside the forward pass, as of a penalty."""
        self.holder.set_reshard_after_backward(False, recurse=False)

    def begin_backward(self) -> None:
        """Has the weights go after their backward pass, unless they have stayed so far."""
        self.holder.set_reshard_after_backward(not self.is_gathered, recurse=False)
        self.in_backward = True

    def release(self) -> None:
        """Frees the gathered weights, when no pass is left that needs them."""
        self.in_backward = False
        self.holder.set_reshard_after_backward(True, recurse=False)
        if self.is_gathered:
            self.holder.set_reshard_after_forward(not self.is_root, recurse=False)
            self.holder.reshard()

    # The gathered weights

    def set_access(self, is_open: bool) -> None:
        """Says whether the user's code may see whole weights."""
        self._access_is_open = is_open
        if self.is_gathered:
            self._show()

    def _show(self) -> None:
        for index, parameter in enumerate(self.parameters):
            show(self._places[index], self._gathered[index] if self._is_running() else parameter)

    def _is_running(self) -> bool:
        """Otherwise the module has its shards, where `zero_grad` finds the gradients."""
        return self._access_is_open and (self._calls_under_way > 0 or self.in_backward)

    def gathered(self, index: int) -> torch.Tensor:
        """Returns one of the whole parameters. The unit must be gathered."""
        return self._gathered[index]

    def _on_swap(self, index: int, tensor: torch.Tensor) -> None:
        self.is_gathered = tensor is not self.parameters[index]
        if self._is_running() or not self.is_gathered:
            show(self._places[index], tensor)
        if not self.is_gathered:
            return
        if index not in self._gathered:
            self._gathered[index] = tensor
            self._memory[index] = tensor.data
            stand_in_for(self.parameters[index], tensor, partial(self._on_gradient, index))

    @torch.no_grad()
    def _keep_changes(self) -> None:
        """Copies the weights back into the shards, since `forward` may have masked or clamped them.

        Such code often goes through `.data`, so that nothing shows whether it has run.
        """
        if not self.is_gathered:
            return
        for index, memory in self._memory.items():
            weight = self._gathered[index]
            keep_freezing(self.parameters[index], weight)
            if weight.data_ptr() != memory.data_ptr():  # by `weight.data = ...`
                weight.data = memory.copy_(weight)
            if self.checksums is not None and self.names[index] not in self.checksums:
                self.checksums[self.names[index]] = checksum(memory.clone())  # it pins its memory

        own_shards = [shard_of(parameter).data for parameter in self.parameters]
        parts = [self._memory[index][part] for index, part in enumerate(self._own_parts)]
        if not self._gathered_dtype:
            copy_all(own_shards, parts)
            return
        for shard, part in zip(own_shards, parts, strict=True):
            torch.where(shard.to(part.dtype) == part, shard, part, out=shard)

    def follow_moved_shards(self) -> None:
        """Has FSDP2 look at the parameters again, if `.data = ...` has given one other memory."""
        if self._addresses != [shard_of(parameter).data_ptr() for parameter in self.parameters]:
            self.holder.load_state_dict({}, strict=False)
            self._addresses = [shard_of(parameter).data_ptr() for parameter in self.parameters]

    # The collectives

    def _gather(self, rows: torch.Tensor, own_row: torch.Tensor) -> None:
        self._exchange.gather(self._number, rows, own_row, self.in_backward)

    def _make_room(self) -> None:
        """Runs only where FSDP2 is sure to fill the weights next, which a prefetch is not.

        Code that uses a freed weight must get an error, and not whatever is in that memory.
        """
        if self._device_type == "cpu" and not self.is_gathered:
            for index, memory in self._memory.items():
                size = self._bundle.ranks * self._bundle.widths[index] * memory.element_size()
                scratch.make_room(memory, size)

    def _empty_for_reduce(self, size: int, dtype: torch.dtype, device: torch.device) -> Any:
        if size <= sum(self._bundle.widths):  # the result, which lives on as the gradients
            return torch.empty(size, dtype=dtype, device=device)
        return self._exchange.scratch.empty(size, dtype, device)

    def _on_gradient(self, index: int, weight: torch.Tensor) -> None:
        if weight.grad is not None:
            self._with_gradient.add(index)
            self._gradients.note_use(self.parameters[index])

    def _reduce(self, own_row: torch.Tensor, rows: torch.Tensor) -> None:
        """FSDP2 has put into `rows` only the parameters for which this rank has a gradient."""
        indices = sorted(self._with_gradient)
        self._with_gradient.clear()
        if len(indices) == len(self.parameters):
            self._exchange.reduce_all(self._number, own_row, rows)
            return
        widths = [self._bundle.widths[index] for index in indices]
        columns = rows.view(self._bundle.ranks, -1).split(widths, dim=1)
        means = self._exchange.reduce_some(self._number, dict(zip(indices, columns, strict=True)))
        torch.cat([means[index] for index in indices], out=own_row)

    def reduce_leftovers(self) -> None:
        """Reduces the gradients that came after FSDP2 had finished with the unit."""
        if not self._with_gradient:
            return
        with self._exchange.apart_from_streams():
            columns = {}
            for index in self._with_gradient:
                weight = self._gathered[index]
                assert weight.grad is not None
                columns[index] = self._bundle.columns_of(index, weight.grad)
                weight.grad = None
            self._with_gradient.clear()
            for index, mean in self._exchange.reduce_some(self._number, columns).items():
                self._gradients.keep(self._bundle, index, mean)
