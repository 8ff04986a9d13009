"""Refuses changes to the config that would alter what a continued run trains."""

import re
from typing import Any

from trainer_app.config.added_keys import is_at_default
from trainer_app.config.compare import ABSENT, differences, show
from trainer_app.config.parse import parse
from trainer_app.config.schema import Config
from trainer_app.errors import Refused

_TRAINING_KEY = re.compile(
    r"seed|freeze|model\..*|trainer\.(gradient_clip_\w+|limit_train_batches|overfit_batches)"
    r"|data\.(shuffle|drop_last|(train_dataset|module|collate_fn)(\..*)?)"
)
# A data module's loaders are rebuilt with other settings, so these keys define nothing.
_LOADER_KEY = re.compile(
    r"data\.module\.(batch_size|num_workers|pin_memory|persistent_workers|prefetch_factor)"
)


def check(saved: dict[str, Any], config: Config, plan: dict[str, Any], folder: object) -> None:
    """Refuses a config that trains something else than the run's config.yaml and plan.json say."""
    changed = differences(saved, config.raw, matters=_defines_training)
    for key, (old, new) in list(changed.items()):
        if old == ABSENT and is_at_default(key.removeprefix("model."), new):
            del changed[key]
    size = config.data.global_batch_size
    saved_size = plan.get("global_batch_size", size)
    if size != "auto" and size != saved_size:
        changed["data.global_batch_size"] = (saved_size, size)
    old_microbatches = parse(saved).data.microbatches_per_step
    microbatches = config.data.microbatches_per_step
    if old_microbatches not in ("auto", microbatches):
        changed["data.microbatches_per_step"] = (old_microbatches, microbatches)
    if changed:
        raise refusal(changed, folder)


def refusal(changed: dict[str, tuple[Any, Any]], folder: object) -> Refused:
    """Returns the refusal for these keys, each of which comes with its old and its new value."""
    clauses = [
        f"{key} was {show(old)} and is now {show(new)}" for key, (old, new) in changed.items()
    ]
    return Refused(
        f"this would change what the run in {folder} trains: {'; '.join(clauses)}.\n"
        "Undo that, or branch off with a new run_dir and "
        f"ckpt_path={folder}/checkpoints/last.ckpt."
    )


def is_longer(saved: dict[str, Any], config: Config) -> bool:
    """Returns whether a limit on the run's length was raised or lifted."""
    for old_limit, new_limit in zip(parse(saved).length, config.length, strict=True):
        if old_limit is not None and (new_limit is None or new_limit > old_limit):
            return True
    return False


def _defines_training(key: str) -> bool:
    return bool(_TRAINING_KEY.fullmatch(key)) and not _LOADER_KEY.fullmatch(key)
