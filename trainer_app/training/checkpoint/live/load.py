"""Loads the parts of a checkpoint's live state. `checkpoint/restore.py` has their order."""

import copy
from typing import Any, Literal

import pytorch_lightning as pl
import torch

from trainer_app.config.schema import Config
from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.training.checkpoint import pieces
from trainer_app.training.checkpoint.live import across_ranks, metrics, optimizers, summands, values
from trainer_app.training.checkpoint.live.attributes import Entries
from trainer_app.training.checkpoint.live.owners import DATA_ROOTS
from trainer_app.training.checkpoint.live.state import LiveState
from trainer_app.training.checkpoint.saved_run import SavedRun
from trainer_app.training.checkpoint.state import LiveEntry, RankEntry, RunState
from trainer_app.training.metrics.collector import MetricCollector

_RANKS_CHANGED = "differed between the ranks, whose number has changed"


class LiveLoader:
    """Each `load_` method returns a note on every thing that it could not put back."""

    def __init__(
        self,
        config: Config,
        group: Group,
        trainer: pl.Trainer,
        live_state: LiveState,
        collector: MetricCollector,
    ) -> None:
        self._config = config
        self._group = group
        self._trainer = trainer
        self._live_state = live_state
        self._collector = collector

    def load_optimizers(self, checkpoint: dict[str, Any], saved: SavedRun) -> list[str]:
        """Loads the optimizers with the groups that they had, the schedulers and any gradients."""
        live = saved.live
        trainer = self._trainer
        module = trainer.lightning_module
        notes = []
        inner_states = self._for_this_rank(live, "inner_optimizers")
        if inner_states is None:
            notes.append(f"an inner optimizer's state {_RANKS_CHANGED}")
        gradients = self._for_this_rank(live, "gradients")
        if gradients is None:
            notes.append(f"the pending gradients {_RANKS_CHANGED}")

        for optimizer, names in zip(trainer.optimizers, live.get("groups", []), strict=False):
            optimizers.regroup(optimizer, module, names)
        pairs = [
            (optimizer, saved.state_for(optimizer, state, module))
            for optimizer, state in zip(
                trainer.optimizers, checkpoint["optimizer_states"], strict=False
            )
        ]
        inner_optimizers = self._live_state.inner_optimizers()
        for path, state in (inner_states or {}).items():
            if path in inner_optimizers:
                inner = inner_optimizers[path]
                pairs.append((inner, copy.deepcopy(saved.state_for(inner, state, module))))
        optimizers.load(pairs)

        scheduler_states = checkpoint["lr_schedulers"]
        for config, state in zip(trainer.lr_scheduler_configs, scheduler_states, strict=False):
            config.scheduler.load_state_dict(state)
        if live:
            self._load_states_that_ddp_ignores(self._own_entry(live)["optimizer_states"])
        for name, parameter in module.named_parameters():
            if gradients and name in gradients:
                parameter.grad = _like(parameter, gradients[name])
        return notes

    def _for_this_rank(
        self, live: LiveEntry, key: Literal["inner_optimizers", "gradients"]
    ) -> dict[str, Any] | None:
        """Returns this rank's version of an entry, or None if that is lost to a change of ranks."""
        by_rank = live.get("by_rank", [])
        if len(by_rank) == self._group.world_size:
            own = by_rank[self._group.rank]
            if key not in own:
                return live[key]
            return dict(across_ranks.with_spread(own[key], live[key]))
        if any(key in entry for entry in by_rank):
            return None
        return live.get(key, {})

    def _own_entry(self, live: LiveEntry) -> RankEntry:
        """Returns this rank's entry. Ranks that the saved run did not have take another's."""
        by_rank = live["by_rank"]
        return by_rank[self._group.rank % len(by_rank)]

    def _load_states_that_ddp_ignores(self, saved: dict[str, Any]) -> None:
        """Replaces rank 0's optimizer state of those parameters, just loaded, with this rank's."""
        for name, state in self._live_state.own_optimizer_states().items():
            for key, value in saved.get(name, {}).items():
                if not values.fill(state.get(key), value):
                    state[key] = value

    def load_attributes_and_metrics(self, saved: SavedRun, state: RunState) -> list[str]:
        """Loads the torchmetrics, the logged values, and the attributes of the user's objects."""
        unmerged = self._load_metrics(state)  # first, since it resets the metrics' attributes
        notes = []
        if saved.live:
            notes += self._load_attributes(saved)
        return notes + [f"the metric {name} cannot be merged onto fewer ranks" for name in unmerged]

    def _load_metrics(self, state: RunState) -> list[str]:
        """Returns the names of the torchmetrics that have lost part of their state."""
        group = self._group
        found = self._live_state.torchmetrics()
        unmerged = metrics.load(found, state.metric_states, group.rank, group.world_size)
        logs_by_rank = [entry["logs"] for entry in state.live.get("by_rank", [])]
        self._collector.load_state_dict(state.logs, logs_by_rank, found)
        return unmerged

    def _load_attributes(self, saved: SavedRun) -> list[str]:
        by_rank = saved.live["by_rank"]
        has_same_ranks = len(by_rank) == self._group.world_size
        entries = self._own_attributes(saved)
        if spreader := saved.for_hooks.spreader(self._trainer.lightning_module):
            entries = spreader.attributes(entries, self._live_state.attributes.scan())
            if has_same_ranks:
                entries = summands.load(entries, self._own_entry(saved.live).get("summands", {}))
        same_setting = has_same_ranks and saved.has_same_length
        notes = self._live_state.attributes.restore(entries, same_setting)
        if not has_same_ranks:
            names = dict.fromkeys(name for entry in by_rank for name in entry["attributes"])
            notes += [f"{name} {_RANKS_CHANGED}" for name in names]
        return notes

    def _own_attributes(self, saved: SavedRun) -> Entries:
        """Returns this rank's attributes, less those of objects whose config has changed since."""
        live = saved.live
        own = self._own_entry(live)
        entries = {n: entry for n, entry in live["attributes"].items() if n not in own["unchanged"]}
        entries |= across_ranks.with_spread(own["attributes"], live["attributes"])

        callbacks_now = self._config.raw.get("callbacks") or {}
        outdated = [
            f"callbacks.{key}."
            for key, node in (live["config"]["callbacks"] or {}).items()
            if node != callbacks_now.get(key)
        ]
        if not saved.has_same_data:
            outdated += DATA_ROOTS

        folders = list(zip(live["folder"], self._live_state.folder_names(), strict=True))
        kept = {}
        for name, entry in entries.items():
            if f"{name}.".startswith(tuple(outdated)):
                continue
            if "value" in entry:
                value = values.with_texts(entry["value"], lambda text: _moved(text, folders))
                entry = entry | {"value": value}
            kept[name] = entry
        return kept


def _like(parameter: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    """Returns a copy with the parameter's dtype and device, and spread as that is."""
    if shards.is_spread(parameter):
        return pieces.copy_into(torch.empty_like(parameter, requires_grad=False), saved)
    return saved.to(parameter, copy=True)


def _moved(text: str, folders: list[tuple[str, str]]) -> str:
    """Makes a path in the run's old folder follow it, so that a copy never writes into that."""
    for old, new in folders:
        if f"{text}/".startswith(f"{old}/"):
            return new + text.removeprefix(old)
    return text
