"""Loads a run's weights into the model that the caller has given."""

import copy
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trainer_app.api.result import Result
from trainer_app.errors import Failed, Refused
from trainer_app.runs import manifest
from trainer_app.training.checkpoint.sharded.read import read_folder
from trainer_app.training.checkpoint.state import KEY


def load_checkpoint(model: Any, result: Result, trust: bool) -> None:
    """Gives the model the weights of a run that had finished before this call."""
    if result.checkpoint is None:
        raise Refused(
            f"{result.run_dir} has already finished, and has no checkpoint to take weights from.\n"
            "Train again in a new run_dir."
        )
    try:
        checkpoint = _read(result.checkpoint, trust)
    except (pickle.UnpicklingError, RuntimeError, OSError) as error:
        fix = "Restore it, or train again in a new run_dir."
        if "GLOBAL" in str(error):
            fix = "It holds Python objects. If you trust the file, add trust_checkpoint=true."
        raise Refused(f"cannot read the weights in {result.checkpoint}.\n{fix}") from None

    # What a save hook has taken out of the state dict is kept in our own entry.
    overwritten = checkpoint.get(KEY, {}).get("live", {}).get("overwritten", {})
    if checkpoint["state_dict"].keys() - model.state_dict().keys():
        with suppress(Exception):  # the hooks may need a Trainer; `load` then names what is missing
            model.setup("fit")
            model.configure_model()
    model.on_load_checkpoint(checkpoint)
    state_dict = overwritten.get("weights", {}) | checkpoint["state_dict"]
    load(model, state_dict, str(result.checkpoint))


def _read(path: Path, trust: bool) -> Any:
    """Returns a checkpoint of either format, with ordinary tensors."""
    if not manifest.is_sharded(path):
        return torch.load(path, "cpu", weights_only=not trust)
    checkpoint = read_folder(path, trust)
    checkpoint.pop("optimizer_states", None)
    return copy.deepcopy(checkpoint)


def load(model: Any, state_dict: Mapping[str, Any], source: str) -> None:
    """Loads a state dict, and takes its dtypes, so that float64 weights are not rounded."""
    own = model.state_dict(keep_vars=True)
    for name in sorted(own.keys() | state_dict.keys()):
        if not _fits(name, own, state_dict):
            raise Failed(
                f"the given model and {source} differ in {name}, so the weights do not fit.\n"
                "Give the model that this run trains, with its layers built in __init__."
            )

    tensors = {name: value for name, value in state_dict.items() if torch.is_tensor(value)}
    changed = {value.dtype for name, value in tensors.items() if value.dtype != own[name].dtype}
    floats = {value.dtype for value in tensors.values() if value.is_floating_point()}
    if changed and len(floats) == 1:
        model.to(*floats)  # as trainer.precision does, also to what is not in the state dict
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in tensors and not is_lazy(tensor) and tensor.dtype != tensors[name].dtype:
            tensor.data = tensor.data.to(tensors[name].dtype)
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        raise Failed(f"the weights of {source} do not fit the given model:\n{error}") from None


def _fits(name: str, own: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    if name not in own or name not in other:
        return False
    is_sized = isinstance(own[name], torch.nn.Parameter) and not is_lazy(own[name])
    return not is_sized or own[name].shape == other[name].shape  # a buffer may resize on loading


@contextmanager
def preserved(model: Any) -> Iterator[None]:
    """Gives the model its weights back after the block, which may load a checkpoint's."""
    before = {
        name: value.to("cpu", copy=True)
        for name, value in model.state_dict(keep_vars=False).items()
        if torch.is_tensor(value) and not is_lazy(value)
    }
    try:
        yield
    finally:
        load(model, model.state_dict() | before, "its own weights")
