"""Finds the run folders under a root."""

import os
from pathlib import Path

RUN_FILES = {"config.yaml", "plan.json", "result.json", "metrics.csv", ".run.json"}
RUN_FOLDERS = {"logs", "checkpoints", "predictions", "wandb", "tensorboard", "model"}


def find_runs(root: Path) -> list[Path]:
    """Returns each run's folder once, however many links lead to it.

    A folder that cannot be listed is returned too, so that it shows as damaged.
    """
    run_folders: list[Path] = []
    visited: set[str] = set()

    def add_unreadable(error: OSError) -> None:
        run_folders.append(Path(error.filename))

    for folder, subfolders, files in os.walk(root, followlinks=True, onerror=add_unreadable):
        # os.walk goes on into the folders that are left in this list.
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        real_path = os.path.realpath(folder)
        if real_path in visited:
            subfolders.clear()
        elif _is_run(set(files), set(subfolders)):
            run_folders.append(Path(folder))
            subfolders.clear()
        visited.add(real_path)
    return run_folders


def _is_run(files: set[str], subfolders: set[str]) -> bool:
    if "multirun.yaml" in files:
        return False
    num_run_files = len(files & RUN_FILES)
    if num_run_files == 1:
        # That is enough for a half-written run, but a stray config.yaml must not hide runs below.
        return subfolders <= RUN_FOLDERS
    return num_run_files > 1
