"""The objects that were given to `trainer_app.run`, as a rank finds them.

The config names each by the `_target_` `find`, so the rest of the package builds them as it
builds any other. Saved configs hold that target, so it must keep its name. A rank in the
caller's process gets the very objects, and a spawned one reads copies from a temporary folder.
"""

import os
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer_app.errors import Refused

TARGET = "trainer_app.given.find"
FOLDER_VARIABLE = "TRAINER_APP_GIVEN"
OBJECTS_FILE = "objects.pt"
WEIGHTS_FILE = "weights.pt"


@dataclass
class Given:
    """What a rank needs from the caller."""

    objects: dict[str, Any]  # by their keys in the config
    named: list[Any] = field(default_factory=list)  # what the config names in `__main__`
    default_dtype: Any = None
    layer_names: set[str] = field(default_factory=set)  # of the caller's model
    is_only_rank: bool = False  # of its caller, as under torchrun


_current: Given | None = None
_folder: Path | None = None  # set in a spawned rank


@contextmanager
def offered(objects: dict[str, Any]) -> Iterator[None]:
    """Lets a rank in this process find the objects."""
    global _current
    _current = Given(objects)
    try:
        yield
    finally:
        _current = None


def receive() -> None:
    """Reads the caller's objects, in a rank that `trainer_app.run` has spawned."""
    global _current, _folder
    if _current is not None or FOLDER_VARIABLE not in os.environ:
        return
    import torch

    _folder = Path(os.environ.pop(FOLDER_VARIABLE))
    # The file is mapped, so that the ranks share the pages of a data set's tensors.
    _current = torch.load(_folder / OBJECTS_FILE, "cpu", weights_only=False, mmap=True)
    torch.set_default_dtype(_current.default_dtype)


def find(key: str, **description: Any) -> Any:
    """Returns the object for a key of the config. The description only serves to compare runs."""
    if _current is not None and key in _current.objects:
        return _current.objects[key]
    argument = key.partition(".")[0]
    raise Refused(
        f"this run's {key} is a {description.get('class')} that was given to trainer_app.run, "
        f"so its config cannot build it.\nGive it again: trainer_app.run(..., {argument}=...)."
    )


def is_named_in(node: Any) -> bool:
    """Returns whether a config, or a node of one, stands for any given object."""
    if not isinstance(node, dict):
        return False
    return node.get("_target_") == TARGET or any(map(is_named_in, node.values()))


def is_left_out(node: dict[str, Any]) -> bool:
    """Returns whether a node stands for an object that was not given this time, and warns if so."""
    if node["_target_"] != TARGET or (_current and node["key"] in _current.objects):
        return False
    warnings.warn(f"the run was trained with a given {node['class']}, now left out.", stacklevel=1)
    return True


def hand_back(local_rank: int) -> None:
    """Writes the trained weights where the caller reads them, if this rank is the one to.

    Every rank calls it, since each may have a shard of them.
    """
    if _folder is None or _current is None or "model" not in _current.objects:
        return
    import torch

    model = _current.objects["model"]
    is_writer = local_rank == 0 or _current.is_only_rank
    _gather_shards(model, keep=is_writer)
    if not is_writer:
        return
    new_layers = {}  # which a hook such as `setup` has built, and the caller's model lacks
    for name, layer in model.named_modules():
        if name not in _current.layer_names and name.rpartition(".")[0] in _current.layer_names:
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                new_layers[name] = pickle.dumps(layer.cpu())
    partial = _folder / f"{os.getpid()}.partial"  # each rehearsed node writes the same weights
    torch.save((model.state_dict(), new_layers), partial)
    partial.replace(_folder / WEIGHTS_FILE)


def _gather_shards(model: Any, keep: bool) -> None:
    """Gathers the sharded weights one by one. With `keep`, each takes its shard's place."""
    import torch
    from torch.distributed.tensor import DTensor

    places: dict[Any, list[tuple[Any, str]]] = {}  # A tied weight has several.
    for layer in model.modules():
        parameters = layer.named_parameters(recurse=False, remove_duplicate=False)
        for name, tensor in [*parameters, *layer.named_buffers(recurse=False)]:
            if isinstance(tensor, DTensor):
                places.setdefault(tensor, []).append((layer, name))
    for shard, its_places in places.items():
        whole = shard.detach().to(shard.device_mesh.device_type).full_tensor()
        if not keep:
            continue
        whole = whole.to("cpu", copy=True)
        if isinstance(shard, torch.nn.Parameter):
            whole = torch.nn.Parameter(whole, shard.requires_grad)
        for layer, name in its_places:
            setattr(layer, name, whole)
