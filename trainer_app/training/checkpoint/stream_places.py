"""Stores the places of an iterable that has a state, as data that `weights_only=True` opens.

The entry has `seed`, `sharded` and `by_rank`. Where all ranks read the same, it has only rank 0's.
A mark's state is stored as `plain` data where it can be, and otherwise `pickled`, as bytes which
are opened only for a checkpoint that is trusted. These names are the stored format.
"""

import math
import pickle
import sys
from dataclasses import asdict
from typing import Any

import torch

from trainer_app.config import secrets
from trainer_app.data.stateful.lanes import Mark, describe_error
from trainer_app.data.stateful.places import LanePlace, Place, Places
from trainer_app.data.steps import Position, StepSource
from trainer_app.phrases import listed
from trainer_app.training.checkpoint.live import values
from trainer_app.training.checkpoint.saved_run import SavedRun

Entry = dict[str, Any]

_MOST_RANKS_NAMED = 4
_NO_LIMITS = values.Limits(items=sys.maxsize, bytes=math.inf)


class _Unusable(Exception):
    """A state cannot be stored or loaded. The message says why."""


def save(steps: StepSource, position: Position) -> Entry | None:
    """Returns the entry, which is whole on rank 0 only. Every rank calls it."""
    if steps.reader is None:
        return None
    group = steps.group
    own = None
    if steps.is_sharded or group.rank == 0:
        own = _encode(steps.reader.places(position.epoch, steps.items_taken(position)))
    by_rank = [own]
    if steps.is_sharded:
        by_rank = group.gather(own)
    return {"seed": steps.seed, "sharded": steps.is_sharded, "by_rank": by_rank}


def restore(saved: SavedRun, steps: StepSource) -> None:
    """Hands the step source this rank's places."""
    if steps.reader is None or saved.state is None:
        return
    places = Places(problem="its state is that of other data")
    if saved.has_same_data:
        places = load(saved.state.stream_places, steps, saved.is_trusted)
    steps.reader.load(places)


def notes(steps: StepSource) -> list[str]:
    """Returns how the ranks have resumed their iterables, for the plan. Every rank calls it."""
    if steps.reader is None:
        return []
    by_rank = steps.group.all_gather(steps.reader.notes)
    lines = []
    for note in dict.fromkeys(note for of_rank in by_rank for note in of_rank):
        ranks = [str(rank) for rank, of_rank in enumerate(by_rank) if note in of_rank]
        if len(ranks) == len(by_rank):
            lines.append(note)
        else:
            lines.append(f"on rank {listed(ranks, _MOST_RANKS_NAMED)}, {note}")
    return secrets.mask(lines)


def without_reopened(not_restored: list[str], steps: StepSource) -> list[str]:
    """Returns the notes on attributes, less those on an iterator that the loader has again."""
    if steps.reader is None:
        return not_restored
    kept = []
    for note in not_restored:
        root, *names = note.partition(" ")[0].split(".")
        if root != "train_loader" or steps.reader.reopened.isdisjoint(names):
            kept.append(note)
    return kept


def load(entry: Entry | None, steps: StepSource, trust: bool) -> Places:
    """Returns this rank's places, or why it has none."""
    if entry is None:
        return Places(problem="the checkpoint holds no state of it")
    if entry["seed"] != steps.seed:
        return Places(problem="its state is that of another seed")
    by_rank = entry["by_rank"]
    own = by_rank[0]
    if entry["sharded"] or steps.is_sharded:
        if not steps.is_sharded or len(by_rank) != steps.group.world_size:
            return Places(problem="its state is that of another number of ranks")
        own = by_rank[steps.group.rank]
    try:
        current = _decode_place(own["current"], trust)
        ended = _decode_place(own["ended"], trust)
    except _Unusable as error:
        return Places(problem=str(error))
    return Places(current, ended, own["problem"])


def _encode(places: Places) -> Entry:
    entry = asdict(places)
    try:
        for place in filter(None, (entry["current"], entry["ended"])):
            for mark in filter(None, (lane["mark"] for lane in place["lanes"])):
                mark.update(_encode_state(mark.pop("content")))
    except _Unusable as error:
        entry = asdict(Places(problem=str(error)))
    entry["problem"] = secrets.mask(entry["problem"])
    return entry


def _encode_state(content: bytes) -> Entry:
    text = content.decode(errors="ignore")
    if secrets.mask(text) != text:
        raise _Unusable("its state holds a secret, which no checkpoint may")
    try:
        return {"plain": _Encoder(_NO_LIMITS, weights=set()).encode(_unpickle(content))}
    except values.NotPlain:
        return {"pickled": content}


def _decode_place(entry: Entry | None, trust: bool) -> Place | None:
    if entry is None:
        return None
    lanes = [
        LanePlace(_decode_mark(lane["mark"], trust), lane["fingerprints"], lane["is_done"])
        for lane in entry["lanes"]
    ]
    return Place(entry["epoch"], lanes, entry["passed"], entry["last_passed"])


def _decode_mark(entry: Entry | None, trust: bool) -> Mark | None:
    if entry is None:
        return None
    if "plain" in entry:
        try:
            state = values.decode(entry["plain"], torch.device("cpu"))
        except values.NotPlain:
            raise _Unusable("its state holds a generator of a GPU") from None
        return Mark(entry["number"], pickle.dumps(state))
    if not trust:
        raise _Unusable("its state holds Python objects, which only trust_checkpoint=true loads")
    return Mark(entry["number"], entry["pickled"])


def _unpickle(content: bytes) -> Any:
    try:
        return pickle.loads(content)
    except Exception as error:  # An object's own __setstate__ may raise anything.
        raise _Unusable(f"its state cannot be unpickled ({describe_error(error)})") from None


class _Encoder(values.Encoder):
    """Also takes bytes, as of a line that is half read."""

    def encode(self, value: Any) -> Any:
        if type(value) is bytes:
            return "bytes", value.decode("latin-1")
        return super().encode(value)
