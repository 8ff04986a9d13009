"""Takes a run's live state for a checkpoint, and puts it back."""

import copy
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch.optim import Optimizer

from trainer_app.config import secrets
from trainer_app.training import snapshot, states
from trainer_app.training.checksum import checksum
from trainer_app.training.live import metrics, optimizers, values, weights
from trainer_app.training.live.attributes import Attributes, Entries, Frozen
from trainer_app.training.live.moments import LoaderBuilder, Moments
from trainer_app.training.private import ignored_by_ddp
from trainer_app.training.session import Session


def _on_host(value: Any) -> Any:
    return snapshot.rebuilt(value, lambda tensor: tensor.detach().to("cpu", copy=True))


@dataclass(frozen=True)
class Capture:
    """One rank's state at one moment. Only a copy, which the run may go on past, has `frozen` and `lightning`."""

    shared: dict[str, Any]  # what is the same on all ranks
    own: dict[str, Any]  # what may differ between them
    frozen: Frozen | None
    lightning: dict[str, Any]  # Lightning's own entries of a checkpoint, as they were before any hook rewrote them


class LiveState:
    def __init__(self, session: Session) -> None:
        self.session, self.module = session, session.module
        self.attributes = Attributes(self._roots, self._weight_addresses, session.group.device)
        self.moments = Moments(self.module, self.attributes)
        session.loaders.builder = LoaderBuilder(session, self.attributes, self.moments)
        # For each object that an epoch's start hooks have made, the last epoch in which they did.
        self.made_in: dict[str, int] = {}
        self.trained: set[str] = set()  # the parameters that are known to have changed in the run
        self._first_checksums: dict[str, int] | None = None
        self.epoch_starts: dict[int, dict[str, Any]] = {}  # the step, and the optimizers' groups, before those hooks

    @property
    def trainer(self) -> pl.Trainer:
        return self.module.trainer

    def _roots(self) -> dict[str, Any]:
        """The objects from which all state can be reached, by the names that messages use."""
        session, trainer = self.session, self.trainer
        roots: dict[str, Any] = {"model": self.module}
        keys = [key for key, node in session.config.callbacks.items() if node]
        names = {id(callback): key for key, callback in zip(keys, session.callbacks, strict=False)}
        seen = Counter[str]()
        for callback in session.users_callbacks():
            name = names.get(id(callback), type(callback).__name__)
            seen[name] += 1
            roots[f"callbacks.{name}" + f"#{seen[name]}" * (seen[name] > 1)] = callback
        roots |= {f"optimizers.{number}": each for number, each in enumerate(trainer.optimizers)}
        roots |= {f"schedulers.{number}": each.scheduler for number, each in enumerate(trainer.lr_scheduler_configs)}
        roots["trainer"] = trainer
        if session.loaders.own and session.datamodule:
            roots["data.module"] = session.datamodule
        return roots | session.loaders.in_use

    def _weight_addresses(self) -> set[int]:
        """Where the tensors are that need no saving as attributes: those of the state dict, and frozen parameters."""
        tensors = self.module.state_dict()
        tensors.update((name, each) for name, each in self.module.named_parameters() if not each.requires_grad)
        ignored = ignored_by_ddp(self.module)  # each rank has its own of those, and the state dict has rank 0's
        self.attributes.touched.update(f"model.{name}" for name in ignored)
        kept = [tensor for name, tensor in tensors.items() if name not in ignored and values.is_dense(tensor)]
        return {values.address(tensor) for tensor in kept} - {0}

    def _inner_optimizers(self) -> dict[str, Optimizer]:
        """The optimizers that Lightning does not save: one inside a wrapper, or a callback's own."""
        found = {each.path: each.item for each in self.attributes.owners() if isinstance(each.item, Optimizer)}
        return {path: each for path, each in found.items() if each not in self.trainer.optimizers}

    def _own_optimizer_states(self) -> dict[str, dict[str, Any]]:
        """The optimizers' states of the parameters that DDP ignores."""
        ignored = ignored_by_ddp(self.module)
        return {
            name: optimizer.state[parameter]
            for name, parameter in self.module.named_parameters()
            for optimizer in self.trainer.optimizers
            if name in ignored and parameter in optimizer.state
        }

    def _pending_gradients(self) -> dict[str, torch.Tensor]:
        """What a module with manual optimization is accumulating for an optimizer that has not stepped yet."""
        if self.module.automatic_optimization:
            return {}
        stepped = self.session.strategy.stepped
        used = {id(each) for optimizer in stepped for group in optimizer.param_groups for each in group["params"]}
        named = self.module.named_parameters()
        return {name: each.grad for name, each in named if each.grad is not None and id(each) not in used}

    def note_first_values(self) -> None:
        """Call it before the start hooks. Weights are noted only where a hook may drop or replace them."""
        self.attributes.note_first_values()
        if self.session.hooked("on_save_checkpoint") or self.session.hooked("on_train_end"):
            self._first_checksums = {name: checksum(each) for name, each in self._parameters().items()}

    def _parameters(self) -> dict[str, torch.Tensor]:
        named = self.module.named_parameters(remove_duplicate=False)
        return {name: each for name, each in named if values.is_dense(each)}

    def groups(self) -> list[optimizers.Groups]:
        return [optimizers.group_names(optimizer, self.module) for optimizer in self.trainer.optimizers]

    @contextmanager
    def watching_epoch_start(self) -> Iterator[None]:
        """Around `on_train_epoch_start`: notes what it changes, and what it takes to run it again."""
        if not self.session.hooked("on_train_epoch_start"):
            yield
            return
        epoch = self.trainer.current_epoch
        before = {"step": self.trainer.global_step, "groups": self.groups()}
        with self.attributes.watching_hooks() as made:
            yield
        self.made_in |= dict.fromkeys(made, epoch)
        needed = set(self.made_in.values())
        self.epoch_starts = {number: start for number, start in self.epoch_starts.items() if number in needed}
        self.epoch_starts[epoch] = before

    # Saving

    def capture(self, as_copy: bool) -> Capture:
        """The state now. Take it `as_copy` if hooks will run before it is written."""
        session = self.session
        found = metrics.find(self.module, self.attributes.owners())
        inner = {path: optimizer.state_dict() for path, optimizer in self._inner_optimizers().items()}
        shared = {
            "groups": self.groups(),
            "modes": states.modes(self.module),
            "inner_optimizers": {path: state for path, state in inner.items() if snapshot.is_plain_data(state)},
            "gradients": self._pending_gradients(),
            "untrained": self._untrained() if as_copy else set(),
            "trained": sorted(self.trained),
            "should_stop": bool(self.trainer.should_stop),
            "made_in": dict(self.made_in),
            "epoch_starts": dict(self.epoch_starts),
        }
        own = {
            "metric_states": metrics.states(found),
            "logs": session.logs.state_dict(found),
            "optimizer_states": _on_host(self._own_optimizer_states()),
        }
        if not as_copy:
            return Capture(shared, own, None, {})
        shared["gradients"] = _on_host(shared["gradients"])
        shared = snapshot.rebuilt(shared, lambda tensor: tensor)
        frozen = self.attributes.freeze(self.attributes.scan(), lambda slot, has_changed: has_changed)
        return Capture(shared, own, frozen, self._lightning_entries(shared["untrained"]))

    def _lightning_entries(self, untrained: set[str]) -> dict[str, Any]:
        """The weights are copied. The optimizers' tensors are not, since only a step changes them."""
        trainer, datamodule = self.trainer, self.session.datamodule
        entries: dict[str, Any] = {
            "state_dict": {
                name: value if name in untrained else _on_host(value)
                for name, value in self.module.state_dict().items()
            },
            "optimizer_states": [trainer.strategy.optimizer_state(each) for each in trainer.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "callbacks": {
                each.state_key: state for each in self.session.users_callbacks() if (state := each.state_dict())
            },
        }
        if datamodule and (state := datamodule.state_dict()):
            entries[type(datamodule).__qualname__] = state
        plain = {key: value for key, value in entries.items() if key == "state_dict" or snapshot.is_plain_data(value)}
        return dict(snapshot.rebuilt(plain, lambda tensor: tensor))

    def _untrained(self) -> set[str]:
        """The names of the parameters that are as the module was built or loaded."""
        parameters, first = self._parameters(), self._first_checksums
        for name, parameter in parameters.items():
            if name in self.trained:
                continue
            may_have_changed = parameter.requires_grad if first is None else checksum(parameter) != first.get(name)
            if may_have_changed or any(parameter in optimizer.state for optimizer in self.trainer.optimizers):
                self.trained.add(name)
        return parameters.keys() - self.trained

    def collect(self, capture: Capture) -> dict[str, Any]:
        """The `live` entry of a checkpoint, which is whole on rank 0. Every rank calls it."""
        group, config = self.session.group, self.session.config
        now = self.attributes.scan()
        if capture.frozen:
            entries = self.attributes.as_they_were(capture.frozen, now, with_changed=True)
        else:
            entries = self.attributes.changes(now)
        # Most attributes are alike on all ranks, and some are as large as the model. Only what differs is sent.
        marks = group.from_first({name: entry.get("mark") for name, entry in entries.items()})
        differing = {name: entry for name, entry in entries.items() if entry.get("mark") != marks.get(name, "")}
        own = capture.own | {
            **self._unlike_rank_0(capture.shared, "inner_optimizers", "gradients"),
            "attributes": secrets.mask(_on_host(differing)),
            "unchanged": [name for name in marks if name not in entries],
        }
        shared = {key: value for key, value in capture.shared.items() if key != "untrained"}
        return shared | {
            "folder": self._folder_names(),
            "attributes": secrets.mask(entries),
            "moments": secrets.mask(self.moments.state_dict(now)),
            "by_rank": group.gather_on_first(own),
            "config": {key: config.raw.get(key) for key in ("callbacks", "data")},
        }

    def _unlike_rank_0(self, state: dict[str, Any], *keys: str) -> dict[str, Any]:
        """Those entries of the state in which this rank differs from rank 0, as a sharded optimizer's does."""
        group = self.session.group
        if group.world == 1:
            return {}
        marks = {key: [checksum(tensor) for tensor in snapshot.tensors(state[key])] for key in keys}
        first = group.from_first(marks)
        return {key: _on_host(state[key]) for key in keys if marks[key] != first[key]}

    def _folder_names(self) -> list[str]:
        """The run's folder as the user's code may have stored it: absolute, and as it was given."""
        folder = self.trainer.default_root_dir
        return [os.path.abspath(folder), folder]

    def overwritten(self, capture: Capture, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Lightning's entries of the capture, as far as the finished checkpoint holds something else in their place."""
        found = {
            key: value
            for key, value in capture.lightning.items()
            if key != "state_dict" and not weights.are_equal(value, checkpoint.get(key))
        }
        saved, now, untrained = checkpoint.get("state_dict", {}), self.module.state_dict(), capture.shared["untrained"]
        live, dropped = {}, []
        for name, value in capture.lightning["state_dict"].items():
            if name not in saved and name in untrained:  # left out to save space, as a frozen base often is
                dropped.append(name)
            elif not weights.are_equal(value, saved.get(name)):
                # Rather the module's tensor than its copy: the checkpoint may hold that one under another key.
                live[name] = now[name] if weights.are_equal(value, now.get(name)) else value
        foreign = [name for name in saved if name not in capture.lightning["state_dict"]]
        return {"entries": found, "weights": live, "dropped": dropped, "foreign": foreign}

    def undo(self, capture: Capture) -> None:
        """Goes back to a copy if the weights or the optimizers' settings have changed since, as in a save hook."""
        before, trainer = capture.lightning, self.trainer
        groups = [state.get("param_groups", []) for state in before.get("optimizer_states", [])]
        pairs = [
            (group, {key: value for key, value in saved.items() if key != "params"})
            for optimizer, saved_groups in zip(trainer.optimizers, groups, strict=False)
            for group, saved in zip(optimizer.param_groups, saved_groups, strict=False)
        ]
        now = self.module.state_dict()
        changed = {
            name: value
            for name, value in before["state_dict"].items()
            if values.is_dense(value) and name in now and not weights.are_equal(value, now[name])
        }
        if not changed and all(
            weights.are_equal(group.get(key), saved[key]) for group, saved in pairs for key in saved
        ):
            return
        assert capture.frozen is not None
        self.module.load_state_dict(changed, strict=False)
        for group, saved in pairs:
            group.update(saved)
        self.attributes.put(self.attributes.as_they_were(capture.frozen, self.attributes.scan(), with_changed=False))

    # Restoring

    def load_optimizers(self, checkpoint: dict[str, Any], live: dict[str, Any]) -> list[str]:
        """Loads the optimizers and schedulers, with the groups that they had, and any pending gradients.

        Returns a note on what differed between the ranks, if their number has changed.
        """
        trainer, group, notes = self.trainer, self.session.group, []
        by_rank = live.get("by_rank", [])
        for key, what in ("inner_optimizers", "an inner optimizer's state"), ("gradients", "the pending gradients"):
            if len(by_rank) == group.world:
                live = live | {key: by_rank[group.rank].get(key, live[key])}
            elif any(key in own for own in by_rank):
                live = live | {key: {}}
                notes.append(f"{what} differed between the ranks, whose number has changed")
        for optimizer, names in zip(trainer.optimizers, live.get("groups", []), strict=False):
            optimizers.regroup(optimizer, self.module, names)
        inner, saved_inner = self._inner_optimizers(), live.get("inner_optimizers", {})
        pairs = list(zip(trainer.optimizers, checkpoint.get("optimizer_states", []), strict=False))
        pairs += [(inner[path], copy.deepcopy(state)) for path, state in saved_inner.items() if path in inner]
        optimizers.load(pairs)
        for config, state in zip(trainer.lr_scheduler_configs, checkpoint.get("lr_schedulers", []), strict=False):
            config.scheduler.load_state_dict(state)
        if not live:
            return []
        saved = live["by_rank"][group.rank % len(live["by_rank"])]["optimizer_states"]
        for name, state in self._own_optimizer_states().items():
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
        entries = {name: entry for name, entry in live["attributes"].items() if name not in own["unchanged"]}
        now = self.session.config.raw.get("callbacks") or {}
        changed = [key for key, node in (live["config"]["callbacks"] or {}).items() if node != now.get(key)]
        stale = tuple(f"callbacks.{key}." for key in changed)
        entries |= own["attributes"]
        folders = list(zip(live["folder"], self._folder_names(), strict=True))

        def rebased(text: str) -> str:
            """A path in the run's folder follows it, so that a branch or a copy does not write into the original."""
            for old, new in folders:
                if f"{text}/".startswith(f"{old}/"):
                    return new + text.removeprefix(old)
            return text

        return {
            name: entry | {"value": values.with_texts(entry["value"], rebased)} if "value" in entry else entry
            for name, entry in entries.items()
            if not f"{name}.".startswith(stale)
        }

    def load_metrics_and_logs(self, state: dict[str, Any]) -> list[str]:
        """`state` is our entry of the checkpoint. Returns the names of the metrics that lost part of their state."""
        group = self.session.group
        found = metrics.find(self.module, self.attributes.owners())
        unmerged = metrics.load(found, state["metric_states"], group.rank, group.world)
        by_rank = [own["logs"] for own in state.get("live", {}).get("by_rank", [])]
        self.session.logs.load_state_dict(state["logs"], by_rank, found)
        return unmerged
