"""Reads a checkpoint on every rank, whether or not the nodes share a file system."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.runs.checkpoints import fingerprint
from trainer_app.runs.folder import check_version
from trainer_app.training.checkpoint import load_guard
from trainer_app.training.checkpoint.state import KEY

_CHUNK_BYTES = 2**28


def read_checkpoint(path: str, trust: bool, group: Group, for_training: bool) -> dict[str, Any]:
    """Returns a Lightning checkpoint. Only with `trust` may it hold Python objects."""
    checkpoint = read_file(path, "the checkpoint", trust, group)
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


def read_file(path: str, what: str, trust: bool, group: Group) -> dict[str, Any]:
    """Returns a checkpoint or a state dict. Messages call the file `what`."""
    file = _rank_0s_file(Path(path), group)
    try:
        if path.lower().endswith(".safetensors"):
            return _load_safetensors(file)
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


def _rank_0s_file(path: Path, group: Group) -> Path | io.BytesIO:
    """Returns the path if this rank has the same file as rank 0, and else rank 0's content."""
    identity = None
    if path.is_file():
        identity = (fingerprint(path), path.stat().st_size)
    identities = group.all_gather(identity)
    if all(other == identities[0] for other in identities):
        return path

    if group.rank == 0:
        with open(path, "rb") as file:
            while group.broadcast(file.read(_CHUNK_BYTES)):
                pass
        return path
    has_same_file = identity == identities[0]
    received = io.BytesIO()
    while chunk := group.broadcast(b""):
        if not has_same_file:
            received.write(chunk)
    if has_same_file:
        return path
    received.seek(0)
    return received
