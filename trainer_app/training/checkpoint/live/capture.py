"""Takes a run's live state for a checkpoint."""

from dataclasses import dataclass
from typing import Any, Literal

import pytorch_lightning as pl
import torch

from trainer_app.config import secrets
from trainer_app.config.schema import Config
from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.training.checkpoint import modes, snapshot
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.checkpoint.live import across_ranks, metrics, summands, values, weights
from trainer_app.training.checkpoint.live.attributes import Entries, Frozen
from trainer_app.training.checkpoint.live.state import LiveState
from trainer_app.training.checkpoint.state import LiveEntry, Overwritten, RankEntry
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.step.manual import ManualOptimization
from trainer_app.training.user_hooks import UserHooks

_MAY_DIFFER_BY_RANK: tuple[Literal["inner_optimizers", "gradients"], ...] = (
    "inner_optimizers",
    "gradients",
)
_ON_SOME_RANKS = "sharded, and only some ranks had their part"


def _copy_to_host(value: Any) -> Any:
    return snapshot.map_tensors(value, lambda tensor: tensor.detach().to("cpu", copy=True))


def _copy_sharing_tensors(value: Any) -> Any:
    return snapshot.map_tensors(value, lambda tensor: tensor)


def _checksums_of_whole_tensors(value: Any) -> list[int]:
    return [checksum(each) for each in snapshot.tensors(value) if not shards.is_spread(each)]


@dataclass(frozen=True)
class _Copies:
    """What it takes to know a captured state again after hooks have changed it."""

    attributes: Frozen
    lightning: dict[str, Any]  # Lightning's entries of a checkpoint, before any hook rewrote them
    untrained: set[str]  # the weights that were not copied, since nothing changes them


@dataclass(frozen=True)
class Capture:
    """One rank's state at one moment."""

    shared: LiveEntry  # what is normally the same on all ranks
    own: RankEntry  # what may differ between them
    modes: dict[str, list[str]]
    copies: _Copies | None

    @property
    def is_copy(self) -> bool:
        """Whether the run may go on past this moment without changing the capture."""
        return self.copies is not None


@dataclass
class Capturer:
    """Takes a rank's state, joins the ranks' states, and adds what save hooks have replaced."""

    config: Config
    group: Group
    trainer: pl.Trainer
    live_state: LiveState
    user_hooks: UserHooks
    collector: MetricCollector
    manual: ManualOptimization

    def capture(self, as_copy: bool) -> Capture:
        """Returns the state now. Take it `as_copy` if hooks will run before it is written."""
        live_state = self.live_state
        untrained: set[str] = set()
        if as_copy:
            untrained = live_state.untrained()
        shared = LiveEntry(
            groups=live_state.optimizer_groups(),
            inner_optimizers=self._inner_optimizer_states(),
            gradients=self._pending_gradients(),
            trained=sorted(live_state.trained),
            should_stop=bool(self.trainer.should_stop),
            made_in=dict(live_state.made_in),
            epoch_starts=dict(live_state.epoch_starts),
        )
        torchmetrics = live_state.torchmetrics()
        own = RankEntry(
            metric_states=metrics.states(torchmetrics),
            logs=self.collector.state_dict(torchmetrics),
            optimizer_states=_copy_to_host(live_state.own_optimizer_states()),
        )
        saved_modes = modes.save(self.trainer.lightning_module)
        if not as_copy:
            return Capture(shared, own, saved_modes, copies=None)

        shared["gradients"] = _copy_to_host(shared["gradients"])
        attributes = live_state.attributes
        now = attributes.scan()
        attributes.agree_on_changes(now, live_state.ranks)
        frozen = attributes.freeze(now, lambda slot, has_changed: has_changed)
        copies = _Copies(frozen, self._lightning_entries(untrained), untrained)
        return Capture(_copy_sharing_tensors(shared), own, saved_modes, copies)

    def _inner_optimizer_states(self) -> dict[str, Any]:
        optimizers = self.live_state.inner_optimizers()
        states = {path: optimizer.state_dict() for path, optimizer in optimizers.items()}
        return {path: state for path, state in states.items() if snapshot.is_plain_data(state)}

    def _pending_gradients(self) -> dict[str, torch.Tensor]:
        """Returns what manual optimization is accumulating for an optimizer's next step."""
        module = self.trainer.lightning_module
        if module.automatic_optimization:
            return {}
        used = set()
        for optimizer in self.manual.stepped_optimizers:
            used |= {id(p) for group in optimizer.param_groups for p in group["params"]}
        return {
            name: parameter.grad
            for name, parameter in module.named_parameters()
            if parameter.grad is not None and id(parameter) not in used
        }

    def _lightning_entries(self, untrained: set[str]) -> dict[str, Any]:
        """Copies them, but for the optimizers' tensors, which only a step changes."""
        trainer = self.trainer
        entries: dict[str, Any] = {
            "optimizer_states": [trainer.strategy.optimizer_state(o) for o in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "callbacks": {},
        }
        for callback in self.user_hooks.callbacks():
            if state := callback.state_dict():
                entries["callbacks"][callback.state_key] = state
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        if datamodule is not None:
            state = datamodule.state_dict()
            if state:
                entries[type(datamodule).__qualname__] = state
        entries = {key: value for key, value in entries.items() if snapshot.is_plain_data(value)}

        entries["state_dict"] = dict(trainer.lightning_module.state_dict())
        for name in entries["state_dict"].keys() - untrained:
            entries["state_dict"][name] = _copy_to_host(entries["state_dict"][name])
        return dict(_copy_sharing_tensors(entries))

    def collect(self, capture: Capture) -> LiveEntry:
        """Returns the `live` entry of a checkpoint. Every rank calls it; rank 0's is whole."""
        attributes = self.live_state.attributes
        ranks = self.live_state.ranks
        now = attributes.scan()
        if capture.copies:
            frozen = capture.copies.attributes
            elsewhere = ranks.union(frozen.unlike(now))
            entries = attributes.as_they_were(frozen, now, with_changed=True, elsewhere=elsewhere)
        else:
            attributes.agree_on_changes(now, ranks)
            entries = attributes.changes(now)
        for path in ranks.incomplete(entries):
            place = {key: entries[path][key] for key in ("owner", "key")}
            entries[path] = place | {"object": _ON_SOME_RANKS, "remade": False}
        own = capture.own | self._attributes_unlike_rank_0(entries)
        if shares := summands.save(entries):
            own["summands"] = shares
        own |= self._states_unlike_rank_0(capture.shared)
        return capture.shared | {
            "folder": self.live_state.folder_names(),
            "attributes": secrets.mask(entries),
            "moments": secrets.mask(self.live_state.moments.state_dict(now)),
            "by_rank": self.group.gather(own),
            "config": {key: self.config.raw.get(key) for key in ("callbacks", "data")},
        }

    def _attributes_unlike_rank_0(self, entries: Entries) -> RankEntry:
        """Returns only what differs: most are alike, and some are as large as the model."""
        digests = self.group.broadcast({name: entry.get("mark") for name, entry in entries.items()})
        differing = {
            name: entry
            for name, entry in entries.items()
            if name not in digests or entry.get("mark") != digests[name]
        }
        return RankEntry(
            attributes=secrets.mask(_copy_to_host(across_ranks.without_spread(differing))),
            unchanged=[name for name in digests if name not in entries],
        )

    def _states_unlike_rank_0(self, shared: LiveEntry) -> RankEntry:
        """Returns the shared entries in which this rank differs, as a sharded optimizer's does."""
        differing = RankEntry()
        if self.group.world_size == 1:
            return differing
        checksums = {key: _checksums_of_whole_tensors(shared[key]) for key in _MAY_DIFFER_BY_RANK}
        of_rank_0 = self.group.broadcast(checksums)
        for key in _MAY_DIFFER_BY_RANK:
            if checksums[key] != of_rank_0[key]:
                differing[key] = _copy_to_host(across_ranks.without_spread(shared[key]))
        return differing

    def overwritten(self, capture: Capture, checkpoint: dict[str, Any]) -> Overwritten:
        """Returns the capture's Lightning entries, where the finished checkpoint has others.

        Where the module is sharded, every rank calls it.
        """
        assert capture.copies is not None
        captured = capture.copies.lightning
        others = {key: value for key, value in captured.items() if key != "state_dict"}
        entries = self._unlike(others, checkpoint)
        saved = checkpoint.get("state_dict", {})
        now = self.trainer.lightning_module.state_dict()
        # These are left out to save space, as a frozen base often is.
        untrained = capture.copies.untrained
        dropped = [n for n in captured["state_dict"] if n not in saved and n in untrained]
        kept = dict(captured["state_dict"])
        for name in dropped:
            del kept[name]
        live_weights = self._unlike(kept, saved)
        for name in live_weights.keys() - self._unlike(live_weights, now).keys():
            live_weights[name] = now.get(name)  # the checkpoint may hold this very tensor already
        foreign = [name for name in saved if name not in captured["state_dict"]]
        return Overwritten(entries=entries, weights=live_weights, dropped=dropped, foreign=foreign)

    def _unlike(self, captured: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
        """Returns the items that differ from the other's, in the rows of any rank."""
        keys = {key for key in captured if not weights.are_equal(captured[key], other.get(key))}
        keys = self.live_state.ranks.union(keys)
        return {key: value for key, value in captured.items() if key in keys}

    def undo(self, capture: Capture) -> None:
        """Goes back to the capture, if a save hook has changed weights or optimizer settings."""
        assert capture.copies is not None
        module = self.trainer.lightning_module
        now = module.state_dict()
        changed_weights = {
            name: value
            for name, value in capture.copies.lightning["state_dict"].items()
            if values.is_dense(value) and name in now and not weights.are_equal(value, now[name])
        }
        changed_settings = self._changed_settings(capture.copies.lightning)
        if not self.live_state.ranks.any(bool(changed_weights or changed_settings)):
            return
        module.load_state_dict(changed_weights, strict=False)
        for group, key, value in changed_settings:
            group[key] = value
        attributes = self.live_state.attributes
        frozen = capture.copies.attributes
        slots = attributes.scan()
        elsewhere = self.live_state.ranks.union(frozen.unlike(slots))
        attributes.put(attributes.as_they_were(frozen, slots, False, elsewhere))

    def _changed_settings(self, captured: dict[str, Any]) -> list[tuple[dict[str, Any], str, Any]]:
        """Returns each optimizer setting that has changed: its group, its key and its old value."""
        changed = []
        states = captured.get("optimizer_states", [])
        for optimizer, state in zip(self.trainer.optimizers, states, strict=False):
            old_groups = state.get("param_groups", [])
            for group, old_group in zip(optimizer.param_groups, old_groups, strict=False):
                for key, value in old_group.items():
                    if key != "params" and not weights.are_equal(group.get(key), value):
                        changed.append((group, key, value))
        return changed
