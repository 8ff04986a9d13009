"""Completes the gradients that FSDP2 leaves after a backward pass.

FSDP2 puts into `.grad` the shards of the parameters that this rank has used. Those that only other
ranks have used arrive through `keep`, and the replicated ones are all-reduced here. A parameter
that no rank has used keeps the gradient None, so that the optimizer skips it as on one device.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import shard_of
from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.training.parallel.fsdp import collectives
from trainer_app.training.parallel.fsdp.bundle import Bundle


class Gradients:
    """Collects during a backward pass, and writes to `.grad` in `finish`."""

    def __init__(self, parameters: Mapping[str, DTensor], group: Group) -> None:
        self._parameters = parameters
        self._group = group
        self._used: set[int] = set()  # the ids of parameters for which this rank had a gradient
        self._kept: dict[int, torch.Tensor] = {}
        self._last_used: list[DTensor] = []  # what this rank's last finished pass has reached

    @contextmanager
    def reporting_uses(self, report: Callable[[DTensor], None]) -> Iterator[None]:
        """Reports, after a backward pass, each parameter that it has reached on this rank."""
        yield
        for parameter in self._last_used:
            report(parameter)

    def note_use(self, parameter: DTensor) -> None:
        """Notes that this rank's backward pass has reached the parameter."""
        self._used.add(id(parameter))

    def keep(self, bundle: Bundle, index: int, padded_shard: torch.Tensor) -> None:
        """Takes this rank's part of the mean gradient for one of the bundle's parameters."""
        parameter = bundle.parameters[index]
        if not parameter.requires_grad:
            return
        mean = without_padding(parameter, padded_shard)
        if id(parameter) in self._kept:
            self._kept[id(parameter)] += mean
        else:
            self._kept[id(parameter)] = mean.clone()  # which lets go of the rest of the row

    def forget(self) -> None:
        """Drops what a backward pass outside the step has left."""
        self._used.clear()
        self._kept.clear()

    @torch.no_grad()
    def finish(self, of_replicated: Mapping[int, torch.Tensor], is_alone: bool) -> bool:
        """Adds the pass's gradients to `.grad`, and returns whether any rank had one.

        `of_replicated` has this rank's for the replicated parameters, by their ids.
        """
        parameters = list(self._parameters.values())
        flags = [id(each) in self._used or id(each) in of_replicated for each in parameters]
        self._last_used = list(compress(parameters, flags))
        if not is_alone:
            flags = self._group.any_each(flags)
        used = list(compress(parameters, flags))

        replicated = [parameter for parameter in used if not shards.is_cut(parameter)]
        for parameter in replicated:
            own = of_replicated.get(id(parameter))
            self._kept[id(parameter)] = (
                torch.zeros_like(shard_of(parameter)) if own is None else own
            )
        if not is_alone:
            assert dist.group.WORLD is not None
            collectives.average([self._kept[id(each)] for each in replicated], dist.group.WORLD)

        self._refuse_whole_gradients()
        for parameter in used:
            mean = self._kept.get(id(parameter))
            if mean is not None:
                add_to_gradient(parameter, mean)
        self.forget()
        return bool(used)

    @torch.no_grad()
    def average_copies(self, copies: dist.ProcessGroup) -> None:
        """Averages the gradients over the ranks that hold the same shards on other nodes."""
        cut = [parameter for parameter in self._parameters.values() if shards.is_cut(parameter)]
        collectives.average([shard_of(each.grad) for each in cut if each.grad is not None], copies)

    def own_shards(self) -> list[torch.Tensor]:
        """Returns this rank's part of every gradient."""
        gradients = [parameter.grad for parameter in self._parameters.values()]
        return [shard_of(gradient) for gradient in gradients if gradient is not None]

    def _refuse_whole_gradients(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter.grad is not None and not shards.is_spread(parameter.grad):
                raise Failed(
                    f"{name} got its gradient from a custom autograd Function outside its unit, "
                    "which the ranks cannot average.\nGive the Function a view of the weight, "
                    "such as weight[:], or name a module around it in trainer.shard_units."
                )


def without_padding(parameter: DTensor, padded_shard: torch.Tensor) -> torch.Tensor:
    """Returns a flat result of a reduce-scatter in the shape of the parameter's shard."""
    shape = shard_of(parameter).shape
    return padded_shard[: shape.numel()].view(shape)


def add_to_gradient(parameter: DTensor, part: torch.Tensor) -> None:
    """Adds to this rank's part of the parameter's `.grad`."""
    if parameter.grad is None:
        parameter.grad = shards.spread_like(parameter, part)
    else:
        shard_of(parameter.grad).add_(part)
