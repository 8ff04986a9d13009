"""The private parts of torch and of Lightning that sharding needs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from pytorch_lightning.utilities import grads
from torch import nn
from torch.distributed.tensor import DTensor

from trainer_app.compat.patching import replaced

_TO_NUMBERS = (
    *("item", "tolist", "numpy", "__array__"),
    *("__bool__", "__int__", "__index__", "__float__", "__complex__"),
)


def shard_of(tensor: Any) -> torch.Tensor:
    """Returns a DTensor's part on this rank, far faster than `to_local` does."""
    shard: torch.Tensor = tensor._local_tensor
    return shard


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Returns the dict in which the module keeps its own parameters."""
    return module._parameters


def is_view(tensor: torch.Tensor) -> bool:
    """Returns whether autograd knows the tensor as a view of another."""
    return tensor._is_view()


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """Returns the functions that were given to the tensor's `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def share_gradient_hooks(tensor: torch.Tensor, successor: torch.Tensor) -> None:
    """Gives those to another tensor, so that their handles still remove them."""
    if tensor._backward_hooks:
        successor._backward_hooks = tensor._backward_hooks


def has_post_accumulate_hooks(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor has a hook from `register_post_accumulate_grad_hook`."""
    return bool(tensor._post_accumulate_grad_hooks)


def subclasses_ignored() -> AbstractContextManager[Any]:
    """Returns a context in which no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def data_assignable(
    shard_to_assign: Callable[[DTensor, torch.Tensor], torch.Tensor],
) -> AbstractContextManager[None]:
    """Makes `dtensor.data = value` take effect. Torch accepts it, and goes on with the old values.

    `shard_to_assign(dtensor, value)` returns what this rank's part is to be.
    """

    def assign(self: DTensor, value: torch.Tensor) -> None:
        self._local_tensor = shard_to_assign(self, value)

    torchs_property: Any = torch.Tensor.data
    return replaced(DTensor, "data", property(torchs_property.__get__, assign))


def pickled_as(ordinary: Callable[[DTensor], torch.Tensor]) -> AbstractContextManager[None]:
    """Has `torch.save` write that tensor for a DTensor, and not just this rank's part of it."""

    def reduce(self: DTensor, protocol: Any) -> Any:
        return ordinary(self).__reduce_ex__(protocol)

    return replaced(DTensor, "__reduce_ex__", reduce)


@contextmanager
def numbers_taken_from(ordinary: Callable[[DTensor], torch.Tensor]) -> Iterator[None]:
    """Has `item`, `float()` and their like read that tensor, and not just this rank's part."""

    def on_ordinary(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(ordinary(self), name)(*args, **kwargs)

    def formatted(self: DTensor, how: str) -> str:
        return format(ordinary(self), how) if how or self.dim() == 0 else repr(self)

    with ExitStack() as patches:
        patches.enter_context(replaced(DTensor, "__format__", formatted))
        for name in _TO_NUMBERS:
            patches.enter_context(replaced(DTensor, name, on_ordinary(name)))
        yield


def attributes_kept_in_conversions() -> AbstractContextManager[None]:
    """Has `module.to()` leave a DTensor its attributes, such as a mark for no weight decay.

    Torch swaps such a parameter with a new one, and swaps their attributes too. The shard also
    stays contiguous, whatever `memory_format` says, since FSDP2 takes no other.
    """
    torchs_swap = torch.utils.swap_tensors

    def swap(tensor: torch.Tensor, other: torch.Tensor) -> None:
        if not isinstance(tensor, DTensor) or not isinstance(other, DTensor):
            torchs_swap(tensor, other)
            return
        if not other.is_contiguous():
            other = other.detach().contiguous().requires_grad_(other.requires_grad)
        torchs_swap(tensor, other)
        tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__

    return replaced(torch.utils, "swap_tensors", swap)


@contextmanager
def operators_run_by(run: Callable[..., Any], names: Iterable[str]) -> Iterator[None]:
    """Has `run(operator, args, kwargs)` take DTensor's place for torch's operators of those names.

    That leaves out their forms with an `out` argument.
    """
    packets = [getattr(torch.ops.aten, name) for name in names]
    operators = [
        getattr(each, form) for each in packets for form in each.overloads() if "out" not in form
    ]
    handlers = DTensor._op_dispatcher._custom_op_handlers
    before = dict(handlers)
    handlers.update(dict.fromkeys(operators, run))
    try:
        yield
    finally:
        handlers.clear()
        handlers.update(before)


def run_by_dtensor(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs one of those operators as DTensor would have."""
    handlers = DTensor._op_dispatcher._custom_op_handlers
    ours = handlers.pop(operator)
    try:
        return operator(*args, **kwargs)
    finally:
        handlers[operator] = ours


def never_traced(cls: type) -> None:
    """Has `torch.compile` end its graph at a tensor of that class."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(cls)


def grad_norm_on_shards() -> AbstractContextManager[None]:
    """Mends Lightning's `grad_norm`, which gives `torch.tensor` a list of DTensors."""

    def tensor(norms: list[torch.Tensor]) -> torch.Tensor:
        return torch.tensor([norm.item() for norm in norms])

    return replaced(grads, "torch", SimpleNamespace(tensor=tensor))
