"""The scores in a run folder. evaluate-SPLIT.json has the latest, and evaluations/ has them all."""

from pathlib import Path
from typing import Any

from trainer_app.config.schema import Config
from trainer_app.runs.checkpoints import fingerprint
from trainer_app.runs.files import read_json, unused_name, write_json
from trainer_app.runs.folder import RunFolder
from trainer_app.runs.naming import digest

FOLDER = "evaluations"
_DATA_KEYS = ("module", "collate_fn", "path", "eval_batch_size")


def latest_name(split: str) -> str:
    """Returns the name, without `.json`, of the file with a split's latest scores."""
    return f"evaluate-{split}"


def source(config: Config, split: str, checkpoint: Path) -> str:
    """Returns a hash of what scores depend on: the checkpoint, the model and the split's data."""
    raw = config.raw
    data = [raw["data"].get(key) for key in (f"{split}_dataset", *_DATA_KEYS)]
    trainer = [raw["trainer"].get(key) for key in ("precision", f"limit_{split}_batches")]
    return digest(repr([fingerprint(checkpoint), raw["model"], data, trainer]))


def record(folder: RunFolder, split: str, scores: dict[str, Any]) -> None:
    """Makes these the split's latest scores, and keeps the earlier ones."""
    name = latest_name(split)
    if earlier := folder.read(name):  # An earlier release wrote this file alone.
        _keep(folder, split, earlier)
    folder.write(name, scores)
    _keep(folder, split, folder.read(name))


def _keep(folder: RunFolder, split: str, scores: dict[str, Any]) -> None:
    """Writes scores to a file of their own, unless one has them already."""
    kept = folder.root / FOLDER
    if any(read_json(path) == scores for path in kept.glob(f"{split}-step-*.json")):
        return
    kept.mkdir(exist_ok=True)
    path = unused_name(kept, f"{split}-step-{scores.get('global_step', 0):08d}-{{}}.json")
    write_json(path, scores)
