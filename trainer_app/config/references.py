"""The interpolations that config.yaml does not show, because it holds their values.

A run folder keeps them beside it. A reference to the run's folder is always put back, so that a
run that has moved still has the same config. References to other keys are put back for
`config_from`, so that a typed `data.path` reaches the data sets as it did the first time.
"""

import copy
import hashlib
import re
from collections.abc import Mapping
from typing import Any

from trainer_app.config import late, secrets
from trainer_app.config.compare import flatten, lookup

_KEY_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(oc\.select:|[\w.\[\]-]+\s*\})")
# What Hydra tells of one composition means nothing in the next.
_HYDRA_DETAIL = re.compile(r"\$\{\s*hydra:(?!runtime\.output_dir)")


def to_other_keys(unresolved: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that follow from other keys, unresolved and by dotted key."""
    found = {}
    for key, value in flatten(unresolved).items():
        if _KEY_REFERENCE.search(str(value)) and not _HYDRA_DETAIL.search(str(value)):
            found[key] = secrets.mask(value)
    return found


def to_folder(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns the values of a resolved config that refer to the run's folder, by dotted key."""
    return {key: value for key, value in flatten(raw).items() if late.names_folder(value)}


def record(references: Mapping[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Returns what to store: each reference, with a hash of its value in the saved config."""
    return {
        key: {"text": text, "hash": _hash(lookup(saved, key))} for key, text in references.items()
    }


def still_valid(records: Mapping[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the recorded references, less those whose value was edited in config.yaml."""
    return {
        key: entry["text"]
        for key, entry in records.items()
        if entry["hash"] == _hash(lookup(saved, key))
    }


def put_back(config: dict[str, Any], references: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a config with the references in the place of their values."""
    config = copy.deepcopy(config)
    for key, text in references.items():
        parent_key, _, name = key.rpartition(".")
        parent = lookup(config, parent_key)
        if isinstance(parent, dict) and name in parent:
            parent[name] = text
    return config


def _hash(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
