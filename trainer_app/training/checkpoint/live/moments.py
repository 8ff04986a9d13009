"""Builds loaders, and draws a sampler's order, as of the moment at which the run did so.

A loader may depend on the epoch, the step, an attribute or the weights at the time when it was built. A resume has
the state of a later time, so it puts that of the moment in place while it builds the loader again.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch.overrides import TorchFunctionMode

from trainer_app.training import private
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.live.attributes import Attributes, Entries, Frozen
from trainer_app.training.checkpoint.live.slots import Slot, Slots
from trainer_app.training.loaders import Builder
from trainer_app.training.session import Session

# A moment as a checkpoint holds it: `epoch`, `step`, the `attributes` that have changed since, and `weights` if used.
Saved = dict[str, Any]
_LARGEST = 16 * 2**20  # bytes


@dataclass(frozen=True)
class _Moment:
    epoch: int
    step: int
    attributes: Frozen
    weights: dict[str, Any] | None
    roots: dict[str, Any] | None


class _WeightsUsed(TorchFunctionMode):
    """Notices a computation with a parameter, as when a model picks its hardest samples."""

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and any(
            isinstance(each, torch.nn.Parameter) for each in args
        ):
            self.used = True
        return result


def _may_shape_a_loader(slot: Slot, has_changed: bool) -> bool:
    """Whether a large value is worth a copy: a table of the data's or of the module's own, but no copy of a model."""
    is_the_modules = (
        slot.owner is not None and slot.owner.path == "model" and len(slot.tensors) <= 1
    )
    return slot.size <= _LARGEST and (
        is_the_modules or (slot.owner is not None and slot.owner.is_data)
    )


def _copy_of_weights(module: pl.LightningModule) -> dict[str, Any]:
    weights: dict[str, Any] = snapshot.rebuilt(
        module.state_dict(), lambda tensor: tensor.to("cpu", copy=True)
    )
    return weights


class Moments:
    """Records moments by name, such as "train" for the training loader in use, and plays saved ones back."""

    def __init__(self, module: pl.LightningModule, attributes: Attributes) -> None:
        self._module, self._attributes = module, attributes
        self._recorded: dict[str, _Moment] = {}
        self.to_replay: dict[str, Saved] = {}  # each is used by the next `at` of its name

    def forget(self, *names: str) -> None:
        for name in names:
            self._recorded.pop(name, None)

    def copy(self, name: str, to: str) -> None:
        """Keeps a moment under a second name, unless that has one."""
        self._recorded.setdefault(to, self._recorded[name])

    def epoch_of(self, name: str) -> int | None:
        return self._recorded[name].epoch if name in self._recorded else None

    def at(self, name: str, make: Callable[[], Any], roots: dict[str, Any] | None = None) -> Any:
        """Calls `make` and records the moment. `roots` narrows down the attributes that it may depend on."""
        trainer = self._module.trainer
        with ExitStack() as stack:
            if saved := self.to_replay.pop(name, None):
                stack.enter_context(self._as_of(saved, roots))
            frozen = self._attributes.freeze(self._attributes.scan(roots), _may_shape_a_loader)
            with _WeightsUsed() as watch:
                made = make()
            weights = _copy_of_weights(self._module) if watch.used else None
            self._recorded[name] = _Moment(
                trainer.current_epoch, trainer.global_step, frozen, weights, roots
            )
        return made

    @contextmanager
    def _as_of(self, saved: Saved, roots: dict[str, Any] | None) -> Iterator[None]:
        module, attributes = self._module, self._attributes
        then: Entries = saved["attributes"]
        present = {name: slot for name, slot in attributes.scan(roots).items() if name in then}
        later = attributes.freeze(present, lambda *_: True).entries
        later_weights = saved["weights"] and _copy_of_weights(module)
        attributes.put(then, roots)
        if later_weights:
            module.load_state_dict(saved["weights"], strict=False)
        with private.counters_at(module.trainer, saved["epoch"], saved["step"]):
            yield
        attributes.put(later, roots)
        if later_weights:
            module.load_state_dict(later_weights)

    def state_dict(self, now: Slots) -> dict[str, Saved]:
        saved = {}
        for name, moment in self._recorded.items():
            present = now if moment.roots is None else self._attributes.scan(moment.roots)
            saved[name] = {
                "epoch": moment.epoch,
                "step": moment.step,
                "attributes": self._attributes.as_they_were(
                    moment.attributes, present, with_changed=False
                ),
                "weights": moment.weights,
            }
        return saved


class LoaderBuilder(Builder):
    """Records a moment for each loader, under its split, and for the sampler's last draw, as "train order"."""

    def __init__(self, session: Session, attributes: Attributes, moments: Moments) -> None:
        self._session, self._attributes, self._moments = session, attributes, moments

    def building(self) -> AbstractContextManager[None]:
        return self._attributes.watching_a_build()

    def loader(self, split: str, make: Callable[[], Any]) -> Any:
        trainer = self._session.module.trainer

        def seeded() -> Any:
            if trainer.reload_dataloaders_every_n_epochs and trainer.current_epoch:  # type: ignore[attr-defined]
                self._session.strategy.seed("loader", split, trainer.current_epoch)
            return make()

        # The loaders that we make from the data.*_dataset keys depend on nothing.
        made = self._moments.at(split, seeded, None if self._session.loaders.own else {})
        self._moments.copy(split, to=f"first {split}")
        return made

    def draw(self, sampler: Any, make: Callable[[], Any]) -> Any:
        return self._moments.at("train order", make, {"train_sampler": sampler})

    def forget(self) -> None:
        self._moments.forget("train", "val", "train order")
