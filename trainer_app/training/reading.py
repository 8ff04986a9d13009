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

OURS = "trainer_app"  # the checkpoint's key for our additions
_PIECE = 2**28


def _reach(path: Path, group: Group) -> Path | io.BytesIO:
    """Rank 0's file: by its path where this rank has the same one, else sent over."""
    marks = group.all_gather((fingerprint(path), path.stat().st_size) if path.is_file() else None)
    if all(mark == marks[0] for mark in marks):
        return path
    buffer = io.BytesIO()
    with open(path, "rb") if group.rank == 0 else buffer as file:
        while piece := group.broadcast(file.read(_PIECE) if group.rank == 0 else b""):
            if marks[group.rank] != marks[0]:
                buffer.write(piece)
        return path if marks[group.rank] == marks[0] else io.BytesIO(buffer.getvalue())


def read(path: str, key: str, trust: bool, group: Group) -> dict[str, Any]:
    file = _reach(Path(path), group)
    try:
        if path.lower().endswith(".safetensors"):
            return (
                safetensors.torch.load(file.getvalue())
                if isinstance(file, io.BytesIO)
                else safetensors.torch.load_file(file)
            )
        content = torch.load(file, map_location="cpu", weights_only=not trust)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (
            found := re.search(r"GLOBAL (\S+)", str(error))
        ):
            raise Refused(
                f"{key} {path} holds a Python object ({found[1]}), and loading it can run code.\n"
                "If you trust the file, add trust_checkpoint=true."
            ) from None
        why = (
            str(error).strip().partition("\n")[0][:200]
            if not isinstance(error, pickle.UnpicklingError)
            else "not a torch file"
        )
        raise Refused(
            f"{key} {path} is damaged or not a checkpoint ({why}).\nGive another file."
        ) from None
    content = content.state_dict() if isinstance(content, torch.nn.Module) else content
    if not isinstance(content, dict):
        raise Refused(
            f"{key} {path} holds a {type(content).__name__}.\nGive a checkpoint or a state dict."
        )
    if OURS in content:
        check_version(content[OURS].get("format_version"), path)
    return content


def read_lightning(path: str, trust: bool, group: Group, training: bool) -> dict[str, Any]:
    checkpoint = read(path, "the checkpoint", trust, group)
    needed = ["state_dict", "pytorch-lightning_version"]
    if training and "live" not in checkpoint.get(
        OURS, {}
    ):  # which holds whatever a hook has taken out
        needed += ["optimizer_states", "global_step"]
    if lacking := [key for key in needed if key not in checkpoint]:
        fix = (
            "Start from its weights with init_from." if training else "Give a Lightning checkpoint."
        )
        raise Refused(f"ckpt_path={path} has no {lacking[0]}.\n{fix}")
    return checkpoint
