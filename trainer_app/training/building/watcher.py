"""Sees each torch operation of the code that builds a model. It changes no result."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from trainer_app.compat import building as compat
from trainer_app.training.building.origins import Origins, Storage, is_plain
from trainer_app.training.building.pager import LEAST_BYTES, Pager, trim_heap
from trainer_app.training.building.working_set import WorkingSet, tensor_on
from trainer_app.training.checkpoint.pieces import is_of_a_file

aten = torch.ops.aten
_COPIES = (aten.clone.default, compat.CONVERT)
_LOOKALIKES = (*_COPIES, aten.zeros_like.default, aten.empty_like.default)


class Watcher(compat.TorchDispatchMode):
    """Tells the working set what is in use, and `origins` what is copied from what."""

    supports_higher_order_operators = True

    def __init__(self, pager: Pager, origins: Origins, working_set: WorkingSet) -> None:
        super().__init__()
        self._pager = pager
        self._origins = origins
        self._working_set = working_set

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not compat.is_operator(func):
            return func(*args, **kwargs)
        tensors = _plain_tensors([*args, *kwargs.values()])
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter):
                self._origins.note(tensor)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = _plain_tensors(compat.written_arguments(func, args, kwargs))
        if len(written) == 1 and self.is_blank(written[0]):
            return written[0]
        self._working_set.use(tensors, written)
        if func in _LOOKALIKES and self._is_weight(args[0]):
            result = self._lookalike(func, args[0], kwargs)
        else:
            result = func(*args, **kwargs)
        if func in _LOOKALIKES or func is aten.copy_.default or torch.Tag.pointwise in func.tags:
            self._note_copies(tensors, result)
        return result

    def on_parameter(self, parameter: torch.Tensor) -> None:
        """Takes note of a parameter that a module has got."""
        if is_plain(parameter):
            self._origins.note(parameter)
            self._working_set.use([parameter])

    def on_loaded(self, storage: Any) -> Any:
        """Returns what `torch.load` is to use for a storage that it has read."""
        if not isinstance(storage, Storage) or not self._is_worth_paging(storage):
            return storage
        if is_of_a_file(storage.data_ptr()):
            return storage
        trim_heap()  # of the storage before this one
        copy = self._pager.paged_copy(storage)
        if copy is None:
            return storage
        return copy

    def clone_storage(self, storage: Storage) -> Storage | None:
        """Returns the deepcopy of a weight's storage, or None if torch may as well make it."""
        if not self._origins.is_known(storage) or not self._is_worth_paging(storage):
            return None
        return self._pager.allocate(storage.nbytes()).copy_(storage)

    def is_blank(self, value: Any) -> bool:
        """Returns whether the value is a tensor that lacks its values, and is not written to."""
        return False

    def _is_weight(self, value: Any) -> bool:
        return is_plain(value) and self._origins.is_known(value.untyped_storage())

    def _is_worth_paging(self, storage: Storage) -> bool:
        is_large = storage.device.type == "cpu" and storage.nbytes() >= LEAST_BYTES
        return is_large and self._pager.has_room

    def _lookalike(self, func: Any, source: torch.Tensor, kwargs: dict[str, Any]) -> torch.Tensor:
        """Runs `clone` or its like on a weight, with the result in memory that can be paged."""
        device = torch.device(kwargs.get("device") or "cpu")
        moves_the_model = func is compat.CONVERT and not self._is_copy(source)
        if device.type not in ("cpu", "meta") and not moves_the_model:
            # As AveragedModel moves its copy. The device gets only this rank's part, later.
            kwargs = kwargs | {"device": source.device}
        elif device.type != "cpu":
            return func(source, **kwargs)
        is_usual = kwargs.get("layout") in (None, torch.strided) and not kwargs.get("pin_memory")
        if not is_usual or source.nbytes < LEAST_BYTES or not self._pager.has_room:
            return func(source, **kwargs)

        options = {key: kwargs[key] for key in ("dtype", "memory_format") if key in kwargs}
        layout = torch.empty_like(source, device="meta", **options)
        result = tensor_on(self._pager.allocate(layout.nbytes), layout)
        if func in _COPIES:
            self._fill(result, source)
        return result

    def _fill(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)
        self._working_set.note_written(target.untyped_storage())

    def _is_copy(self, tensor: torch.Tensor) -> bool:
        return any(each is not tensor for each in self._origins.originals_of(tensor))

    def _note_copies(self, sources: list[torch.Tensor], result: Any) -> None:
        if is_plain(result):
            for source in sources:
                if source.shape == result.shape:
                    self._origins.note_copy(source.untyped_storage(), result.untyped_storage())


def _plain_tensors(arguments: Iterable[Any]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    for argument in arguments:
        if isinstance(argument, list | tuple):
            tensors += filter(is_plain, argument)
        elif is_plain(argument):
            tensors.append(argument)
    return tensors
