"""Has a hook's writes to some rows of a sharded tensor arrive, as in `weight.grad[:10] = 0`.

For an index across the shards, torch gathers a copy. What is written to that is lost without an
error. So those methods are replaced by ones that copy this rank's rows back.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import has_torch_function

from trainer_app.compat.fsdp import shard_of, subclasses_ignored
from trainer_app.compat.patching import replaced
from trainer_app.compat.torch import edit_count
from trainer_app.distributed import shards
from trainer_app.training.parallel.fsdp.tensor_trees import map_tensors, tensors_in

_VIEWS = ("__getitem__", "narrow", "select", "chunk", "split", "unbind", "diagonal")
_RESHAPES = ("view", "reshape", "flatten", "ravel")
_WRITES = ("__setitem__", "fill_diagonal_", "index_fill_")

Gather = Callable[[DTensor], torch.Tensor]


@dataclass
class _Source:
    """A sharded tensor, and the whole copy of it that views were taken from."""

    sharded: DTensor
    whole: torch.Tensor

    def wrap(self, part: torch.Tensor) -> torch.Tensor:
        """Returns a result of the whole copy as a DTensor."""
        return self.follow(shards.spread(part, part.shape, self.sharded.device_mesh, cut=False))

    def follow(self, tensor: torch.Tensor) -> torch.Tensor:
        """Has writes to the tensor reach the shard, if it is a view of the whole copy."""
        if type(tensor) is DTensor and _address(shard_of(tensor)) == _address(self.whole):
            tensor.__class__ = _View
            vars(tensor)["source"] = self
        return tensor

    def write_back(self, view: torch.Tensor) -> None:
        """Copies only the elements of that view, since the shard's others may be newer."""
        is_in_view = torch.zeros_like(self.whole, dtype=torch.bool)
        offset = view.storage_offset() - self.whole.storage_offset()
        is_in_view.as_strided(view.shape, view.stride(), offset).fill_(True)
        own = shards.own_part(self.sharded)
        shard = shard_of(self.sharded).detach()
        torch.where(is_in_view[own], self.whole[own], shard, out=shard)


class _View(DTensor):
    __slots__ = ()
    source: _Source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with subclasses_ignored():
            views = [each for each in tensors_in([args, kwargs]) if isinstance(each, _View)]
            edits = [edit_count(view) for view in views]
            result = func(*args, **kwargs or {})
            for view, edits_before in zip(views, edits, strict=True):
                if edit_count(view) != edits_before:
                    view.source.write_back(shard_of(view))
                map_tensors(result, view.source.follow)
            return result


def patch_methods(gather: Gather, undo: ExitStack) -> None:
    """Replaces DTensor's methods. `gather` returns the whole of a sharded tensor."""
    for name in _VIEWS:
        undo.enter_context(replaced(DTensor, name, _view_method(name, gather)))
    for name in _RESHAPES:
        undo.enter_context(replaced(DTensor, name, _reshape_method(name, gather)))
    for name in _WRITES:
        undo.enter_context(replaced(DTensor, name, _write_method(name, gather)))
    undo.enter_context(replaced(DTensor, "copy_", _copy))


def _view_method(name: str, gather: Gather) -> Callable[..., Any]:
    torchs_method = getattr(DTensor, name)

    def method(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_shard(self) or (name == "__getitem__" and _keeps_all_rows(*args)):
            return torchs_method(self, *args, **kwargs)
        with torch.inference_mode(False):  # in which a tensor does not count its edits
            source = _Source(self, gather(self))
            args, kwargs = _ordinary([args, kwargs], gather)
            return map_tensors(torchs_method(source.whole, *args, **kwargs), source.wrap)

    return method


def _reshape_method(name: str, gather: Gather) -> Callable[..., Any]:
    """Torch cannot merge the rows with another dimension unless all shards have equally many."""
    torchs_method = getattr(DTensor, name)
    on_whole = _view_method(name, gather)

    def method(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        if _is_shard(self) and len(self) % self.device_mesh.size():
            template = torch.empty(self.shape, dtype=self.dtype, device="meta")
            result = torchs_method(template, *args, **kwargs)
            if result.shape[:1] != self.shape[:1]:
                return on_whole(self, *args, **kwargs)
        return torchs_method(self, *args, **kwargs)

    return method


def _write_method(name: str, gather: Gather) -> Callable[..., Any]:
    torchs_method = getattr(DTensor, name)

    def method(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_shard(self):
            return torchs_method(self, *args, **kwargs)
        whole = shards.with_zeros_elsewhere(self)
        args, kwargs = _ordinary([args, kwargs], gather)
        torchs_method(whole, *args, **kwargs)
        shard_of(self).detach().copy_(whole[shards.own_part(self)])
        return self

    return method


def _copy(self: DTensor, other: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Also takes an ordinary tensor, so that `load_state_dict` does."""
    is_ours = type(self) in (DTensor, _View) and shards.is_cut_or_replicated(self)
    is_ordinary = type(other) in (torch.Tensor, torch.nn.Parameter)
    if is_ours and is_ordinary and not has_torch_function([other]):  # A resume has its own way.
        part = other.detach().expand(self.shape)[shards.own_part(self)]
        other = shards.spread_like(self, part)
    return torch.Tensor.copy_(self, other, *args, **kwargs)


def _is_shard(tensor: DTensor) -> bool:
    """A parameter in a pass has another class, and is lent."""
    return type(tensor) is DTensor and shards.is_cut(tensor)


def _keeps_all_rows(index: Any) -> bool:
    """Returns whether torch gives a true view of the shard for it, as for `weight[:, 0]`."""
    items = index if isinstance(index, tuple) else (index,)
    if not all(item is None or isinstance(item, int | slice) for item in items):
        return False
    return next((item for item in items if item is not None), slice(None)) == slice(None)


def _ordinary(arguments: Any, gather: Gather) -> Any:
    return map_tensors(arguments, lambda each: gather(each) if shards.is_spread(each) else each)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
