"""The private parts of torch and Lightning through which the building of a model is watched."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from pytorch_lightning.trainer import call
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

from trainer_app.compat.patching import replaced

Storage = torch.UntypedStorage
MakeContext = Callable[[], AbstractContextManager[Any]]

CONVERT = torch.ops.aten._to_copy.default  # what `tensor.to` and `tensor.double` come down to
# Where `save_hyperparameters` keeps a deep copy of its arguments, which may be whole networks.
INITIAL_HYPERPARAMETERS = "_hparams_initial"


def unwatched() -> AbstractContextManager[Any]:
    """Returns a context in which no TorchDispatchMode sees the operations."""
    return _disable_current_modes()


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    written = []
    for number, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written.append(args[number] if number < len(args) else kwargs.get(argument.name))
    return written


def is_operator(function: Any) -> bool:
    """Returns whether a mode has got an ordinary operator, and not one such as `torch.cond`."""
    return isinstance(function, torch._ops.OpOverload)


def has_storage_to_itself(tensor: torch.Tensor) -> bool:
    """Returns whether no other tensor, such as a view, uses the tensor's memory."""
    return _users(tensor) == _users(torch.empty(1, device="cpu"))


def _users(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the tensor of which autograd takes this one for a view, if any."""
    return tensor._base


def loaded_storages_passed_to(function: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Has `torch.load` use `function(storage)` in place of each storage, as soon as it is read."""
    original = torch.serialization._get_restore_location

    def get_restore_location(map_location: Any) -> Callable[[Any, str], Any]:
        restore = original(map_location)
        return lambda storage, location: function(restore(storage, location))

    return replaced(torch.serialization, "_get_restore_location", get_restore_location)


def storages_cloned_by(
    function: Callable[[Storage], Storage | None],
) -> AbstractContextManager[None]:
    """Lets the function make the storage of a tensor's deepcopy. With None, torch makes it."""
    original = Storage.clone

    def clone(storage: Storage) -> Storage:
        copy = function(storage)
        if copy is None:
            return original(storage)
        return copy

    return replaced(Storage, "clone", clone)


@contextmanager
def around_setup_hooks(for_model: MakeContext, for_data: MakeContext) -> Iterator[None]:
    """Has Lightning call `setup` and `configure_model` inside `for_model()`.

    The data module's hooks are called inside `for_data()` too.
    """
    contexts = {
        "_call_setup_hook": for_model,
        "_call_configure_model": for_model,
        "_call_lightning_datamodule_hook": for_data,
    }
    with ExitStack() as stack:
        for name, context in contexts.items():
            stack.enter_context(replaced(call, name, _inside(context, getattr(call, name))))
        yield


def _inside(context: MakeContext, function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return wrapper
