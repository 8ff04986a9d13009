"""What may not change while a run continues."""

import re
from typing import Any

from trainer_app.config.compare import differences, show
from trainer_app.config.parse import parse
from trainer_app.config.schema import Config
from trainer_app.errors import Refused

_TRAINED = re.compile(
    r"seed|freeze|model\..*|trainer\.(gradient_clip_\w+|limit_train_batches|overfit_batches)"
    r"|data\.(shuffle|drop_last|(train_dataset|module|collate_fn)(\..*)?)"
)
# A data module's loader settings are replaced by ours, so they define nothing.
_LOADING = re.compile(
    r"data\.module\.(batch_size|num_workers|pin_memory|persistent_workers|prefetch_factor)"
)


def refusal(changed: dict[str, tuple[Any, Any]], folder: object) -> Refused:
    lines = [f"{key} was {show(old)} and is now {show(new)}" for key, (old, new) in changed.items()]
    return Refused(
        f"this would change what the run in {folder} trains: {'; '.join(lines)}.\n"
        f"Undo that, or branch off with a new run_dir and ckpt_path={folder}/checkpoints/last.ckpt."
    )


def check(saved: dict[str, Any], config: Config, plan: dict[str, Any], folder: object) -> None:
    changed = differences(
        saved, config.raw, lambda key: _TRAINED.fullmatch(key) and not _LOADING.fullmatch(key)
    )
    size = config.data.global_batch_size
    if size != "auto" and plan.get("global_batch_size", size) != size:
        changed["data.global_batch_size"] = plan["global_batch_size"], size
    if changed:
        raise refusal(changed, folder)


def is_longer(saved: dict[str, Any], config: Config) -> bool:
    """Whether a limit on the run's length was raised or lifted."""
    return any(
        old is not None and (new is None or new > old)
        for old, new in zip(parse(saved).length, config.length, strict=True)
    )
