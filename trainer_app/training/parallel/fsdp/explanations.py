"""Explains torch's errors about sharded tensors, which name neither the cause nor the way out."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from trainer_app.errors import Failed

_BELOW_THE_USER = ("torch.", "contextlib", "copy", f"{__package__}.", "trainer_app.compat.fsdp")
_LIGHTNINGS_BACKWARD = "pytorch_lightning.core.module"

_EXPLANATIONS = {
    r"mixed torch\.Tensor and DTensor|found at least one DTensor|tensor subclasses": (
        "a sharded tensor met code that needs an ordinary one",
        "Gradients are DTensors, and so are weights outside a step or a call of a module. Get a "
        "whole one with .full_tensor() on every rank, or shard yours with "
        "distribute_tensor(), ",
    ),
    r"sharding strategy registered|Sharding propagation failed|unevenly sharded": (
        "torch cannot apply this operation to a sharded tensor",
        "Apply it to the tensor's .full_tensor() on every rank, ",
    ),
    r"invalid python storage": (
        "code that needs a tensor's memory, as safetensors does, got a sharded tensor",
        "Give it the tensors' .full_tensor(), taken on every rank, or write the weights with "
        "command=export, ",
    ),
    r"RegisterPostBackwardFunction\w* is a view": (
        "a unit changes its input in place, which FSDP2 does not allow",
        "Write x = x + y for x += y and set inplace=False, or name a module around this one in "
        "trainer.shard_units, ",
    ),
    r"resize storage that is not resizable": (
        "a gathered weight could not be freed, since NumPy shares its memory",
        "Write weight.detach().clone().numpy(), ",
    ),
    r"out of bounds for storage of size 0|data is not allocated yet": (
        "a unit's weights were needed after they had been freed",
        "That happens if the loss uses something from inside a unit, and not the unit's output. "
        "Leave that module out of trainer.shard_units, ",
    ),
}


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Turns such an error into a message that names the line which has caused it."""
    try:
        yield
    except (RuntimeError, TypeError, AssertionError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        callers = [each for each in frames if not _module(each[0]).startswith(_BELOW_THE_USER)]
        frame, line = callers[-1]
        is_our_fault = _module(frame).startswith("trainer_app.training.")
        for pattern, (cause, fix) in _EXPLANATIONS.items():
            if re.search(pattern, str(error)) and not is_our_fault:
                raise Failed(
                    f"with trainer.strategy=fsdp, {cause}{_where(frame, line)}\n"
                    f"{fix}or use trainer.strategy=ddp."
                ) from None
        raise


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _where(frame: FrameType, line: int) -> str:
    if _module(frame) == _LIGHTNINGS_BACKWARD:
        return ", in the backward pass."
    (place,) = traceback.StackSummary.extract([(frame, line)])
    return f", in {place.name} ({place.filename}, line {line}):\n    {place.line}"
