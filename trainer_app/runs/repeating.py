"""Gives the config with which a run is done again, or continued, by `config_from`."""

import re
from pathlib import Path
from typing import Any

from trainer_app.config import resolving, secrets
from trainer_app.config.compare import flatten
from trainer_app.errors import Refused
from trainer_app.runs.folder import RunFolder

# These say what one command was to do, and where. They are not taken over.
_KEYS_OF_ONE_COMMAND = ("command", "run_dir", "config_from", "split", "format", "trust_checkpoint")
_LAYOUT_KEYS = ("trainer", "launcher", "trainer.devices", "trainer.num_nodes", "launcher.hosts")
# These have "batch" in their names, but no bearing on the size of the training batch.
_OTHER_BATCH_KEY = re.compile(r"(limit_\w+|overfit)_batches|batch_?norm|(val|test|predict)_batch")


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
    if not is_same_folder(typed.get("run_dir"), run):
        for key, value in _first_weights(saved, run).items():
            if value != saved.get(key):
                saved[key] = value
                to_keys.pop(key, None)
    if "init_from" in typed or "ckpt_path" in typed:  # the two exclude each other
        left_out += ["init_from", "ckpt_path"]
    saved = {key: value for key, value in saved.items() if key not in left_out}

    plan = run.read("plan")
    if _batch_would_change_with_layout(saved, to_keys, plan, typed):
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


def _first_weights(saved: dict[str, Any], run: RunFolder) -> dict[str, Any]:
    """Returns the init_from and ckpt_path of the run's first start. A later one may differ."""
    if recorded := run.marks().get("began_with"):
        return recorded
    if _was_only_rewound(saved, run):
        return {"ckpt_path": None}
    return {}


def _was_only_rewound(saved: dict[str, Any], run: RunFolder) -> bool:
    """Returns whether the saved ckpt_path is the run's own, and so no part of its recipe."""
    path = secrets.reveal(saved.get("ckpt_path"))
    if not path:
        return False
    if path in ("best", "last") or path.startswith("${"):
        return True
    return Path(path).expanduser().resolve().is_relative_to(run.path.resolve())


def is_same_folder(run_dir: Any, run: RunFolder) -> bool:
    """Returns whether a typed run_dir is the run's own folder."""
    return bool(run_dir) and Path(str(run_dir)).expanduser().resolve() == run.path.resolve()


def _batch_would_change_with_layout(
    saved: dict[str, Any], to_keys: dict[str, Any], plan: dict[str, Any], typed: dict[str, Any]
) -> bool:
    """Returns whether the run's global batch followed from its layout, which may now be another."""
    data = saved.get("data", {})
    trainer = saved.get("trainer", {})
    if data.get("global_batch_size") != "auto" or not plan.get("global_batch_size"):
        return False
    if data.get("per_device_batch_size") == "auto" and data.get("train_dataset"):
        return False  # it was data.fallback's
    if any(_sets_batch_size(key, to_keys) for key in typed):
        return False
    if len(plan.get("starts", [])) > 1:  # The saved layout is the last start's, not the first's.
        return True
    stated_layout = (trainer.get("num_nodes") or 1, trainer.get("devices") or 1)
    was_stated = stated_layout == (plan.get("num_nodes"), plan.get("devices"))
    return not was_stated or any(key in typed for key in _LAYOUT_KEYS)


def _sets_batch_size(typed_key: str, to_keys: dict[str, Any]) -> bool:
    """Returns whether a key is the size of the training batch, or one that this follows from."""
    reference = "${" + typed_key + "}"
    followers = [key for key, text in to_keys.items() if reference in str(text)]
    return typed_key == "data" or any(
        "batch" in key and not _OTHER_BATCH_KEY.search(key) for key in [typed_key, *followers]
    )
