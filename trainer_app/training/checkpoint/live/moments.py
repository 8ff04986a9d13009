"""Builds loaders, and draws a sampler's order, as of the moment at which the run did so.

A loader may depend on the epoch, the step, an attribute or the weights at the time when it was
built. A resume has the state of a later time, so it puts that of the moment in place while it
builds the loader again.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from torch.overrides import TorchFunctionMode

from trainer_app.compat.lightning_loop import counters_at
from trainer_app.training.checkpoint import pieces, snapshot
from trainer_app.training.checkpoint.live.across_ranks import AcrossRanks
from trainer_app.training.checkpoint.live.attributes import Attributes, Entries, Frozen
from trainer_app.training.checkpoint.live.slots import Slot, Slots
from trainer_app.training.checkpoint.spreading import Spreader
from trainer_app.training.loaders.observer import BuildObserver
from trainer_app.training.project import Project
from trainer_app.training.seeding import Seeder

# A moment as a checkpoint holds it: its `epoch` and `step`, the `attributes` that have changed
# since, and the `weights` if the code used them.
SavedMoment = dict[str, Any]
Roots = dict[str, Any] | None  # the objects that the code may depend on; None for all

_LARGEST_COPY = 16 * 2**20  # bytes


@dataclass(frozen=True)
class _Moment:
    epoch: int
    step: int
    attributes: Frozen
    weights: dict[str, Any] | None
    roots: Roots


class _WeightsUsed(TorchFunctionMode):
    """Notices a computation with a parameter, as when a model picks its hardest samples."""

    used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        takes_parameter = any(isinstance(argument, torch.nn.Parameter) for argument in args)
        if takes_parameter and isinstance(result, torch.Tensor):
            self.used = True
        return result


def _may_shape_a_loader(slot: Slot, has_changed: bool) -> bool:
    """Returns whether a large value is worth a copy: a table is, and a second model is not."""
    if slot.owner is None or slot.size > _LARGEST_COPY:
        return False
    is_table_of_module = slot.owner.path == "model" and len(slot.tensors) <= 1
    return is_table_of_module or slot.owner.is_data


def _copy_of_weights(module: pl.LightningModule) -> Any:
    return snapshot.map_tensors(module.state_dict(), lambda tensor: tensor.to("cpu", copy=True))


class Moments:
    """Records moments by name, such as "train" for the training loader, and replays saved ones."""

    def __init__(
        self, module: pl.LightningModule, attributes: Attributes, ranks: AcrossRanks
    ) -> None:
        self._module = module
        self._ranks = ranks
        self._spreader: Spreader | None = None
        self._attributes = attributes
        self._recorded: dict[str, _Moment] = {}
        self._to_replay: dict[str, SavedMoment] = {}

    def replay(self, moments: dict[str, SavedMoment], spreader: Spreader | None = None) -> None:
        """Has the next `run` of each of these names happen as of the saved moment."""
        self._to_replay = dict(moments)
        self._spreader = spreader

    def forget(self, *names: str) -> None:
        """Drops the recorded moments of those names."""
        for name in names:
            self._recorded.pop(name, None)

    def keep_first(self, name: str) -> None:
        """Also keeps the moment as "first NAME", unless there is one already."""
        self._recorded.setdefault(f"first {name}", self._recorded[name])

    def epoch_of(self, name: str) -> int | None:
        """Returns the epoch of a recorded moment, if there is one."""
        if name not in self._recorded:
            return None
        return self._recorded[name].epoch

    def run(
        self,
        name: str,
        function: Callable[[], Any],
        roots: Roots = None,
        on_all_ranks: bool = False,
    ) -> Any:
        """Calls the user's function, and records the moment.

        If it runs `on_all_ranks` at once, each keeps its rows of the weights that any has used.
        """
        trainer = self._module.trainer
        with ExitStack() as stack:
            if name in self._to_replay:
                stack.enter_context(self._as_of(self._to_replay.pop(name), roots))
            frozen = self._attributes.freeze(self._attributes.scan(roots), _may_shape_a_loader)
            with _WeightsUsed() as watcher:
                result = function()
            weights = None
            if on_all_ranks:
                watcher.used = self._ranks.any(watcher.used)
            if watcher.used:
                weights = _copy_of_weights(self._module)
            self._recorded[name] = _Moment(
                trainer.current_epoch, trainer.global_step, frozen, weights, roots
            )
        return result

    @contextmanager
    def _as_of(self, saved: SavedMoment, roots: Roots) -> Iterator[None]:
        """Puts the attributes, the weights and the counters of the moment in place for a while."""
        module = self._module
        attributes = self._attributes
        then: Entries = saved["attributes"]
        affected = {name: slot for name, slot in attributes.scan(roots).items() if name in then}
        if self._spreader:
            then = self._spreader.attributes(then, affected)
        present_attributes = attributes.freeze(affected, lambda slot, has_changed: True).entries
        present_weights = None
        if saved["weights"]:
            present_weights = _copy_of_weights(module)

        attributes.put(then, roots)
        if present_weights:
            with pieces.LoadingInPieces():
                module.load_state_dict(saved["weights"], strict=False)
        with counters_at(module.trainer, saved["epoch"], saved["step"]):
            yield
        attributes.put(present_attributes, roots)
        if present_weights:
            module.load_state_dict(present_weights)

    def state_dict(self, now: Slots) -> dict[str, SavedMoment]:
        """Returns the moments, each with only those attributes that differ from `now`.

        Every rank calls it.
        """
        present = dict.fromkeys(self._recorded, now)
        differing = set()
        for name, moment in self._recorded.items():
            if moment.roots is not None:
                present[name] = self._attributes.scan(moment.roots)
            differing |= {(name, path) for path in moment.attributes.unlike(present[name])}
        differing = self._ranks.union(differing)

        saved = {}
        for name, moment in self._recorded.items():
            elsewhere = {path for of_moment, path in differing if of_moment == name}
            entries = self._attributes.as_they_were(
                moment.attributes, present[name], with_changed=False, elsewhere=elsewhere
            )
            saved[name] = {
                "epoch": moment.epoch,
                "step": moment.step,
                "attributes": entries,
                "weights": moment.weights,
            }
        self._drop_partial_tensors(saved)
        return saved

    def _drop_partial_tensors(self, saved: dict[str, SavedMoment]) -> None:
        """Takes out the spread values of which some ranks have not kept their rows."""
        values: dict[tuple[str, str | None], Any] = {}
        for name, moment in saved.items():
            values[name, None] = moment["weights"]
            values |= {(name, path): entry for path, entry in moment["attributes"].items()}
        for name, path in self._ranks.incomplete(values):
            if path is None:
                saved[name]["weights"] = None
            else:
                del saved[name]["attributes"][path]


class MomentRecorder(BuildObserver):
    """Records a moment for each loader under its split, and two in each epoch.

    "train order" is when the samplers drew, and "train iterator" when the loader's own `__iter__`
    began.
    """

    def __init__(
        self, project: Project, attributes: Attributes, moments: Moments, seeder: Seeder
    ) -> None:
        self._project = project
        self._attributes = attributes
        self._moments = moments
        self._seeder = seeder
        self.data_in_use: dict[str, Any] = {}  # loaders, data sets and samplers, which have state

    def building(self) -> AbstractContextManager[None]:
        return self._attributes.watching_a_build()

    def make_loader(self, split: str, make: Callable[[], Any]) -> Any:
        trainer = self._project.module.trainer

        def make_seeded() -> Any:
            reloads = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
            if reloads and trainer.current_epoch > 0:
                self._seeder.seed("loader", split, trainer.current_epoch)
            return make()

        roots: Roots = None
        if not self._project.has_own_loaders:
            roots = {}  # the loaders that we make from the data.*_dataset keys depend on nothing
        loader = self._moments.run(split, make_seeded, roots, on_all_ranks=True)
        self._moments.keep_first(split)
        return loader

    def epoch_of_training_loader(self) -> int:
        return self._moments.epoch_of("train") or 0

    def draw_order(self, samplers: dict[str, Any], draw: Callable[[], Any]) -> Any:
        return self._moments.run("train order", draw, samplers)

    def open_iterator(self, loaders: dict[str, Any], catch_up: Callable[[], None]) -> None:
        self._moments.run("train iterator", catch_up, loaders)

    def note_in_use(self, name: str, data_object: Any) -> None:
        self.data_in_use[name] = data_object

    def forget_loaders(self) -> None:
        self._moments.forget("train", "val", "train order", "train iterator")
