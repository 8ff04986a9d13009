"""Keeps each rank's share of a sum over shards, such as `total += weight.grad.square().sum()`.

Such a DTensor is added up only when it is read. A checkpoint holds its total, which any layout can
use. But adding to the total rounds otherwise than adding to the shares, so it holds those too.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial

from trainer_app.distributed import shards
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.live.attributes import Entries

Summands = dict[str, dict[int, dict[str, Any]]]
"""By an attribute's path, and then by the tensor's number among those in its value."""


def save(entries: Entries) -> Summands:
    """Returns this rank's shares of the sums in the entries."""
    summands: Summands = {}
    for path, entry in entries.items():
        for number, tensor in enumerate(snapshot.tensors(entry.get("value"))):
            if shards.is_spread(tensor) and type(placement := tensor.placements[0]) is Partial:
                summands.setdefault(path, {})[number] = {
                    "share": shards.local(tensor).to("cpu", copy=True),
                    "reduction": placement.reduce_op,
                    "shards": tensor.device_mesh.size(),
                }
    return summands


def load(entries: Entries, summands: Summands) -> Entries:
    """Returns the entries with the shares in the place of the totals, if the shards are as many."""
    loaded = dict(entries)
    for path in summands.keys() & entries.keys():
        totals = snapshot.tensors(entries[path]["value"])
        sums = {id(totals[n]): _sum_of(saved, totals[n]) for n, saved in summands[path].items()}
        loaded[path] = _with_replaced(entries[path], sums)
    return loaded


def _with_replaced(entry: dict[str, Any], by_id: dict[int, torch.Tensor]) -> dict[str, Any]:
    return dict(snapshot.map_tensors(entry, lambda tensor: by_id.get(id(tensor), tensor)))


def _sum_of(saved: dict[str, Any], total: torch.Tensor) -> torch.Tensor:
    if not shards.is_spread(total) or total.device_mesh.size() != saved["shards"]:
        return total
    placements = [Partial(saved["reduction"])]
    return DTensor.from_local(saved["share"].clone(), total.device_mesh, placements)
