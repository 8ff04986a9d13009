"""Makes the copies of a checkpoint that load hooks get, and may alter."""

from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.distributed import shards
from trainer_app.training.checkpoint import snapshot
from trainer_app.training.checkpoint.live.slots import SMALL
from trainer_app.training.checkpoint.mapped import MappedFile
from trainer_app.training.checkpoint.spreading import Spreader, was_spread
from trainer_app.training.checkpoint.state import KEY

_STAY_IN_THE_FILE = ("state_dict", "optimizer_states", KEY)


class CheckpointForHooks:
    """Holds a checkpoint as no hook has seen it. `shards` says that the run's strategy is fsdp.

    The module's hook first runs before the module is sharded, since it may add layers. So in a
    sharded run all large tensors stay in the file, until `spread` can tell which rows are needed.
    """

    def __init__(self, checkpoint: dict[str, Any], file: MappedFile, shards: bool) -> None:
        self._checkpoint = checkpoint
        self._file = file
        self._shards = shards
        self._was_sharded = shards and any(map(was_spread, snapshot.tensors(checkpoint)))

    def copy(self) -> dict[str, Any]:
        """Returns a deep copy. The weights and the optimizers' tensors stay in the file."""
        others = _other_entries(self._checkpoint)
        copied: dict[str, Any]
        if self._shards:
            copied = snapshot.map_tensors(others, _copy_if_small)
        else:
            copied = self._file.deepcopy(others)
        for key in self._checkpoint.keys() - others.keys():
            copied[key] = snapshot.map_tensors(self._checkpoint[key], lambda tensor: tensor)
        return copied

    def spreader(self, module: pl.LightningModule) -> Spreader | None:
        """Returns what takes tensors out of the file in a sharded run, and None in any other."""
        if not self._shards:
            return None
        return Spreader(module, self._was_sharded)

    def spread(self, copied: dict[str, Any], module: pl.LightningModule) -> None:
        """Takes out of the file what `copy` has left there only because the run is sharded."""
        if spreader := self.spreader(module):
            copied |= spreader.value(_other_entries(copied), _present_entries(module))
            self._file.release_pages()

    def spread_weights_for_callbacks(
        self, copied: dict[str, Any], module: pl.LightningModule
    ) -> None:
        """Replaces the loaded state dict by one of shards, if a callback's hook may read it."""
        spreader = self.spreader(module)
        callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
        has_reader = any(is_overridden("on_load_checkpoint", each) for each in callbacks)
        if spreader and spreader.is_sharded and has_reader and "state_dict" in copied:
            copied["state_dict"] = spreader.value(copied["state_dict"], module.state_dict())

    def load_again_if_spread(self, copied: dict[str, Any], module: pl.LightningModule) -> None:
        """Repeats the module's load hook, if it has seen tensors whole that are to be spread.

        `copied` then has what the hook has made of the checkpoint this time.
        """
        if not self._shards or not is_overridden("on_load_checkpoint", module):
            return
        again = self.copy()
        self.spread(again, module)
        if any(map(shards.is_spread, snapshot.tensors(again))):
            module.on_load_checkpoint(again)
            copied.clear()
            copied.update(again)

    def release(self) -> None:
        """Lets go of the checkpoint once the last copy has been made."""
        self._checkpoint = {}


def _other_entries(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key not in _STAY_IN_THE_FILE}


def _copy_if_small(tensor: torch.Tensor) -> torch.Tensor:
    if was_spread(tensor) or tensor.numel() * tensor.element_size() > SMALL:
        return tensor
    return tensor.detach().clone()


def _present_entries(module: pl.LightningModule) -> dict[str, Any]:
    """Returns the callbacks' states as they would be saved now, which show what is spread."""
    states = {}
    for callback in module.trainer.callbacks:  # type: ignore[attr-defined]
        try:
            states[callback.state_key] = callback.state_dict()
        except Exception:  # It needs what a later hook makes.
            continue
    return {"callbacks": states}
