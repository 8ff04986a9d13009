"""Reads a sharded checkpoint: its tree at once, and its large tensors when they are needed."""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch

from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.runs import manifest
from trainer_app.runs.folder import check_version
from trainer_app.runs.manifest import Damaged, Manifest, OpenFile
from trainer_app.training.checkpoint.sharded import objects, shared_folder
from trainer_app.training.checkpoint.sharded.decode import Decoder, torch_constant
from trainer_app.training.checkpoint.sharded.shard_file import ShardFile, read_bytes
from trainer_app.training.checkpoint.sharded.stored_tensor import Source, StoredTensor

_SMALL = 16 * 2**10  # bytes; an ordinary tensor below this is read at once


def read_folder(
    path: Path, trust: bool, group: Group | None = None, what: str = "the checkpoint"
) -> dict[str, Any]:
    """Returns the checkpoint, or refuses a damaged one. Messages call it `what`.

    With a group, all its ranks call this, and each verifies the checksums of its share of the
    files. Without `trust`, it raises UnpicklingError for Python objects that can run code.
    """
    try:
        if group is None:
            files = _open_alone(path)
        else:
            files = _open_together(path, what, group)
    except Damaged as damage:
        raise Refused(f"{what} {path} is damaged ({damage}).\nGive another checkpoint.") from None
    return _decode(files, trust)


def _open_alone(path: Path) -> dict[str, OpenFile]:
    content, files = manifest.open_files(path)
    check_version(content.format_version, path)
    if damage := _first_damage(list(files.values())):
        raise Damaged(damage)
    return files


def _open_together(path: Path, what: str, group: Group) -> dict[str, OpenFile]:
    """Returns the files once every rank has the same ones open.

    At first they may not: NFS shows a node an old state for a while, or a job has just saved.
    """
    began = time.monotonic()
    is_silent = group.rank == 0
    while True:
        content, files = _try_to_open(path)
        of_rank_0, waited = group.broadcast((content, time.monotonic() - began))
        if isinstance(of_rank_0, str):
            raise Damaged(of_rank_0)
        hosts = shared_folder.hosts_where(content != of_rank_0, group)
        if not hosts:
            break
        if waited > shared_folder.PATIENCE:
            raise Refused(
                "sharded checkpoints need a folder that all nodes share, "
                f"but {hosts} cannot see {what} {path} as node 0 does.\n"
                "Put it on a shared file system, or make one file of it with command=export."
            )
        if is_silent and waited > shared_folder.NOTICE_AFTER:
            is_silent = False
            print(shared_folder.notice(hosts, path, shared_folder.PATIENCE), file=sys.stderr)
        time.sleep(shared_folder.PAUSE)
        shared_folder.refresh(path)

    check_version(of_rank_0.format_version, path)
    own_share = list(files.values())[group.rank :: group.world_size]
    for damage in group.all_gather(_first_damage(own_share)):
        if damage:
            raise Damaged(damage)
    return files


def _try_to_open(path: Path) -> tuple[Manifest | str, dict[str, OpenFile]]:
    """Returns the manifest and the files, or else the damage and no files."""
    try:
        return manifest.open_files(path)
    except Damaged as damage:
        return str(damage), {}


def _first_damage(files: list[OpenFile]) -> str | None:
    return next(filter(None, map(OpenFile.damage, files)), None)


def _content(file: OpenFile) -> bytes:
    return bytes(read_bytes(file, file.record.size))


def _decode(files: dict[str, OpenFile], trust: bool) -> dict[str, Any]:
    content = json.loads(_content(files[manifest.TREE]))
    decoder = Decoder(_tensors(content["tensors"], files))
    if manifest.OBJECTS in files:
        nodes = content["tensors_of_objects"]
        pickled = _content(files[manifest.OBJECTS])
        decoder.objects = objects.load(pickled, trust, lambda n: decoder.in_memory(nodes[n]))
    checkpoint: dict[str, Any] = decoder.decode(content["checkpoint"])
    return checkpoint


def _tensors(table: dict[str, Any], files: dict[str, OpenFile]) -> dict[str, torch.Tensor]:
    most_ranks = max((entry["ranks"] for entry in table.values()), default=0)
    roles = map(manifest.shard_role, range(most_ranks))
    # Only the last ranks can lack a file: those that had no rows of any tensor.
    shard_files = [ShardFile(files[role]) for role in roles if role in files]

    tensors: dict[str, torch.Tensor] = {}
    for name, entry in table.items():
        shape = entry["shape"]
        source = Source(name, shard_files, entry["ranks"], entry["spread"], entry.get("stride"))
        tensor = StoredTensor(shape, torch_constant(entry["dtype"]), source)
        tensors[name] = tensor
        if not tensor.was_spread and math.prod(shape) * tensor.element_size() < _SMALL:
            tensors[name] = tensor.read()
    return tensors
