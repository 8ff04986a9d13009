"""Reads a checkpoint on every rank, whether or not the nodes share a file system."""

import io
import pickle
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.runs.checkpoints import fingerprint
from trainer_app.runs.folder import check_version
from trainer_app.training.checkpoint import load_guard
from trainer_app.training.checkpoint.mapped import MappedFile, can_be_mapped
from trainer_app.training.checkpoint.sharded.read import read_folder
from trainer_app.training.checkpoint.state import KEY

_CHUNK_BYTES = 4 * 2**20
_A_FOLDER = "folder"


def read_checkpoint(
    path: str, trust: bool, group: Group, for_training: bool, mapped: MappedFile | None = None
) -> dict[str, Any]:
    """Returns a Lightning checkpoint. Only with `trust` may it hold Python objects."""
    checkpoint = read_file(path, "the checkpoint", trust, group, mapped)
    needed = ["state_dict", "pytorch-lightning_version"]
    fix = "Give a Lightning checkpoint."
    if for_training:
        fix = "Start from its weights with init_from."
        if "live" not in checkpoint.get(KEY, {}):  # which holds whatever a hook has taken out
            needed += ["optimizer_states", "global_step"]
    for key in needed:
        if key not in checkpoint:
            raise Refused(f"ckpt_path={path} has no {key}.\n{fix}")
    load_guard.remove(checkpoint)
    return checkpoint


def read_file(
    path: str, what: str, trust: bool, group: Group, mapped: MappedFile | None = None
) -> dict[str, Any]:
    """Returns a checkpoint or a state dict. Messages call the file `what`.

    With `mapped`, the tensors are views of the file wherever it can be mapped. Those of a
    sharded checkpoint, which is a folder, are `StoredTensor`s unless they are small.
    """
    identities = group.all_gather(_identity(Path(path)))
    if identities[0] == _A_FOLDER:
        return _read_sharded(path, what, trust, group)
    with _rank_0s_file(Path(path), identities, group) as file:
        try:
            if path.lower().endswith(".safetensors"):
                return _load_safetensors(file)
            if mapped and isinstance(file, Path) and can_be_mapped(file):
                content = mapped.load(file, weights_only=not trust)
            else:
                content = torch.load(file, map_location="cpu", weights_only=not trust)
        except Exception as error:
            raise _unreadable(f"{what} {path}", error) from None

    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if not isinstance(content, dict):
        raise Refused(
            f"{what} {path} holds a {type(content).__name__}.\nGive a checkpoint or a state dict."
        )
    if KEY in content:
        check_version(content[KEY].get("format_version"), path)
    return content


def _identity(path: Path) -> Any:
    """Returns what the ranks compare in order to tell whether they see the same file."""
    if path.is_dir():
        return _A_FOLDER
    if path.is_file():
        return fingerprint(path), path.stat().st_size
    return None


def _read_sharded(path: str, what: str, trust: bool, group: Group) -> dict[str, Any]:
    try:
        return read_folder(Path(path), trust, group, what)
    except (pickle.UnpicklingError, ImportError, AttributeError) as error:  # of its objects
        raise _unreadable(f"{what} {path}", error) from None


def _load_safetensors(file: Path | io.BytesIO) -> dict[str, Any]:
    if isinstance(file, io.BytesIO):
        return safetensors.torch.load(file.getvalue())
    return safetensors.torch.load_file(file)


def _unreadable(name: str, error: Exception) -> Refused:
    why = str(error).strip().partition("\n")[0][:200]
    if isinstance(error, pickle.UnpicklingError):
        python_object = re.search(r"GLOBAL (\S+)", str(error))
        if python_object:
            return Refused(
                f"{name} holds a Python object ({python_object[1]}), and loading it can run code.\n"
                "If you trust the file, add trust_checkpoint=true."
            )
        why = "not a torch file"
    return Refused(f"{name} is damaged or not a checkpoint ({why}).\nGive another file.")


@contextmanager
def _rank_0s_file(path: Path, identities: list[Any], group: Group) -> Iterator[Path | io.BytesIO]:
    """Gives the path if this rank has the same file as rank 0, and else a copy of rank 0's.

    The copy is a temporary file, which can be mapped. Where there is no room, it is in memory.
    """
    identity = identities[group.rank]
    if all(other == identities[0] for other in identities):
        yield path
    elif group.rank == 0:
        with open(path, "rb") as file:
            while group.broadcast(file.read(_CHUNK_BYTES)):
                pass
        yield path
    elif identity == identities[0]:
        for _ in _received_chunks(group):
            pass
        yield path
    elif _has_temporary_room(identities):
        with tempfile.NamedTemporaryFile(prefix="checkpoint-") as copy:
            copy.writelines(_received_chunks(group))
            copy.flush()
            yield Path(copy.name)
    else:
        received = io.BytesIO()
        received.writelines(_received_chunks(group))
        received.seek(0)
        yield received


def _received_chunks(group: Group) -> Iterator[bytes]:
    while chunk := group.broadcast(b""):
        yield chunk


def _has_temporary_room(identities: list[Any]) -> bool:
    """Returns whether there is room even if all ranks that lack the file share this disk."""
    if identities[0] is None:
        return False
    _, size = identities[0]
    copies = sum(identity != identities[0] for identity in identities)
    return bool(shutil.disk_usage(tempfile.gettempdir()).free > 2 * copies * size)
