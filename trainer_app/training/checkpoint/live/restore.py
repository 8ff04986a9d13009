"""Puts the `live` entry of a checkpoint back, part by part. `training.resuming` has the order."""

import copy
from typing import Any

from trainer_app.training.checkpoint.live import metrics, optimizers, values
from trainer_app.training.checkpoint.live.attributes import Entries
from trainer_app.training.checkpoint.live.state import LiveState


class Restorer:
    def __init__(self, live: LiveState) -> None:
        self.live, self.session, self.module = live, live.session, live.module

    def load_optimizers(self, checkpoint: dict[str, Any], live: dict[str, Any]) -> list[str]:
        """Loads the optimizers and schedulers, with the groups that they had, and any pending gradients.

        Returns a note on what differed between the ranks, if their number has changed.
        """
        trainer, group, notes = self.live.trainer, self.session.group, []
        by_rank = live.get("by_rank", [])
        for key, what in (
            ("inner_optimizers", "an inner optimizer's state"),
            ("gradients", "the pending gradients"),
        ):
            if len(by_rank) == group.world_size:
                live = live | {key: by_rank[group.rank].get(key, live[key])}
            elif any(key in own for own in by_rank):
                live = live | {key: {}}
                notes.append(f"{what} differed between the ranks, whose number has changed")
        for optimizer, names in zip(trainer.optimizers, live.get("groups", []), strict=False):
            optimizers.regroup(optimizer, self.module, names)
        inner, saved_inner = self.live.inner_optimizers(), live.get("inner_optimizers", {})
        pairs = list(zip(trainer.optimizers, checkpoint.get("optimizer_states", []), strict=False))
        pairs += [
            (inner[path], copy.deepcopy(state))
            for path, state in saved_inner.items()
            if path in inner
        ]
        optimizers.load(pairs)
        for config, state in zip(
            trainer.lr_scheduler_configs, checkpoint.get("lr_schedulers", []), strict=False
        ):
            config.scheduler.load_state_dict(state)
        if not live:
            return []
        saved = live["by_rank"][group.rank % len(live["by_rank"])]["optimizer_states"]
        for name, state in self.live.own_optimizer_states().items():
            for key, value in saved.get(name, {}).items():
                if not values.fill(state.get(key), value):
                    state[key] = value
        for name, parameter in self.module.named_parameters():
            if name in live["gradients"]:
                parameter.grad = live["gradients"][name].to(parameter, copy=True)
        return notes

    def own_attributes(self, live: dict[str, Any]) -> Entries:
        """This rank's saved attributes, less those of callbacks and data whose config has changed since."""
        own = live["by_rank"][self.session.group.rank % len(live["by_rank"])]
        entries = {
            name: entry
            for name, entry in live["attributes"].items()
            if name not in own["unchanged"]
        }
        now = self.session.config.raw.get("callbacks") or {}
        changed = [
            key for key, node in (live["config"]["callbacks"] or {}).items() if node != now.get(key)
        ]
        stale = tuple(f"callbacks.{key}." for key in changed)
        entries |= own["attributes"]
        folders = list(zip(live["folder"], self.live.folder_names(), strict=True))

        def rebased(text: str) -> str:
            """A path in the run's folder follows it, so that a branch or a copy does not write into the original."""
            for old, new in folders:
                if f"{text}/".startswith(f"{old}/"):
                    return new + text.removeprefix(old)
            return text

        return {
            name: entry | {"value": values.with_texts(entry["value"], rebased)}
            if "value" in entry
            else entry
            for name, entry in entries.items()
            if not f"{name}.".startswith(stale)
        }

    def load_metrics_and_logs(self, state: dict[str, Any]) -> list[str]:
        """`state` is our entry of the checkpoint. Returns the names of the metrics that lost part of their state."""
        group = self.session.group
        found = metrics.find(self.module, self.live.attributes.owners())
        unmerged = metrics.load(found, state["metric_states"], group.rank, group.world_size)
        by_rank = [own["logs"] for own in state.get("live", {}).get("by_rank", [])]
        self.session.logs.load_state_dict(state["logs"], by_rank, found)
        return unmerged
