"""Gathers what `encode_step` has returned for all microbatches of a step, on every rank."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainer_app.distributed.group import Group
from trainer_app.errors import Failed

Features = tuple[torch.Tensor, ...]
"""One microbatch's tensors, each with one row for each of its samples."""


def as_features(output: Any) -> Features:
    """Returns what `encode_step` has returned as a tuple, or fails if it is no such thing."""
    if isinstance(output, torch.Tensor):
        output = (output,)
    is_sequence = isinstance(output, tuple | list) and len(output) > 0
    if not is_sequence or not all(torch.is_tensor(each) and each.ndim > 0 for each in output):
        raise Failed(
            f"encode_step returned {output!r:.200}.\n"
            "Return a tuple of tensors, each with one row for each sample."
        )
    if len({len(each) for each in output}) > 1:
        shapes = ", ".join(str(tuple(each.shape)) for each in output)
        raise Failed(
            f"encode_step returned tensors of the shapes {shapes}.\n"
            "Give each of them one row for each sample."
        )
    return tuple(output)


@dataclass(frozen=True)
class Gathered:
    """The features of all samples of a step.

    Attributes:
        features: Each has the rows of microbatch 0, then those of microbatch 1, and so on.
        own_rows: Where this rank's microbatches are in them.
    """

    features: Features
    own_rows: list[slice]


def gather(own: Sequence[Features], group: Group) -> Gathered:
    """Joins the microbatches of all ranks. Each gives equally many, and padding has no rows."""
    _check_same_shapes(own, group)
    world_size = group.world_size
    counts = [0] * (len(own) * world_size)  # by the microbatch's number over all ranks
    counts[group.rank :: world_size] = [len(features[0]) for features in own]
    counts = [int(count) for count in group.sum(counts, "the rows of encode_step")]

    joined = []
    for tensors in zip(*own, strict=True):
        by_rank = _all_gather_rows(torch.cat(tensors), counts, group)
        by_number = [
            by_rank[number % world_size][number // world_size] for number in range(len(counts))
        ]
        joined.append(torch.cat(by_number))

    starts = [0, *itertools.accumulate(counts)]
    own_numbers = range(group.rank, len(counts), world_size)
    return Gathered(tuple(joined), [slice(starts[n], starts[n + 1]) for n in own_numbers])


def _all_gather_rows(rows: torch.Tensor, counts: list[int], group: Group) -> list[Features]:
    """Returns each rank's rows, split into its microbatches."""
    world_size = group.world_size
    counts_by_rank = [counts[rank::world_size] for rank in range(world_size)]
    if world_size == 1:
        return [rows.split(counts)]
    padded = rows.new_zeros((max(map(sum, counts_by_rank)), *rows.shape[1:]))
    padded[: len(rows)] = rows
    received = [torch.empty_like(padded) for _ in range(world_size)]
    dist.all_gather(received, padded)
    return [
        tensor[: sum(sizes)].split(sizes)
        for tensor, sizes in zip(received, counts_by_rank, strict=True)
    ]


def _check_same_shapes(own: Sequence[Features], group: Group) -> None:
    """Fails on rows that differ in shape or type, which a collective would abort on or garble."""
    kinds = {str([(tuple(each.shape[1:]), each.dtype) for each in features]) for features in own}
    if not group.all_equal(str(sorted(kinds)), "the shapes of encode_step") or len(kinds) > 1:
        all_kinds = sorted(set().union(*group.all_gather(kinds)))
        raise Failed(
            f"encode_step returned rows of {all_kinds[0]} for one microbatch, "
            f"and of {all_kinds[1]} for another.\nPool or pad them to one shape."
        )
