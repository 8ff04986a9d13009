"""Finding the run folders under a root."""

import os
from pathlib import Path

RUN_FILES = {"config.yaml", "plan.json", "result.json", "metrics.csv", ".run.json"}
RUN_FOLDERS = {"logs", "checkpoints", "predictions", "wandb", "tensorboard", "model"}


def find_runs(root: Path) -> list[Path]:
    """Each run once, and each folder that cannot be listed, so that it shows as damaged."""
    found: list[Path] = []
    seen: set[str] = set()
    for folder, children, files in os.walk(
        root, followlinks=True, onerror=lambda e: found.append(Path(e.filename))
    ):
        children[:] = sorted(child for child in children if not child.startswith("."))
        real = os.path.realpath(folder)
        if real in seen:
            children.clear()
        elif _is_run(set(files), set(children)):
            found.append(Path(folder))
            children.clear()
        seen.add(real)
    return found


def _is_run(files: set[str], children: set[str]) -> bool:
    # One file is enough for a half-written run, but a stray config.yaml must not hide the runs below it.
    ours = len(files & RUN_FILES)
    return "multirun.yaml" not in files and (ours > 1 or (ours == 1 and children <= RUN_FOLDERS))
