"""Gives the config with which a run is done again, or continued, by `config_from`."""

from pathlib import Path
from typing import Any

from trainer_app.config import resolving, secrets
from trainer_app.config.compare import flatten
from trainer_app.errors import Refused
from trainer_app.runs.folder import RunFolder

# These say what one command was to do, and where. They are not taken over.
_KEYS_OF_ONE_COMMAND = ("command", "run_dir", "config_from", "split", "format", "trust_checkpoint")
_LAYOUT_KEYS = ("trainer", "launcher", "trainer.devices", "trainer.num_nodes", "launcher.hosts")


def config_to_repeat(
    run: RunFolder, typed: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the run's resolved config, and its references to other keys.

    `typed` holds the overrides that will go on top, by key.
    """
    saved = _read(run)
    to_keys = run.read_references()
    if "references" not in run.marks():
        to_keys = _references_to_data_path(saved)

    left_out = list(_KEYS_OF_ONE_COMMAND)
    if _was_only_rewound(saved, run) and not _is_same_folder(typed.get("run_dir"), run):
        left_out.append("ckpt_path")
    if "init_from" in typed or "ckpt_path" in typed:  # the two exclude each other
        left_out += ["init_from", "ckpt_path"]
    saved = {key: value for key, value in saved.items() if key not in left_out}

    plan = run.read("plan")
    if _batch_would_change_with_layout(saved, plan, typed):
        saved["data"]["global_batch_size"] = plan["global_batch_size"]
    return saved, to_keys


def _read(run: RunFolder) -> dict[str, Any]:
    saved = None
    if run.path.is_dir():
        saved = run.read_config()
    if saved is None or not (run.marks() or run.read("plan")):
        fix = "Give the folder of a run, which holds its config.yaml."
        if examples := sorted(run.path.glob("*/config.yaml")):
            fix = f"Give one of the runs in it, such as {examples[0].parent}."
        elif run.path.name == "config.yaml":
            fix = f"Give the run's folder: {run.path.parent}."
        raise Refused(f"config_from={run.path} is not a run.\n{fix}")
    run.check()
    return saved


def _references_to_data_path(saved: dict[str, Any]) -> dict[str, Any]:
    """Finds the values that were built from data.path, in a run that has not recorded them."""
    path = saved.get("data", {}).get("path")
    found = {}
    for key, value in flatten({"data": saved.get("data", {})}).items():
        if key == "data.path":
            continue
        if key.endswith(".path") and value == path:
            found[key] = "${data.path}"
        elif isinstance(path, str) and isinstance(value, str) and value.startswith(path):
            found[key] = "${data.path}" + resolving.escape(value.removeprefix(path))
    return found


def _was_only_rewound(saved: dict[str, Any], run: RunFolder) -> bool:
    """Returns whether the saved ckpt_path is the run's own, and so no part of its recipe."""
    path = secrets.reveal(saved.get("ckpt_path"))
    if not path:
        return False
    if path in ("best", "last") or path.startswith("${"):
        return True
    return Path(path).expanduser().resolve().is_relative_to(run.path.resolve())


def _is_same_folder(run_dir: Any, run: RunFolder) -> bool:
    return bool(run_dir) and Path(str(run_dir)).expanduser().resolve() == run.path.resolve()


def _batch_would_change_with_layout(
    saved: dict[str, Any], plan: dict[str, Any], typed: dict[str, Any]
) -> bool:
    """Returns whether the run's global batch followed from its layout, which may now be another."""
    data = saved.get("data", {})
    trainer = saved.get("trainer", {})
    if data.get("global_batch_size") != "auto" or not plan.get("global_batch_size"):
        return False
    if data.get("per_device_batch_size") == "auto" and data.get("train_dataset"):
        return False  # it was data.fallback's
    if any(key == "data" or "batch" in key for key in typed):
        return False
    stated_layout = (trainer.get("num_nodes") or 1, trainer.get("devices") or 1)
    was_stated = stated_layout == (plan.get("num_nodes"), plan.get("devices"))
    return not was_stated or any(key in typed for key in _LAYOUT_KEYS)
