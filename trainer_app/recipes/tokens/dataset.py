"""Cuts token shards into fixed windows, and mixes the windows of several sources."""

import functools
import os
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

from trainer_app.errors import Refused
from trainer_app.permutation import ROUNDS, Permutation
from trainer_app.phrases import count, listed
from trainer_app.recipes.common.checks import check_count, check_flag
from trainer_app.recipes.common.hub import context_in, from_pretrained
from trainer_app.recipes.common.split import Split
from trainer_app.recipes.tokens.mixture import Mixture
from trainer_app.recipes.tokens.shards import Shards
from trainer_app.recipes.tokens.sources import Source, read_sources

Sample = tuple[Tensor, Tensor]
"""Tokens, and the token after each of them."""

_CHECKED_AT_START = 2**24  # tokens, over all sources
_NAMED_AS_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|test)(?![a-z])", re.IGNORECASE)


class SourceWindows(Dataset[Sample]):
    """One split's windows of one source, in the order of its shards."""

    def __init__(
        self, source: Source, shards: Shards, context: int, windows: Split | range
    ) -> None:
        self.name = source.name
        self.share = source.share
        self.shards = shards
        self.context = context
        self.windows = windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Sample:
        start = self.windows[index] * self.context
        tokens = torch.from_numpy(self.shards[start : start + self.context + 1])
        return tokens[:-1], tokens[1:]


class TokenWindows(Dataset[Sample]):
    """Samples of `context` tokens, and as their targets the token that follows each of them.

    The training split is in its final order, so a loader must not shuffle it. The sources take
    turns by their weights, and each goes through all of its windows before it repeats one. An
    epoch has as many samples as all sources together, and after `set_epoch` the next one goes on
    where the last ended. Any other split holds the sources one after the other.

    Args:
        path: A file, a folder, or a mapping from names to `{"path": ..., "weight": ...}`.
        split: "train", "val", "test", or "all" for shards of which nothing is held out.
        vocab_size: The size of the vocabulary, or the name of a pretrained model that has it.
        shuffle: Whether each pass over a source has a new order, which follows from `seed`.
    """

    has_own_order = True  # The trainer reads this.

    def __init__(
        self,
        path: Any,
        split: str = "train",
        context: int = 64,
        dtype: str | None = None,
        vocab_size: int | str | None = None,
        val_fraction: float = 0.02,
        test_fraction: float = 0.02,
        max_held_out: int | None = 1024,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        check_count("data.context", context)
        check_flag("data.shuffle", shuffle)
        if isinstance(vocab_size, str):
            vocab_size = _vocabulary_of(vocab_size, context)
        if vocab_size is not None:
            check_count("model.vocab_size", vocab_size)
        self.split = split
        self.shuffle = shuffle
        self.seed = int(Decimal(str(seed)))  # It may be a text, or 1e3.
        self.epoch = 0

        sources = read_sources(path)
        self.sources: list[SourceWindows] = []
        for source in sources:
            shards = Shards(source.key, source.path, dtype, vocab_size)
            shards.check_beginnings(_CHECKED_AT_START // len(sources))
            total = max(0, len(shards) - 1) // context
            found = f"{source.key}={source.path} has {len(shards):,} tokens for a context of "
            windows: Split | range = range(total)
            if split != "all":
                held_out = (val_fraction, test_fraction, max_held_out)
                windows = Split(split, total, *held_out, f"{found}{context}")
            self.sources.append(SourceWindows(source, shards, context, windows))
        self.in_sequence: ConcatDataset[Sample] = ConcatDataset(self.sources)
        self.mixture = Mixture([source.share for source in sources])
        # What each source has given beyond the mixture's count, in a run that began with another.
        self.offsets = [0] * len(sources)

    def __len__(self) -> int:
        return len(self.in_sequence)

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(f"sample {index} of {len(self)}")
        if self.split != "train":
            return self.in_sequence[index]
        number, taken = self.mixture.locate(self.epoch * len(self) + int(index))
        source = self.sources[number]
        passes, place = divmod(taken + self.offsets[number], len(source))
        if self.shuffle:
            place = _order(len(source), self.seed, source.name, passes)[place]
        return source[place]

    def set_epoch(self, epoch: int) -> None:
        """Moves on to that epoch's part of the mixture."""
        self.epoch = epoch

    def trainer_app_state(self, epoch: int, samples: int) -> dict[str, Any]:
        """Returns each source's size, and how many windows it has given by that position."""
        names = [source.name for source in self.sources]
        taken = self._taken_before(epoch * len(self) + samples)
        sizes = {_size_fact(source): len(source) for source in self.sources}
        return {"facts": sizes, "taken": dict(zip(names, taken, strict=True))}

    def trainer_app_continue(self, state: dict[str, Any], epoch: int, samples: int) -> None:
        """Has each source go on from its saved place, whatever the weights are now.

        A source that is new, or has another size, starts at its beginning.
        """
        counts = self.mixture.counts_before(epoch * len(self) + samples)
        self.offsets = []
        for source, by_mixture in zip(self.sources, counts, strict=True):
            taken = 0
            if state["facts"].get(_size_fact(source)) == len(source):
                taken = state["taken"][source.name]
            self.offsets.append(taken - by_mixture)

    def trainer_app_notes(self, samples: int | None) -> list[tuple[str, str]]:
        """Returns what the plan says of each source, in a run that ends after so many samples."""
        taken: Sequence[int | None] = [None] * len(self.sources)
        if samples is not None:
            taken = self._taken_before(samples)
        notes = [("tokens", "\n".join(map(_describe, self.sources, taken)))]
        for source in self.sources:
            warnings = source.shards.warnings + _warnings_of_held_out(source.shards)
            notes += [("warning", text) for text in warnings]
        return notes

    def _taken_before(self, position: int) -> list[int]:
        counts = self.mixture.counts_before(position)
        return [each + offset for each, offset in zip(counts, self.offsets, strict=True)]


def by_source(path: Any, **options: Any) -> TokenWindows | dict[str, SourceWindows]:
    """Returns `TokenWindows(path, **options)`, or of a mixture each source's part by its name."""
    windows = TokenWindows(path, **options)
    if len(windows.sources) == 1:
        return windows
    return {source.name: source for source in windows.sources}


def _vocabulary_of(pretrained: str, context: int) -> int:
    """Returns a pretrained model's number of tokens, and refuses windows too long for it."""
    config = from_pretrained("AutoConfig", "model.pretrained", pretrained)
    longest = context_in(config)
    if longest is not None and context > longest:
        raise Refused(
            f"data.context={context} is more than the {longest} tokens that {pretrained} takes.\n"
            "Lower it."
        )
    return int(config.get_text_config().vocab_size)


@functools.lru_cache(maxsize=256)
def _order(size: int, seed: int, name: str, passes: int) -> Permutation:
    """Returns the order of a source's windows, after so many passes over them."""
    entropy = [seed, passes, *name.encode()]
    return Permutation(size, np.random.SeedSequence(entropy).generate_state(ROUNDS, np.uint64))


def _size_fact(source: SourceWindows) -> str:
    return f"the number of windows in {source.shards.key}"


def _describe(source: SourceWindows, samples: int | None) -> str:
    shards = source.shards
    parts = [f"{count(len(shards), 'token')} in {count(len(shards.names), 'shard')}"]
    if source.name:
        parts[0] = f"{source.name}: {parts[0]}"
        parts.append(f"{source.share * 100:.3g}% of the samples")
    if samples is not None:
        epochs = _rounded(samples / max(1, len(source)))
        parts.append(f"trains on {samples * source.context:,} tokens = {epochs} epochs")
    if shards.skipped:
        parts.append(f"not read: {listed(shards.skipped, 3)}")
    return " · ".join(parts)


def _rounded(epochs: float) -> str:
    if 0 < epochs < 0.01:
        return np.format_float_positional(epochs, precision=2, fractional=False)
    return f"{epochs:,.2f}"


def _warnings_of_held_out(shards: Shards) -> list[str]:
    """Warns of a `val.bin` beside a `train.bin`, as other tools lay their shards out."""
    names = [os.fsdecode(name).lstrip(os.sep) for name in shards.names]
    held_out = [name for name in names if _NAMED_AS_HELD_OUT.search(name)]
    if not held_out or len(held_out) == len(names):
        return []
    return [
        f"{shards.key}: the run also trains on {listed(held_out, 3)}.\n"
        "To score such shards instead, keep them out of data.path, and set "
        "data.val_dataset.path=PATH data.val_dataset.split=all."
    ]
