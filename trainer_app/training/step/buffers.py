"""Treats a module's buffers, such as BatchNorm's statistics, as DDP on K devices would.

There each microbatch has a device of its own. So each starts from the buffers that the step began
with, and only what microbatch 0 makes of them is kept.
"""

from collections.abc import Iterable

import torch
from torch.nn.parameter import is_lazy

from trainer_app.compat.torch import (
    copy_all,
    has_non_persistent_buffers,
    ignored_by_ddp,
    is_persistent,
    own_buffers,
)
from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.training.parallel.base import Parallelism

Slot = tuple[torch.nn.Module, str, torch.Tensor]  # a buffer's owner, its name and its tensor


class StepBuffers:
    """Call `begin_step`, then `begin_microbatch` for each, and then `end_step`.

    Without `is_fixed`, a rank's microbatches update the buffers one after another, as they do
    under Lightning. With `are_shared`, every rank has rank 0's buffers after each step.
    """

    def __init__(
        self, parallelism: Parallelism, group: Group, is_fixed: bool, are_shared: bool
    ) -> None:
        self._group = group
        self._parallelism = parallelism
        self._are_shared = are_shared
        self._at_start: BufferCopy | None = None
        self._to_keep: BufferCopy | None = None
        self.is_fixed = is_fixed
        if are_shared:
            parallelism.share_buffers_after_each_step()

    def begin_step(self, microbatch_count: int) -> None:
        """Copies the buffers, if a second microbatch will need them."""
        if self.is_fixed and microbatch_count > 1:
            self._at_start = BufferCopy(self._parallelism.module)

    def begin_microbatch(self, micro_index: int) -> None:
        """Puts back the buffers that the step began with."""
        if not self._at_start or micro_index == 0:
            return
        if micro_index == 1:
            self._to_keep = BufferCopy(self._parallelism.module)
        self._at_start.restore()

    def end_step(self) -> None:
        """Gives every rank the buffers as microbatch 0 left them, which is rank 0's first."""
        if self._to_keep:
            self._to_keep.restore()
        self._at_start = None
        self._to_keep = None
        if self._are_shared and self._group.world_size > 1:
            self._group.settle()
            self._parallelism.broadcast_buffers(self._buffers_to_share())

    def _buffers_to_share(self) -> list[torch.Tensor]:
        """Returns all buffers, but for the caches if those have grown differently on some rank."""
        module = self._parallelism.module
        slots = _buffer_slots(module)
        if not has_non_persistent_buffers(module):
            return [buffer for _, _, buffer in slots]
        shapes = [buffer.shape for _, _, buffer in slots]
        if self._group.all_equal(str(shapes), "the shapes of the buffers"):
            return [buffer for _, _, buffer in slots]
        return [buffer for owner, name, buffer in slots if is_persistent(owner, name)]


class BufferCopy:
    """A copy of a module's buffers. It also undoes an assignment of another tensor."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.slots = _buffer_slots(module)
        self.contents = [buffer.detach().clone() for _, _, buffer in self.slots]

    def __bool__(self) -> bool:
        return bool(self.slots)

    def restore(self) -> None:
        """Puts the buffers back as they were."""
        targets = []
        sources = []
        for (owner, name, buffer), content in zip(self.slots, self.contents, strict=True):
            if own_buffers(owner)[name] is not buffer or buffer.shape != content.shape:
                if _is_regrown_cache(owner, name, content):
                    continue
                setattr(owner, name, buffer)
                if buffer.shape != content.shape:  # as a quantization observer resizes its own
                    buffer.resize_(content.shape)
            targets.append(buffer)
            sources.append(content)
        copy_all(targets, sources)

    def apply_changes_since(self, earlier: "BufferCopy") -> None:
        """Writes the elements in which this copy differs from an earlier one into the buffers."""
        before = dict(zip(map(_slot_key, earlier.slots), earlier.contents, strict=True))
        for slot, content in zip(self.slots, self.contents, strict=True):
            owner, name, _ = slot
            old = before.get(_slot_key(slot))
            buffer = getattr(owner, name)
            if old is None or not old.shape == content.shape == buffer.shape:
                setattr(owner, name, content)
            else:
                buffer.detach().copy_(torch.where(content != old, content, buffer))


def _slot_key(slot: Slot) -> tuple[int, str]:
    owner, name, _ = slot
    return id(owner), name


def _is_regrown_cache(owner: torch.nn.Module, name: str, content: torch.Tensor) -> bool:
    """Returns whether a buffer is a table that was made anew in another size, as rotary ones are.

    The module keeps that size in an attribute, so the old table must not come back.
    """
    buffer = getattr(owner, name)
    return buffer is not None and buffer.shape != content.shape and not is_persistent(owner, name)


def writable(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors that can be overwritten. An expanded constant, for one, cannot."""
    return [tensor for tensor in tensors if _is_writable(tensor)]


def _is_writable(tensor: torch.Tensor) -> bool:
    if is_lazy(tensor) or shards.is_spread(tensor) or tensor.layout != torch.strided:
        return False
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return False
    return tensor.is_contiguous() or 0 not in tensor.stride()


def _buffer_slots(module: torch.nn.Module) -> list[Slot]:
    """Returns each buffer that DDP would keep alike."""
    ignored = ignored_by_ddp(module)
    slots = []
    for path, owner in module.named_modules():
        for name, buffer in own_buffers(owner).items():
            is_ignored = bool(ignored) and f"{path}.{name}".lstrip(".") in ignored
            if buffer is not None and not is_ignored and _is_writable(buffer):
                slots.append((owner, name, buffer))
    return slots
