"""Takes a run's live state for a checkpoint."""

from dataclasses import dataclass
from typing import Any

import torch

from trainer_app.config import secrets
from trainer_app.training import states
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.checkpoint.live import metrics, values, weights
from trainer_app.training.checkpoint.live.attributes import Frozen
from trainer_app.training.checkpoint.live.state import LiveState


def _on_host(value: Any) -> Any:
    return snapshot.rebuilt(value, lambda tensor: tensor.detach().to("cpu", copy=True))


@dataclass(frozen=True)
class Capture:
    """One rank's state at one moment. Only a copy, which the run may go on past, has `frozen` and `lightning`."""

    shared: dict[str, Any]  # what is the same on all ranks
    own: dict[str, Any]  # what may differ between them
    frozen: Frozen | None
    lightning: dict[
        str, Any
    ]  # Lightning's own entries of a checkpoint, as they were before any hook rewrote them


class Capturer:
    """`capture` takes one rank's state, `collect` joins the ranks', and `overwritten` adds what hooks replaced."""

    def __init__(self, live: LiveState) -> None:
        self.live, self.session, self.module = live, live.session, live.module

    def capture(self, as_copy: bool) -> Capture:
        """The state now. Take it `as_copy` if hooks will run before it is written."""
        session = self.session
        found = metrics.find(self.module, self.live.attributes.owners())
        inner = {
            path: optimizer.state_dict() for path, optimizer in self.live.inner_optimizers().items()
        }
        shared = {
            "groups": self.live.groups(),
            "modes": states.modes(self.module),
            "inner_optimizers": {
                path: state for path, state in inner.items() if snapshot.is_plain_data(state)
            },
            "gradients": self._pending_gradients(),
            "untrained": self.live.untrained() if as_copy else set(),
            "trained": sorted(self.live.trained),
            "should_stop": bool(self.live.trainer.should_stop),
            "made_in": dict(self.live.made_in),
            "epoch_starts": dict(self.live.epoch_starts),
        }
        own = {
            "metric_states": metrics.states(found),
            "logs": session.logs.state_dict(found),
            "optimizer_states": _on_host(self.live.own_optimizer_states()),
        }
        if not as_copy:
            return Capture(shared, own, None, {})
        shared["gradients"] = _on_host(shared["gradients"])
        shared = snapshot.rebuilt(shared, lambda tensor: tensor)
        frozen = self.live.attributes.freeze(
            self.live.attributes.scan(), lambda slot, has_changed: has_changed
        )
        return Capture(shared, own, frozen, self._lightning_entries(shared["untrained"]))

    def _lightning_entries(self, untrained: set[str]) -> dict[str, Any]:
        """The weights are copied. The optimizers' tensors are not, since only a step changes them."""
        trainer, datamodule = self.live.trainer, self.session.datamodule
        entries: dict[str, Any] = {
            "state_dict": {
                name: value if name in untrained else _on_host(value)
                for name, value in self.module.state_dict().items()
            },
            "optimizer_states": [
                trainer.strategy.optimizer_state(each) for each in trainer.optimizers
            ],
            "lr_schedulers": [
                config.scheduler.state_dict() for config in trainer.lr_scheduler_configs
            ],
            "callbacks": {
                each.state_key: state
                for each in self.session.users_callbacks()
                if (state := each.state_dict())
            },
        }
        if datamodule and (state := datamodule.state_dict()):
            entries[type(datamodule).__qualname__] = state
        plain = {
            key: value
            for key, value in entries.items()
            if key == "state_dict" or snapshot.is_plain_data(value)
        }
        return dict(snapshot.rebuilt(plain, lambda tensor: tensor))

    def collect(self, capture: Capture) -> dict[str, Any]:
        """The `live` entry of a checkpoint, which is whole on rank 0. Every rank calls it."""
        group, config = self.session.group, self.session.config
        now = self.live.attributes.scan()
        if capture.frozen:
            entries = self.live.attributes.as_they_were(capture.frozen, now, with_changed=True)
        else:
            entries = self.live.attributes.changes(now)
        # Most attributes are alike on all ranks, and some are as large as the model. Only what differs is sent.
        marks = group.broadcast({name: entry.get("mark") for name, entry in entries.items()})
        differing = {
            name: entry
            for name, entry in entries.items()
            if entry.get("mark") != marks.get(name, "")
        }
        own = capture.own | {
            **self._unlike_rank_0(capture.shared, "inner_optimizers", "gradients"),
            "attributes": secrets.mask(_on_host(differing)),
            "unchanged": [name for name in marks if name not in entries],
        }
        shared = {key: value for key, value in capture.shared.items() if key != "untrained"}
        return shared | {
            "folder": self.live.folder_names(),
            "attributes": secrets.mask(entries),
            "moments": secrets.mask(self.live.moments.state_dict(now)),
            "by_rank": group.gather(own),
            "config": {key: config.raw.get(key) for key in ("callbacks", "data")},
        }

    def _unlike_rank_0(self, state: dict[str, Any], *keys: str) -> dict[str, Any]:
        """Those entries of the state in which this rank differs from rank 0, as a sharded optimizer's does."""
        group = self.session.group
        if group.world_size == 1:
            return {}
        marks = {key: [checksum(tensor) for tensor in snapshot.tensors(state[key])] for key in keys}
        first = group.broadcast(marks)
        return {key: _on_host(state[key]) for key in keys if marks[key] != first[key]}

    def overwritten(self, capture: Capture, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Lightning's entries of the capture, as far as the finished checkpoint holds something else in their place."""
        found = {
            key: value
            for key, value in capture.lightning.items()
            if key != "state_dict" and not weights.are_equal(value, checkpoint.get(key))
        }
        saved, now, untrained = (
            checkpoint.get("state_dict", {}),
            self.module.state_dict(),
            capture.shared["untrained"],
        )
        live, dropped = {}, []
        for name, value in capture.lightning["state_dict"].items():
            if (
                name not in saved and name in untrained
            ):  # left out to save space, as a frozen base often is
                dropped.append(name)
            elif not weights.are_equal(value, saved.get(name)):
                # Rather the module's tensor than its copy: the checkpoint may hold that one under another key.
                live[name] = now[name] if weights.are_equal(value, now.get(name)) else value
        foreign = [name for name in saved if name not in capture.lightning["state_dict"]]
        return {"entries": found, "weights": live, "dropped": dropped, "foreign": foreign}

    def undo(self, capture: Capture) -> None:
        """Goes back to a copy if the weights or the optimizers' settings have changed since, as in a save hook."""
        before, trainer = capture.lightning, self.live.trainer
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
        attributes = self.live.attributes
        attributes.put(
            attributes.as_they_were(capture.frozen, attributes.scan(), with_changed=False)
        )

    def _pending_gradients(self) -> dict[str, torch.Tensor]:
        """What a module with manual optimization is accumulating for an optimizer that has not stepped yet."""
        if self.module.automatic_optimization:
            return {}
        stepped = self.session.strategy.stepped
        used = {
            id(each)
            for optimizer in stepped
            for group in optimizer.param_groups
            for each in group["params"]
        }
        named = self.module.named_parameters()
        return {
            name: each.grad
            for name, each in named
            if each.grad is not None and id(each) not in used
        }
