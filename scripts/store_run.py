"""Adds a stopped run to tests/stored, with the weights and logged values that it ends on.

    python scripts/store_run.py NAME STEP OVERRIDE...

The run is stopped in the step that follows STEP finished ones, so its model must obey STORED_STOP,
as those of tests/project/stored_models.py do. The same code then continues a copy of it, which
gives the expected values. That code is the trainer_app that Python imports: put a checkout on
PYTHONPATH to store a run of another release. tests/e2e/test_stored_runs.py finds the new folder.
"""

import argparse
import csv
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch

TESTS = Path(__file__).resolve().parent.parent / "tests"
# The other files of a run folder are logs, or name the machine that wrote them.
KEPT_FILES = [".run.json", "config.yaml", "metrics.csv", "plan.json", "result.json"]
KEPT_CHECKPOINTS = ["last.ckpt", "best.ckpt"]
MADE_UP_PATH = "/stored/run"


def train(folder: Path, overrides: list[str], status: str, **variables: str) -> int:
    """Trains in `folder`/run, checks that the run ends with `status`, and returns its last step."""
    paths = [str(TESTS / "project"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    env = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "trainer_app", *overrides, "run_dir=run"]
    subprocess.run(command, cwd=folder, env=env, check=False)
    result = json.loads((folder / "run" / "result.json").read_text())
    if result["status"] != status:
        sys.exit(f"The run's status is {result['status']}, not {status}.")
    return result["global_step"]


def replace_text(container: dict | list, old: str, new: str) -> None:
    """Replaces the string `old` with `new` wherever it is a value in nested dicts and lists."""
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in items:
        if isinstance(value, dict | list):
            replace_text(value, old, new)
        elif isinstance(value, str) and value == old:
            container[key] = new


def copy_shards(source: Path, target: Path, run_path: str) -> None:
    """Copies a sharded checkpoint with the made-up path in its tree, and checksums to match."""
    shutil.copytree(source, target)
    manifest = json.loads((target / "manifest.json").read_text())
    record = manifest["files"]["tree"]
    file = target / record["name"]
    tree = file.read_bytes().replace(f'"{run_path}"'.encode(), f'"{MADE_UP_PATH}"'.encode())
    file.write_bytes(tree)
    record.update(size=len(tree), crc32=zlib.crc32(tree))
    del manifest["crc32"]
    manifest["crc32"] = zlib.crc32(json.dumps(manifest).encode())
    (target / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


def copy_run(source: Path, target: Path) -> None:
    """Copies the files that continuing a run needs.

    A checkpoint records its run folder's absolute path, which is replaced with a made-up one.
    """
    (target / "checkpoints").mkdir(parents=True)
    for name in KEPT_FILES:
        shutil.copy(source / name, target / name)
    for name in KEPT_CHECKPOINTS:
        path = source / "checkpoints" / name
        if path.is_dir():
            copy_shards(path, target / "checkpoints" / name, str(source.resolve()))
        elif path.exists():
            checkpoint = torch.load(path, weights_only=True)
            replace_text(checkpoint, str(source.resolve()), MADE_UP_PATH)
            torch.save(checkpoint, target / "checkpoints" / name)


def read_weights(run: Path) -> dict[str, Any]:
    """Returns the last checkpoint's parameters and buffers, each as a flat list."""
    load = runpy.run_path(str(TESTS / "checkpoint_files.py"))["load"]
    checkpoint = load(run / "checkpoints" / "last.ckpt")
    return {name: tensor.flatten().tolist() for name, tensor in checkpoint["state_dict"].items()}


def read_logged(run: Path) -> list[dict[str, float]]:
    """Returns the rows of metrics.csv, without timings and empty cells."""
    with open(run / "metrics.csv", newline="") as file:
        return [
            {name: float(text) for name, text in row.items() if text and "perf/" not in name}
            for row in csv.DictReader(file)
        ]


def main() -> None:
    """Writes tests/stored/NAME/run and tests/stored/NAME/expected.json."""
    parser = argparse.ArgumentParser(description="Add a stopped run to tests/stored.")
    parser.add_argument("name")
    parser.add_argument("step")
    parser.add_argument("overrides", nargs="+")
    args = parser.parse_args()
    stored = TESTS / "stored" / args.name
    if stored.exists():
        sys.exit(f"{stored} exists. A stored run is never written again.")

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        stopped_at = train(Path(first), args.overrides, "stopped", STORED_STOP=args.step)
        continued = Path(second) / "run"
        copy_run(Path(first) / "run", continued)
        train(Path(second), args.overrides, "finished")
        expected = {
            "overrides": args.overrides,
            "stopped_at": stopped_at,
            "weights": read_weights(continued),
            "logged": read_logged(continued),
        }
        copy_run(Path(first) / "run", stored / "run")
    (stored / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
